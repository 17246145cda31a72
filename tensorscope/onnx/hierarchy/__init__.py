"""The original model's modules, from what the exporter left in the file."""
