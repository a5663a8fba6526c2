"""PyTorch out: a Program as a module of ATen ops."""
