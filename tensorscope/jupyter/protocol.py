"""What the kernel and a front end say to each other. The TypeScript is generated from this.

A request is `{id, method, params}`. Every file in `panels/` may list two things:

- `REQUESTS`, functions of the `Viewer` and the parameters. `steps.page` is `page` in `steps.py`.
- `STATE`, which has such a function, with no parameters, for each key that it adds to the state.
"""

import importlib
import pkgutil
from collections.abc import Callable
from typing import Any, NotRequired, TypedDict

from tensorscope.jupyter import panels
from tensorscope.jupyter.viewer import Viewer

PROTOCOL = 4  # the sidebar and the kernel can come from different environments

_PANELS = {
    name: importlib.import_module(f"{panels.__name__}.{name}")
    for _, name, _ in pkgutil.iter_modules(panels.__path__)
}
REQUESTS: dict[str, Callable[..., Any]] = {
    f"{name}.{function.__name__}": function
    for name, panel in _PANELS.items()
    for function in getattr(panel, "REQUESTS", ())
}
STATE: dict[str, Callable[[Viewer], object]] = {
    key: function
    for panel in _PANELS.values()
    for key, function in getattr(panel, "STATE", {}).items()
}


class Failed(TypedDict):
    """In place of a state that could not be found."""

    protocol: int
    failure: str


class Frozen(TypedDict):
    """In place of the state, the text of a debugger that a later cell has moved on."""

    protocol: int
    frozen: str


class Started(TypedDict):
    """The turn of the request with this id has come."""

    started: str


class Reply(TypedDict):
    """The end of a request. A result of bytes travels in the message's buffer."""

    id: str
    result: NotRequired[object]
    error: NotRequired[str]
