"""Hooks by glob: what they match, what they keep and what they replace."""
