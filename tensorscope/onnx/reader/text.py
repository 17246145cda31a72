"""Text in a file, which need not be UTF-8."""


def text(field: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return field.decode(errors="backslashreplace") if isinstance(field, bytes) else field
