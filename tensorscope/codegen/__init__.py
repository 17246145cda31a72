"""Writes Python source: names, literals, classes, and the folder that holds a script."""
