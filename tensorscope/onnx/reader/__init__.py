"""An ONNX file as a checked model, with its weights left on disk."""
