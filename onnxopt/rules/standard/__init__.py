"""ONNX Runtime's own ops, written in standard ones for a target that does not have them."""
