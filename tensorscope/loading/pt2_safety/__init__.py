"""Decides whether a `.pt2` file is safe to open without trust, before torch's loader reads it.

That loader unpickles, imports and evaluates what a file tells it to, and pastes the file's names
into Python source. Everything here is an allow-list, so what a later torch adds is refused.
"""
