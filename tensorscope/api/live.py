"""Gives an object an interactive view in notebooks, beside its static HTML and its text."""

from collections.abc import Callable
from typing import Any

Bundle = tuple[dict[str, Any], dict[str, Any]]  # data and metadata, by MIME type

# Each gives an object's MIME bundle. Widgets are a layer above this one, so the package's
# `__init__` adds theirs.
renderers: list[Callable[[object], Bundle]] = []
# Each is given a watch's session as it starts, whether to show it, and its `UndoStack`.
followers: list[Callable[..., None]] = []


class Live:
    """The base of the objects that a notebook shows as a widget."""

    def _repr_mimebundle_(self, **options: object) -> Bundle:
        whole: Bundle = {}, {}
        for data, metadata in (render(self) for render in renderers):
            whole[0].update(data)
            whole[1].update(metadata)
        return whole
