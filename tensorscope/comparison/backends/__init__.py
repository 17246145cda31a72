"""What runs each side of a comparison: PyTorch under the tracer, or onnxruntime."""
