"""From the loop IR to source in the kernel language, and the block sizes to run it with."""
