"""Reads a run in the terms of its data: tokens along axes, and attention between them."""
