"""A file per family of operators. Every file here is found and imported by the registry."""
