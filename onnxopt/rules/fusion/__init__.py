"""Constant arithmetic and padding, folded into the layer beside them."""
