"""Turns an ONNX file into a graph, a list of weights and PyTorch source."""
