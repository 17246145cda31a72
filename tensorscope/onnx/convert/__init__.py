"""Turns an ONNX model into code that a person would keep. `source.py` lists the passes."""
