"""Explains the exception that ended a run."""
