"""Attention: less work for the same result, and ONNX Runtime's fused ops where they measure faster."""
