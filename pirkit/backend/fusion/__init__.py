"""From a block of primitives to kernels in the loop IR."""
