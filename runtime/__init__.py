"""Running one quantized Linear: the back ends, the choice among them, the LoRA branch and launch replay."""
