"""Model files: reading every dialect, writing the native one, and converting. Nothing here needs ComfyUI."""
