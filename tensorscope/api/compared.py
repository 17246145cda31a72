"""Which models a comparison or a bisection is of. It keeps no PyTorch model alive."""

import contextlib
import os
import weakref
from typing import TypeVar

from tensorscope.api.scope import Scope, setup_of
from tensorscope.loading.onnx_objects import is_onnx_model
from tensorscope.loading.origins import Origin
from tensorscope.session.workspace import workspace
from tensorscope.tracing.module_names import root_module

T = TypeVar("T")

_origins = weakref.WeakKeyDictionary[object, list[Origin]]()


def announce_compared(result: T, *sides: object) -> T:
    """Make it the latest of its kind, and note the scopes, models or files that it is of."""
    found = _origins[result] = []
    for side in sides:
        if isinstance(side, str | os.PathLike):
            found.append(Origin(side))
        models = [side]
        if isinstance(side, Scope):
            setup = setup_of(side)
            source = setup.origin and setup.origin.source
            found += [setup.origin] if setup.origin and isinstance(source, os.PathLike) else []
            models = [source, setup.loaded.onnx or setup.loaded.model]
        for model in models:
            if is_onnx_model(model):  # a `ModelProto` takes no weak reference
                found.append(Origin(model))  # type: ignore[arg-type]
            elif callable(model):
                with contextlib.suppress(TypeError):  # it takes no weak reference
                    root = root_module(model)
                    found.append(Origin(model if root is None else root, is_copy=True))
    return workspace.announce(result)


def origins_compared(result: object) -> list[Origin]:
    """Its files and its models, each copy with the model that it was made from."""
    return _origins.get(result, [])
