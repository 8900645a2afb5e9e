"""A model in memory: onnx-ir's graph, with constants, types and dims that rules can trust."""
