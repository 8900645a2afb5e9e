"""Keeping the inputs that a program gives to ONNX Runtime.

This package runs inside the user's program, which may have Python 3.9 and no onnxopt. So it imports only the
standard library, numpy and, by relative imports, itself.
"""
