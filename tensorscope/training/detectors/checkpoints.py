"""A `load_state_dict` that raises nothing, and leaves weights as they were."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tensorscope.checks.catalog import Violation, define
from tensorscope.checks.guard import guarded
from tensorscope.record.notation import counted
from tensorscope.record.steps import Site
from tensorscope.torch_compat import loop_patches
from tensorscope.torch_compat.internals import local_part, no_torch_function, storage_key
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.training.detectors.detector import Detector, Loop
from tensorscope.training.detectors.wording import owner_of
from tensorscope.training.events import Call, Update

NOT_LOADED = define("weights-not-loaded", "Weights that were to be loaded were not.", "warning")

Shapes = dict[str, tuple[int, ...]]

_RENAMED = {"gamma": "weight", "beta": "bias"}
_MAX_WRITES = 10_000


@dataclass
class _Miss:
    """A load that has left weights out. A later one may yet make up for it."""

    violation: Violation
    cause: str
    site: Site
    iteration: int
    module: nn.Module
    owner: str  # within that module
    ids: set[int]


class Checkpoints(Detector):
    """Judges each load when the model is next called, so that a second try counts."""

    checks = (NOT_LOADED,)

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._misses: list[_Miss] = []
        self._written: set[int] = set()  # storages, since the last update
        self._is_loading = False

    def start(self, undo: UndoStack) -> None:
        loop_patches.LOAD_STATE_DICT.hold(undo, self._load)

    def written(self, tensors: Sequence[torch.Tensor], by_update: bool) -> None:
        if not (by_update or self._is_loading) and len(self._written) < _MAX_WRITES:
            self._written.update(storage_key(x) for x in tensors if not x.requires_grad)

    def before_update(self, update: Update) -> None:
        self._written.clear()

    def before_call(self, call: Call) -> None:
        if self._misses:
            self.finish()

    def finish(self) -> None:
        misses, self._misses = self._misses, []
        for miss in misses:
            names = self.loop.modules.names
            path = names.of(miss.module).path if names.knows(miss.module) else ""
            where = {"op": "load_state_dict", "module": ".".join(filter(None, [path, miss.owner]))}
            self.loop.report(
                miss.violation, miss.site, miss.iteration, **where, cause=miss.cause, key=miss.site
            )

    def _load(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        state, is_own, was_loading = args[0] if args else kwargs.get("state_dict"), False, False
        guard = guarded(self.loop.record, f"The check for `{NOT_LOADED.code}`")
        with guard, no_torch_function():
            is_own = isinstance(state, Mapping) and self._is_own_storage(module, state)
        try:
            was_loading, self._is_loading = self._is_loading, True
            result = original(module, *args, **kwargs)
        finally:
            self._is_loading = was_loading
        with guard, no_torch_function():
            assert isinstance(state, Mapping)
            self._judge(module, state, result.missing_keys, result.unexpected_keys, is_own)
        return result

    def _is_own_storage(self, module: nn.Module, state: Mapping[str, Any]) -> bool:
        """Editing a state dict in place and loading it is a detour, but it does its work."""
        pairs = [
            (storage_key(local_part(x)), storage_key(local_part(state[name])))
            for name, x in module.named_parameters()
            if isinstance(state.get(name), torch.Tensor) and not (is_lazy(x) or x.is_meta)
        ]
        return bool(pairs) and all(a == b and a not in self._written for a, b in pairs)

    def _judge(
        self,
        module: nn.Module,
        state: Mapping[str, Any],
        missing: list[str],
        unexpected: list[str],
        is_own: bool,
    ) -> None:
        self.loop.checked.add(NOT_LOADED.code)
        weights, absent = dict(module.named_parameters(remove_duplicate=False)), set(missing)
        loaded = set() if is_own else {id(x) for name, x in weights.items() if name not in absent}
        self._misses = [x for x in self._misses if x.ids.isdisjoint(loaded)]
        left = {name: _shape(x) for name, x in weights.items() if id(x) not in loaded}
        if not left:
            return
        unused = {key: _shape(state[key]) for key in unexpected if key in state}
        near = _near_matches(left, unused, last=list(weights)[-1])
        first = next(iter(near or left))
        if is_own:
            cause = "`state_dict()` returns the live tensors, so it has changed with the model."
            violation = NOT_LOADED(
                "The state dict holds the model's own tensors, so loading it changes nothing.",
                hint="Keep `copy.deepcopy(model.state_dict())`. If you merged a checkpoint into "
                "the dict, none of its keys was taken.",
            )
        elif near or not loaded:
            what = "None of the weights was" if not loaded else f"{len(near):,} weights were not"
            what = "1 weight was not" if loaded and len(near) == 1 else what
            cause, hint = _mismatch(first, near.get(first), state)
            details = (
                f"{what} loaded, and `strict=False` has hidden that. The checkpoint has "
                f"{counted(len(unexpected), 'key')} that the model lacks."
            )
            violation = NOT_LOADED(details, hint=hint)
        else:
            return
        ids = {id(weights[name]) for name in near or left}
        site, iteration = self.loop.here(), self.loop.iterations.number
        self._misses.append(_Miss(violation, cause, site, iteration, module, owner_of(first), ids))


def _near_matches(missing: Shapes, unused: Shapes, last: str) -> dict[str, str]:
    """For missing weights, the unused keys that are theirs under another name."""
    by_ending: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for key, shape in unused.items():
        by_ending.setdefault((_parts(key)[-1], shape), []).append(key)
    near = {}
    for name, shape in missing.items():
        candidates = by_ending.get((_parts(name)[-1], shape), ())
        if key := next((x for x in candidates if _differs_by_wrappers(name, x)), ""):
            near[name] = key
    return near or _renamed_part(missing, unused, last)


def _differs_by_wrappers(name: str, key: str) -> bool:
    """Whether one is the other with more levels, such as `module.` or `.base_layer`."""
    shorter, longer = sorted((_parts(name), _parts(key)), key=len)
    rest = iter(longer)
    return all(part in rest for part in shorter)


def _renamed_part(missing: Shapes, unused: Shapes, last: str) -> dict[str, str]:
    """A part whose weights are all there under another prefix. The model's last part may be a new
    head that has the old one's shapes."""
    ours, theirs = _by_prefix(missing), _by_prefix(unused)
    for prefix, members in ours.items():
        if not last.startswith(prefix) and any(len(shape) > 1 for shape in members.values()):
            for other in (x for x, found in theirs.items() if members.items() <= found.items()):
                return {prefix + name: other + name for name in members}
    return {}


