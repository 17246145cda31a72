"""Turns an ONNX model into code that a person would keep. `pipeline.py` lists the passes."""
