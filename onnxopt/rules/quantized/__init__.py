"""Rewrites of quantized graphs that leave every integer as it was."""
