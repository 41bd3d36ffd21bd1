"""Running a model under ComfyUI's sampler in order to calibrate it or time it."""
