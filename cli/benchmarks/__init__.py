"""`octavo bench`: time one Linear in bf16, stock ComfyUI, torchao and Octavo, in one process, and tune the tiles."""
