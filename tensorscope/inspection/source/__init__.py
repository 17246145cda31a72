"""Tells what each line of the source computed, from a record and the syntax alone."""
