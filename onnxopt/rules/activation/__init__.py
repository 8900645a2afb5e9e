"""Activations: merged, recognized, and fused into the layer before them."""
