"""Running a rewritten graph: its steps, their buffers, and chunks of rows when VRAM is short."""
