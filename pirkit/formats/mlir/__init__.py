"""MLIR text in a standard dialect. A dialect is a Target with converters, and one writer serves them all."""
