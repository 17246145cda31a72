"""Finds the modules that a PyTorch candidate has in common with its reference."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.bisection.plan import Part
from tensorscope.comparison.matching.module_paths import ModulePaths
from tensorscope.comparison.op_kinds import norm_after
from tensorscope.comparison.outline import Activation, OutlineCall, RunOutline
from tensorscope.torch_compat.compiled_code import MARK, WRAPPED
from tensorscope.torch_compat.internals import forward_hooks, is_compiled, own_children
from tensorscope.tracing.module_names import joined

Side = tuple[TorchBackend, RunOutline]

_BOOKKEEPING = {*vars(nn.Module()), MARK} - {"training"}


@dataclass(frozen=True, eq=False)
class ModulePair:
    """A module on both sides, with its first call on each.

    Attributes:
        fused: What follows the reference's module, and is a part of the candidate's.
    """

    reference: nn.Module
    candidate: nn.Module
    ours: OutlineCall
    theirs: OutlineCall
    fused: tuple[nn.Module, ...]

    @property
    def is_cast(self) -> bool:
        """Whether the two read or return other dtypes."""
        sides = (self.ours.inputs, self.theirs.inputs), (self.ours.outputs, self.theirs.outputs)
        return any(x != y for side in sides for x, y in casts(*side).items())

    @property
    def differs(self) -> bool:
        """Whether the two can give other results, if neither is compiled."""
        ours, theirs = self.reference, _unwrapped(self.candidate)
        if self.is_cast:
            return True
        if ours is theirs:
            return False
        if _settings(ours) != _settings(theirs):
            return True
        mine, others = ([*x.parameters(), *x.buffers()] for x in (ours, theirs))
        return len(mine) != len(others) or not all(map(_is_same, mine, others))


def module_pairs(reference: Side, candidate: Side) -> dict[Part, ModulePair]:
    """In the order of their first calls, so each comes after the one that calls it."""
    (backend, run), (other_backend, other) = reference, candidate
    calls = {x.path: y for (x, *_), (y, *_) in reversed(ModulePaths(run, other, []).calls())}
    for path, wrapper in list(calls.items()):
        inside = f"{wrapper.path}.{WRAPPED}."
        for call in other.calls if is_compiled(other_backend.modules.get(wrapper.path)) else ():
            if call.path.startswith(inside):
                calls.setdefault(joined(path, call.path.removeprefix(inside)), call)
    # A quantiser keeps a layer's path, even where it drops the neighbours that it fused with it.
    for call in reversed(other.calls):
        if type(other_backend.modules.get(call.path)).__module__.startswith("torch.ao."):
            calls.setdefault(call.path, call)
    computing = {path for path, call in calls.items() if call.operations}
    pairs: dict[Part, ModulePair] = {}
    for ours in run.calls:
        if (
            ours.path
            and ours.path in computing
            and not _is_whole(theirs := calls[ours.path], other)
        ):
            modules = backend.modules[ours.path], other_backend.modules[theirs.path]
            fused = tuple(_fused(ours, modules[1], backend.modules, computing))
            pair = ModulePair(*modules, ours, theirs, fused)
            pairs.setdefault(Part(ours.path, ours.path, ours.kind), pair)
    return pairs


def casts(
    source: Mapping[str, Activation], wanted: Mapping[str, Activation]
) -> dict[torch.dtype, torch.dtype]:
    """For each dtype among a call's inputs or outputs, that of the first such on the other side."""
    pairs = [(x.dtype, wanted[label].dtype) for label, x in source.items() if label in wanted]
    return dict(reversed(pairs))


def _fused(
    call: OutlineCall, theirs: nn.Module, modules: Mapping[str, nn.Module], computing: set[str]
) -> Iterator[nn.Module]:
    norm = norm_after(call.operations[0]) if len(call.operations) == 1 else None
    if norm is not None and "BatchNorm" in norm.call.kind and norm.call.path not in computing:
        yield modules[norm.call.path]
    if type(theirs).__module__.startswith("torch.ao.") and "ReLU" in type(theirs).__name__:
        yield from [] if "ReLU" in call.kind else [nn.ReLU()]


def _is_whole(call: OutlineCall, run: RunOutline) -> bool:
    """Whether it is the model itself, inside a wrapper."""
    return len(call.operations) == len(run.operations) and any(x.parent is call for x in run.calls)


def _unwrapped(module: nn.Module) -> nn.Module:
    inner = own_children(module).get(WRAPPED)
    return module if inner is None else inner


def _settings(module: nn.Module) -> list[object]:
    """All but its parameters and buffers that decides what it computes."""
    return [
        (
            type(x),
            [list(hooks.values()) for hooks in forward_hooks(x)],
            {
                k: repr(v)
                for k, v in vars(x).items()
                if k not in _BOOKKEEPING and not is_compiled(v)
            },
        )
        for x in module.modules()
    ]


def _is_same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    facts = [(type(x), x.dtype, x.device, x.layout) for x in (ours, theirs)]
    is_plain = type(ours) in (torch.Tensor, nn.Parameter) and ours.layout is torch.strided
    return is_plain and facts[0] == facts[1] and torch.equal(ours, theirs)
