"""LoRAs and other weight patches as tensors. `model/adapters.py` puts them on layers."""
