"""Ties a scope to the variable or file that it came from, and loads it again when that changes."""

import contextlib
import weakref
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any, NamedTuple

import torch
from IPython.core.interactiveshell import InteractiveShell

from tensorscope.api.scope import Scope, setup_of
from tensorscope.errors import LoadError, UsageError
from tensorscope.jupyter import commands
from tensorscope.jupyter.cell import sidebar_cell
from tensorscope.jupyter.current import current
from tensorscope.jupyter.history import history
from tensorscope.jupyter.viewer import serial
from tensorscope.loading.onnx_objects import is_onnx_model
from tensorscope.loading.origins import Origin
from tensorscope.loading.sources import Source, load_source
from tensorscope.record.notation import dtype_text
from tensorscope.session.setup import Setup
from tensorscope.session.workspace import workspace
from tensorscope.tracing.module_names import root_module

_CARRIED = ("stats", "budget", "hooks", "exemptions")  # from one load of a model to the next


class _Pick(NamedTuple):
    """Where a loaded model came from."""

    source: str | None  # a variable, a file or an expression
    identity: object  # of what the variable held
    original: object = None  # kept alive, since a cast copy cannot be cast back exactly


_picks = weakref.WeakKeyDictionary[Origin, _Pick]()
_checksums: dict[int, int] = {}  # of the ONNX models in variables, by id


def variables() -> Iterator[tuple[str, Any]]:
    """The notebook's public variables, oldest first."""
    shell = InteractiveShell.instance() if InteractiveShell.initialized() else None
    names = list(shell.user_ns.items()) if shell else []
    return ((name, value) for name, value in names if not name.startswith("_"))


def is_model(value: object) -> bool:
    """By its type alone, since a proxy may raise when it is asked anything."""
    kind: Any = type(value)
    is_own_function = kind is type(is_model) and value.__module__ == "__main__"
    return is_own_function or issubclass(kind, torch.nn.Module | Scope) or is_onnx_model(value)


def identity_of(model: object) -> object:
    """It tells a variable's model from any other. An ONNX model counts by its contents, since
    what is loaded is a copy, which does not follow an edit."""
    if not is_onnx_model(model):
        return serial(model)
    from tensorscope.onnx.reader.sources import serialized

    if (checksum := _checksums.get(id(model))) is None:
        with contextlib.suppress(LoadError):  # too large to load, and so not one that was
            checksum = _checksums[id(model)] = zlib.crc32(serialized(model))
    return "onnx", checksum


def forget_checksums() -> None:
    """They hold only until the user's code runs."""
    _checksums.clear()


def source_of(setup: Setup) -> str | None:
    """What was picked to get it, or else the first variable that was seen to hold its model."""
    if (origin := setup.origin) is None:
        return None
    if (pick := _picks.get(origin)) is None or pick.source is None:
        model = original_of(setup)
        name = next((name for name, x in variables() if x is model and is_model(x)), None)
        _picks[origin] = pick = _Pick(name, _identity_loaded(setup, name), pick and pick.original)
    return pick.source


def label_of(setup: Setup) -> str:
    """The name under which the sidebar remembers a model's hooks and inputs."""
    return source_of(setup) or setup.loaded.name


def placement_of(setup: Setup) -> dict[str, str]:
    """The device and dtype that were asked for."""
    device, dtype = setup.loaded.device, setup.loaded.dtype
    return {"device": str(device or ""), "dtype": dtype_text(dtype) if dtype else ""}


def is_placed(setup: Setup) -> bool:
    """Whether it was loaded with a device or a dtype."""
    return any(placement_of(setup).values())


def original_of(setup: Setup) -> Source | None:
    """What to load for the model as it is now, in its own dtype. None if that has been freed."""
    origin = setup.origin
    if origin is not None and (setup.loaded.onnx or is_placed(setup) or origin.is_rewritten):
        return origin.source
    return setup.loaded.model


def is_reassigned(setup: Setup) -> bool:
    """Whether its variable holds another model now."""
    pick = _picks.get(setup.origin) if setup.origin else None
    return pick is not None and _identity_in(pick.source) not in (pick.identity, None)


def is_rewritten(setup: Setup) -> bool:
    """Whether its file, or the external data of that, has been written since it was read."""
    if setup.origin is not None and setup.origin.is_rewritten:
        return True
    try:
        if file := setup.loaded.onnx:
            file.require_same_data()
    except LoadError:
        return True
    return False


