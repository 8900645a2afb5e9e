"""Repairs that keep ONNX Runtime's blocked layout (NCHWc) unbroken.

The runtime convolves in a layout of its own, and reorders the whole tensor on each side of any op that it
cannot run in that layout. These rules spell such ops in a way that it can.
"""
