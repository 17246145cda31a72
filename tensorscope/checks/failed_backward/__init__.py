"""Explains the errors that the user's own backward pass raises over its graph."""
