"""A file per family of operators. `catalog.py` finds and imports them all."""
