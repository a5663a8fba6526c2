"""What converted code calls while it runs: it builds ops and regions, and notices what a graph cannot hold."""
