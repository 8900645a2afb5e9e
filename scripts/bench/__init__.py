"""Benchmarks onnxopt beside its peers. docs/benchmark.md describes the method."""
