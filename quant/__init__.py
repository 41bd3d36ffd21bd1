"""Formats, which layers take them, and the choice of a path to run them on. Nothing here needs ComfyUI."""
