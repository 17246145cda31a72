"""What torch runs, and the ONNX standard forbids or an exporter cannot write."""
