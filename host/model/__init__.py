"""A quantized model inside ComfyUI: its Linear, its patcher, and how it is made from another model."""
