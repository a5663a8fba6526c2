"""The CPU backend: fusion, a loop IR, generated kernels and the plan that runs them."""
