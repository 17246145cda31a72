"""Picking a model and its inputs, and starting a run."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TypedDict

import numpy as np
import torch

from tensorscope.api.debugger import Debugger, debugger_setup
from tensorscope.api.scope import Scope, setup_of
from tensorscope.api.trace import run_of
from tensorscope.errors import UsageError
from tensorscope.jupyter import commands, picks, staleness
from tensorscope.jupyter.cell import sidebar_cell
from tensorscope.jupyter.current import current
from tensorscope.jupyter.history import history
from tensorscope.jupyter.media_choices import media_detail, media_examples, media_suffixes
from tensorscope.jupyter.panels.stepper import copy_breakpoints
from tensorscope.jupyter.viewer import Viewer, serial
from tensorscope.loading.files import MODEL_SUFFIXES
from tensorscope.loading.input_files import INPUT_SUFFIXES
from tensorscope.record.notation import listed, shape_text
from tensorscope.views.reports.scope import scope_facts

_MAX_CHOICES = 50


class ScopeState(TypedDict):
    """The current model.

    `source` is its variable or file, if known, and `stale` says what has become of that.
    `inputs` are what the sidebar last ran it on.
    """

    id: int
    name: str
    source: str | None
    stale: str
    inputs: str
    device: str
    dtype: str


class ModelChoice(TypedDict):
    """A variable that holds a model, and its class."""

    name: str
    kind: str


class InputChoice(TypedDict):
    """A variable or file that may be an input. `code` is how it is written in a call."""

    name: str
    code: str
    detail: str


class Choices(TypedDict):
    """What the notebook and its folder offer. `remark` names what could not be read."""

    models: list[ModelChoice]
    files: list[str]
    devices: list[str]
    inputs: list[InputChoice]
    parameters: list[str]
    remark: str


def state(viewer: Viewer) -> ScopeState | None:
    """The current scope, and where it came from."""
    if (scope := current.scope) is None:
        return None
    setup = setup_of(scope)
    placement = picks.placement_of(setup)
    return {
        "id": serial(scope),
        "name": setup.loaded.name,
        "stale": staleness.why_scope_is_stale(setup),
        "source": picks.source_of(setup),
        "inputs": history.inputs.get(picks.label_of(setup), ""),
        "device": placement["device"],
        "dtype": placement["dtype"],
    }


def facts(viewer: Viewer) -> list[str]:
    """The current model's size, dtypes, devices and mode. It takes a walk over every weight."""
    return scope_facts(setup_of(commands.current_scope()).loaded)


def choices(viewer: Viewer) -> Choices:
    """The models, devices and inputs that the notebook and its folder offer, newest first."""
    variables = [*picks.variables()][::-1]
    models = [
        ModelChoice(name=name, kind=type(x).__name__) for name, x in variables if picks.is_model(x)
    ]
    models.sort(key=lambda model: model["kind"] == "function")
    parameters, inputs, unreadable = _parameters(), list(_examples()), []
    taken = setup_of(current.scope).loaded.media if current.scope else ()
    for name, value in variables:
        try:
            # `In` is a list of texts too, those of the cells.
            if taken and name != "In" and (detail := media_detail(value, taken)):
                inputs.append(InputChoice(name=name, code=name, detail=detail))
                continue
            inputs += _as_input(name, value, parameters[1:])
        except Exception:  # such as a closed archive, or a lazy parameter
            unreadable.append(name)
    suffixes = [*INPUT_SUFFIXES, *media_suffixes(taken)]
    files = [InputChoice(name=x, code=repr(x), detail="") for x in _files(suffixes)]
    return {
        "models": models[:_MAX_CHOICES],
        "files": _files(MODEL_SUFFIXES),
        "devices": ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))],
        "inputs": inputs[:_MAX_CHOICES] + files,
        "remark": f"Could not read {listed(unreadable)}." if unreadable else "",
        "parameters": media_examples(taken) or parameters,
    }


def load(viewer: Viewer, source: str | None, device: str, dtype: str) -> None:
    """Load `source`, or with None the current model. Loading a model again keeps its hooks."""
    picks.pick(source, device, dtype)


def start(viewer: Viewer, inputs: str, debug: bool) -> None:
    """Run or debug the current model, as its variable or file has it now."""
    earlier = current.debugger
    started = call_current(inputs, lambda scope: scope.debug if debug else scope.run)
    if isinstance(started, Debugger):
        staleness.typed_inputs[started] = inputs.strip()
        # Each load of one model has the same list of hooks.
        if earlier is not None and debugger_setup(earlier).hooks is debugger_setup(started).hooks:
            copy_breakpoints(earlier, started)


def call_current(inputs: str, method_of: Callable[[Scope], Callable[..., object]]) -> object:
    """As `call_typed`. If no new trace comes of it, the earlier one is marked out of date."""
    before, inputs = current.trace, inputs.strip()
    try:
        return call_typed(inputs, method_of)
    finally:
        if (latest := current.trace) is not None and latest is not before:
            staleness.typed_inputs[run_of(latest)] = inputs
        elif latest is not None:
            staleness.refused.add(run_of(latest))


def call_typed(inputs: str, method_of: Callable[[Scope], Callable[..., object]]) -> object:
    """Call a method of the current model, as it is now, with the arguments that were typed."""
    staleness.before_users_code()
    scope, cell = picks.up_to_date(commands.current_scope()), sidebar_cell()
    history.inputs[picks.label_of(setup_of(scope))] = inputs
    if not inputs and (needed := _parameters(required=True)):
        raise UsageError(f"The model needs an input for {listed(needed)}.")
    cell.variables = {"torch": torch, "example_inputs": scope.example_inputs, **cell.variables}
    return cell.call(method_of(scope), inputs)


def _files(suffixes: Collection[str]) -> list[str]:
    return sorted(x.name for x in Path().iterdir() if x.suffix.lower() in suffixes)[:_MAX_CHOICES]


def _examples() -> Iterator[InputChoice]:
    if current.scope and setup_of(current.scope).loaded.onnx:
        yield {"name": "example inputs", "code": "**example_inputs()", "detail": ""}


def _as_input(name: str, value: object, keywords: Collection[str]) -> Iterator[InputChoice]:
    """A tensor or a batch, as it is written in a call."""
    if isinstance(value, torch.Tensor | np.ndarray):
        shape = None if getattr(value, "is_nested", False) else value.shape
        code = f"{name}={name}" if name in keywords else name
        yield {"name": name, "code": code, "detail": shape_text(shape)}
    elif isinstance(value, Mapping) and isinstance(next(iter(value.values()), 0), torch.Tensor):
        yield {"name": name, "code": f"**{name}", "detail": f"{{{listed(value, most=2)}}}"}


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


STATE = {"scope": state}
REQUESTS = (facts, choices, load, start)
