"""Finds where two models diverge. `of_models.py` has the method."""
