"""Finds the fewest parts of a candidate to leave as they are in the reference."""
