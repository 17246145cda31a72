"""Explains a backward pass that meets saved tensors which were freed or overwritten."""
