"""Where a run's time went, and how it compares with ComfyUI's alone."""