def is_same_model(ran: Setup | None, now: Setup) -> bool:
    """Whether both are loads of one model or file, on the same device and dtype."""
    if ran is None or ran.origin is None or now.origin is None:
        return ran is now
    if ran.origin is now.origin:
        return True
    ours, theirs = ran.origin.source, now.origin.source
    is_same_source = ours is theirs or (
        isinstance(ours, str | Path | MethodType) and ours == theirs
    )
    return ours is not None and is_same_source and placement_of(ran) == placement_of(now)


def named(source: str) -> Any:
    """The model, scope or file that these words stand for."""
    return commands.model_named(source.strip(), sidebar_cell())


def placed_anew(model: Setup | Source, device: str, dtype: str) -> Setup:
    """A setup of this model on that device and dtype. It does not become the current one."""
    trust, carried, earlier = False, {}, None
    if isinstance(model, Setup):
        trust, carried = bool(model.origin and model.origin.trust), _carried(model)
        original, earlier = original_of(model), model.loaded
        if original is None and model.loaded.dtype and not dtype:
            raise UsageError(
                "The model that this one was cast from is gone. Keep it in a variable."
            )
        model = model.loaded.model if original is None else original
    loaded = load_source(model, device or None, dtype or None, trust)
    if earlier is not None and callable(model):  # it keeps its name, and its processor
        placed = {name: getattr(loaded, name) for name in ("model", "device", "dtype", "is_copy")}
        loaded = replace(earlier, **placed)
    return Setup(loaded, origin=Origin(model, loaded.is_copy, trust), **carried)


def pick(source: str | None, device: str, dtype: str) -> Scope:
    """Make `source`, or with None the current model, current on that device and dtype."""
    before = current.scope
    if before is not None:
        history.settings[label_of(setup_of(before))] = _carried(setup_of(before))
    model = named(source) if source else commands.current_scope()
    if isinstance(model, Scope) and model is not before and not (device or dtype):
        scope, original = model, None
    else:
        setup = placed_anew(setup_of(model) if isinstance(model, Scope) else model, device, dtype)
        if not isinstance(model, Scope):
            vars(setup).update(history.settings.get(source or "", {}))
        scope, original = Scope(setup), setup.origin and setup.origin.source
    if (origin := setup_of(scope).origin) is not None:
        source = source or source_of(setup_of(model))
        _picks[origin] = _Pick(source, _identity_in(source), original)
    return workspace.announce(scope)


def up_to_date(scope: Scope) -> Scope:
    """The current scope, loaded again if it may no longer be the model that it stands for."""
    setup = setup_of(scope)
    if is_reassigned(setup):
        return pick(source_of(setup), **placement_of(setup))
    if is_rewritten(setup) or _is_own_copy(setup):
        return pick(None, **placement_of(setup))
    return scope


def as_it_is_now(setup: Setup) -> Setup:
    """The same for a setup, which does not become the current one."""
    if is_reassigned(setup):
        model = named(source_of(setup) or "")
        model = setup_of(model) if isinstance(model, Scope) else model
        return placed_anew(model, **placement_of(setup))
    if is_rewritten(setup) or _is_own_copy(setup):
        return placed_anew(setup, **placement_of(setup))
    return setup


def root_now(setup: Setup) -> torch.nn.Module | None:
    """The module whose layers the next run will have. Nothing is copied or read for it."""
    if is_reassigned(setup):
        model = named(source_of(setup) or "")
        return setup_of(model).loaded.root if isinstance(model, Scope) else root_module(model)
    original = original_of(setup)
    return (
        root_module(original) if callable(original) and _is_own_copy(setup) else setup.loaded.root
    )


def _is_own_copy(setup: Setup) -> bool:
    """A copy that the notebook can reach may have been trained or changed, and so must stay."""
    if not (is_placed(setup) and callable(original_of(setup)) and setup.loaded.root is not None):
        return False
    return not any(
        setup_of(x).origin is setup.origin
        if type(x) is Scope
        else setup.loaded.is_copy and x is setup.loaded.model
        for _, x in variables()
    )


def _carried(setup: Setup) -> dict[str, Any]:
    return {name: getattr(setup, name) for name in _CARRIED}


def _identity_in(variable: str | None) -> object:
    value = next((x for name, x in variables() if name == variable), None)
    return identity_of(value) if is_model(value) else None


def _identity_loaded(setup: Setup, variable: str | None) -> object:
    """The rest of the cell that loaded an ONNX model may have edited it."""
    if variable and (file := setup.loaded.onnx) and isinstance(file.source, bytes):
        return "onnx", zlib.crc32(file.source)
    return _identity_in(variable)
