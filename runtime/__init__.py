"""Running one quantized Linear: the back ends, the choice among them, LoRAs and launch replay."""