def _by_prefix(shapes: Shapes) -> dict[str, Shapes]:
    groups: dict[str, Shapes] = {}
    for name, shape in shapes.items():
        top, dot, rest = name.partition(".")
        groups.setdefault(top + dot, {})[rest] = shape
    return groups


def _mismatch(name: str, key: str | None, state: Mapping[str, Any]) -> tuple[str, str]:
    """The cause and the hint."""
    nested = (x for x, inner in state.items() if isinstance(inner, Mapping) and inner)
    if key is None and (outer := max(nested, key=lambda x: len(state[x]), default=None)):
        return "The checkpoint is a dict of several things.", f"Load `checkpoint[{outer!r}]`."
    if key is None:
        theirs = f"`{next(iter(state))}`" if state else "none"
        cause = f"The model has keys such as `{name}`, and the checkpoint {theirs}."
        return cause, "Load with `strict=True` to see all the keys that differ."
    cause = f"The checkpoint has `{key}` where the model has `{name}`."
    if key.endswith(name):
        return cause, f"Remove the prefix `{key.removesuffix(name)}` from the checkpoint's keys."
    if name.endswith(key):
        return cause, f"Load it into the submodule `{name.removesuffix(key).rstrip('.')}`."
    return cause, "Rename the checkpoint's keys."


def _parts(key: str) -> list[str]:
    return [_RENAMED.get(part, part) for part in key.split(".")]


def _shape(value: object) -> tuple[int, ...]:
    return tuple(value.shape) if isinstance(value, torch.Tensor) and not is_lazy(value) else (-1,)
