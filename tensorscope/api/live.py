"""Gives an object an interactive view in notebooks, beside its static HTML and its text."""

from collections.abc import Callable
from typing import Any

# Each gives an object's MIME bundle. Widgets are a layer above this one, so the package's
# `__init__` adds theirs.
renderers: list[Callable[[object], dict[str, Any]]] = []
# Each is given a watch's session as it starts, whether to show it, and its `UndoStack`.
followers: list[Callable[..., None]] = []


class Live:
    """The base of the objects that a notebook shows as a widget."""

    def _repr_mimebundle_(self, **options: object) -> dict[str, Any]:
        return {kind: data for render in renderers for kind, data in render(self).items()}
