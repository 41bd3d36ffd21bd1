"""The demo: a toy diffusion model (scripts/train_demo.py made it), and the sheet that `octavo demo` draws with it."""

from pathlib import Path

MODEL = Path(__file__).absolute().with_name("octavo_demo.safetensors")
SUBJECTS = ("mountains", "planet", "flower", "sailboat")  # FluxGuidance's values 1 to 4
