"""Runs a call again from its snapshot, in isolation, and verifies the result."""
