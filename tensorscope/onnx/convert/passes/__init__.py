"""The passes of a conversion. Each takes the `Conversion` and changes it in place."""
