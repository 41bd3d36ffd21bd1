"""The machine, and what this process has learned about it: the state of each device, Triton, VRAM and RAM."""
