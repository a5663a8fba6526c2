"""The loop IR: what a fused kernel computes, with nothing of the machine that will run it."""
