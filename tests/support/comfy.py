"""Importing this puts the real ComfyUI on the path. Import it before anything of ComfyUI's or of `host`."""

from comfyui_octavo.host.locate import start_comfyui

COMFYUI = start_comfyui()
