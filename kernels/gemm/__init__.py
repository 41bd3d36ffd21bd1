"""Matrix products on 8-bit weights, and the choice of their tiles."""
