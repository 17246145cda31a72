"""From ONNX nodes to a program of PyTorch statements."""
