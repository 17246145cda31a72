"""What the ONNX standard forbids and torch lets through."""
