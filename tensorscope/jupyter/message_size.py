"""Keeps each message to a front end under 1 MB, whatever the user's names and texts are."""

import json
from typing import Any, TypeVar

from tensorscope.errors import UsageError
from tensorscope.record.notation import bytes_text

T = TypeVar("T")

MAX_BYTES = 950_000  # Jupyter adds its headers
_TEXT_LIMITS = (10_000, 1000, 100)  # characters


def fitted(content: T) -> T:
    """The content, with its longest texts cut if it is too large.

    Raises:
        UsageError: If that is not enough. A panel has to page its rows.
    """
    for most in (None, *_TEXT_LIMITS):
        content = content if most is None else _cut(content, most)
        size = len(content if isinstance(content, bytes) else json.dumps(content, allow_nan=False))
        if size <= MAX_BYTES:
            return content
    raise UsageError(f"This is too large to show here ({bytes_text(size)}). Look at it in a cell.")


def _cut(item: Any, most: int) -> Any:
    """The end of a path tells it from the others, so the middle goes."""
    if isinstance(item, str):
        return item if len(item) <= most else f"{item[: most // 2]}…{item[1 - most // 2 :]}"
    if isinstance(item, dict):
        return {key: _cut(x, most) for key, x in item.items()}
    return [_cut(x, most) for x in item] if isinstance(item, list | tuple) else item
