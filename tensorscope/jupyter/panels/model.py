"""Picking a model and its inputs, and starting a run."""

import inspect
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from IPython.core.interactiveshell import InteractiveShell

from tensorscope.api import scope as scopes
from tensorscope.api.scope import Scope, setup_of
from tensorscope.errors import UsageError
from tensorscope.jupyter import commands
from tensorscope.jupyter.cell import sidebar_cell
from tensorscope.jupyter.current import current
from tensorscope.jupyter.panels.serialization import Json
from tensorscope.jupyter.viewer import Viewer, serial
from tensorscope.loading.files import MODEL_SUFFIXES
from tensorscope.loading.input_files import INPUT_SUFFIXES
from tensorscope.record.notation import dtype_text, listed, shape_text
from tensorscope.session.workspace import workspace
from tensorscope.views.reports.scope import scope_facts

_MAX_CHOICES = 50
_picked_sources = weakref.WeakKeyDictionary[
    Scope, tuple[str, int | None]
]()  # a source, and what it named
_originals = weakref.WeakKeyDictionary[Scope, Scope]()  # a cast copy cannot be cast back exactly


def state() -> Json | None:
    """The current scope, and where it came from."""
    if (scope := current.scope) is None:
        return None
    loaded = setup_of(scope).loaded
    return {
        "id": serial(scope),
        "name": loaded.name,
        "facts": scope_facts(loaded),
        "source": _source_of(scope),
        **_placement(scope),
    }


def choices(viewer: Viewer) -> Json:
    """The models, devices and inputs that the notebook and its folder offer."""
    models = [{"name": name, "kind": type(x).__name__} for name, x in _variables() if _is_model(x)]
    models.sort(key=lambda model: model["kind"] == "function")
    return {
        "models": models[:_MAX_CHOICES],
        "files": _files(MODEL_SUFFIXES),
        "devices": ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))],
        "inputs": list(_inputs())[:_MAX_CHOICES],
        "parameters": _parameters(),
    }


def load(viewer: Viewer, source: str | None, device: str, dtype: str) -> None:
    """Load `source`, or with None the current model. Loading a model again keeps its hooks."""
    before = current.scope
    again = before is not None and source == _source_of(before)
    chosen = source or _originals.get(scope := commands.current_scope(), scope)
    after = workspace.announce(loaded_as(chosen, device, dtype))
    if isinstance(chosen, str):
        _picked_sources[after] = chosen, _serial_of(chosen)
    elif chosen is not after:
        _originals[after] = chosen
    if again and before is not None and before is not after:
        setup_of(after).hooks, setup_of(after).exemptions = (
            setup_of(before).hooks,
            setup_of(before).exemptions,
        )


def start(viewer: Viewer, inputs: str, debug: bool) -> None:
    """Run or debug the current model, or the new one that a cell has given its variable."""
    source, then = _picked_sources.get(scope := commands.current_scope(), ("", None))
    if _serial_of(source) not in (then, None):
        load(viewer, source, **_placement(scope))
    scope, cell = commands.current_scope(), sidebar_cell()
    if not inputs.strip() and (needed := _parameters(required=True)):
        raise UsageError(f"The model needs an input for {listed(needed)}.")
    cell.variables = {"torch": torch, "example_inputs": scope.example_inputs, **cell.variables}
    cell.call(scope.debug if debug else scope.run, inputs.strip())


def loaded_as(source: str | Scope, device: str, dtype: str) -> Scope:
    """A scope on this device and dtype, from a scope, its name, or what the magic can load."""
    cell = sidebar_cell()
    chosen = source if isinstance(source, Scope) else cell.variables.get(source)
    if isinstance(chosen, Scope):
        loaded = setup_of(chosen).loaded
        if not (device or dtype or (chosen is source and (loaded.device or loaded.dtype))):
            return chosen
        model = loaded.onnx.path if loaded.onnx else chosen.model
    else:
        model = commands.model_named(str(source).strip(), cell)
    return scopes.load(model, device=device or None, dtype=dtype or None)


def scope_of(model: Callable[..., Any]) -> Scope:
    """The current scope if it is this model's, and otherwise a new one."""
    scope = current.scope
    return scope if scope and setup_of(scope).seen and scope.model is model else scopes.load(model)


def _variables() -> Iterator[tuple[str, Any]]:
    names = list(InteractiveShell.instance().user_ns.items())
    return ((name, value) for name, value in names if not name.startswith("_"))


def _is_model(value: object) -> bool:
    is_own_function = inspect.isfunction(value) and value.__module__ == "__main__"
    return is_own_function or isinstance(value, torch.nn.Module | Scope)


def _serial_of(variable: str) -> int | None:
    value = InteractiveShell.instance().user_ns.get(variable)
    return serial(value) if _is_model(value) else None


def _source_of(scope: Scope) -> str | None:
    """What was picked to get it, or else the variable that holds its model."""
    if scope in _picked_sources:
        return _picked_sources[scope][0]
    if setup_of(scope).loaded.onnx:
        return None
    return next((name for name, value in _variables() if value is scope.model), None)


def _placement(scope: Scope) -> dict[str, str]:
    device, dtype = setup_of(scope).loaded.device, setup_of(scope).loaded.dtype
    return {"device": str(device or ""), "dtype": dtype_text(dtype) if dtype else ""}


def _files(suffixes: Collection[str]) -> list[str]:
    return sorted(x.name for x in Path().iterdir() if x.suffix.lower() in suffixes)[:_MAX_CHOICES]


def _inputs() -> Iterator[Json]:
    """The notebook's tensors and batches, and files of them, each as written in a call."""
    keywords = _parameters()[1:]
    if current.scope and setup_of(current.scope).loaded.onnx:
        yield {"name": "example inputs", "code": "**example_inputs()", "detail": ""}
    for name, value in _variables():
        if isinstance(value, torch.Tensor | np.ndarray):
            shape = None if getattr(value, "is_nested", False) else value.shape
            code = f"{name}={name}" if name in keywords else name
            yield {"name": name, "code": code, "detail": shape_text(shape)}
        elif isinstance(value, Mapping) and isinstance(next(iter(value.values()), 0), torch.Tensor):
            yield {"name": name, "code": f"**{name}", "detail": f"{{{listed(value, most=2)}}}"}
    for name in _files(INPUT_SUFFIXES):
        yield {"name": name, "code": repr(name), "detail": ""}


def _parameters(required: bool = False) -> list[str]:
    if current.scope and (file := setup_of(current.scope).loaded.onnx):
        return [name for name, x in file.inputs.items() if not (required and x.has_default)]
    model = current.scope.model if current.scope else lambda: None
    try:
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    except ValueError:  # a builtin or a script method
        return []
    named = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return [x.name for x in named if not required or x.default is x.empty]


REQUESTS = (choices, load, start)
