"""Pictures of a program: a page that follows it through the compiler, and a Graphviz graph."""
