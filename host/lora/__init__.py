"""LoRAs and other weight patches on quantized layers."""
