"""Compares two backward passes."""
