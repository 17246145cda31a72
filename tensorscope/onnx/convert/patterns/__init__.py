"""Recognises groups of ONNX nodes that torch writes as one layer or one call."""
