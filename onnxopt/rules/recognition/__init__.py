"""Activations and norms that exporters spell out, recognized by what they compute."""
