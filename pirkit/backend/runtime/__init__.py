"""Planning memory for kernels, and running them in turn with the ops that stay on the host."""
