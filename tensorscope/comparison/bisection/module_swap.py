"""Runs a PyTorch candidate with some of the reference's modules in the place of its own."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorscope.comparison.backends.protocol import UntracedOutputs
from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.outline import Activation, Crash, OutlineCall
from tensorscope.replay.isolated_run import isolated_run
from tensorscope.torch_compat.compiler_sandbox import compile_aside
from tensorscope.torch_compat.nesting import mapped
from tensorscope.torch_compat.patches import disable_attention_fast_path, run_compiled_code_eagerly
from tensorscope.torch_compat.undo import UndoStack

_QUANTISED = (torch.quint8, torch.qint8, torch.qint32)
_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True, eq=False)
class ModulePair:
    """A module on both sides, with its first call on each."""

    reference: nn.Module
    candidate: nn.Module
    ours: OutlineCall
    theirs: OutlineCall

    @property
    def differs(self) -> bool:
        """Whether the two can give other results, if neither is compiled."""
        ours, theirs = self.reference, self.candidate
        sides = (self.ours.inputs, self.theirs.inputs), (self.ours.outputs, self.theirs.outputs)
        if any(x != y for side in sides for x, y in _casts(*side).items()):
            return True
        if ours is theirs:
            return False
        if (type(ours), ours.training, repr(ours)) != (type(theirs), theirs.training, repr(theirs)):
            return True
        mine, others = ([*x.parameters(), *x.buffers()] for x in (ours, theirs))
        return len(mine) != len(others) or not all(map(_is_same, mine, others))


def run_swapped(
    candidate: TorchBackend, pairs: Collection[ModulePair], compiled: bool, with_grad: bool = False
) -> UntracedOutputs | Crash:
    """The reference's modules run uncompiled. So does everything else, unless `compiled`."""
    with isolated_run() as run:
        undo = run.isolation.undo
        run.isolation.protect(*(x.reference for x in pairs))
        if compiled:
            compile_aside(undo, allow_breaks=bool(pairs))
        else:
            run_compiled_code_eagerly(undo)
            disable_attention_fast_path(undo)  # it calls none of a layer's submodules
        for pair in pairs:
            forward = _standing_in(pair)
            replacement = torch.compiler.disable(forward) if compiled else forward
            _replace_forward(pair.candidate, replacement, undo)
        return candidate.run_once(in_callers_modes=with_grad)


def _replace_forward(module: nn.Module, forward: Callable[..., Any], undo: UndoStack) -> None:
    members = vars(module)
    if "forward" in members:
        undo.callback(members.__setitem__, "forward", members["forward"])
    else:
        undo.callback(members.pop, "forward", None)
    members["forward"] = forward


def _standing_in(pair: ModulePair) -> Callable[..., Any]:
    """The reference's module, between casts from and to the tensors that the candidate has."""
    ours, theirs = pair.reference, pair.candidate
    call = ours.forward if ours is theirs else ours
    inward = _casts(pair.theirs.inputs, pair.ours.inputs)
    outward = _casts(pair.ours.outputs, pair.theirs.outputs)
    home, away = _device(ours.parameters()), _device(theirs.parameters())
    autocast = {x: torch.is_autocast_enabled(x) for x in _AUTOCAST_DEVICES}

    def forward(*args: Any, **kwargs: Any) -> Any:
        given: list[torch.Tensor] = []

        def to_reference(tensor: torch.Tensor) -> torch.Tensor:
            given.append(tensor)
            tensor = tensor.dequantize() if tensor.is_quantized else tensor
            return tensor.to(home, inward.get(tensor.dtype))

        def to_candidate(tensor: torch.Tensor) -> torch.Tensor:
            if (dtype := outward.get(tensor.dtype)) not in _QUANTISED:
                return tensor.to(away or _device(given), dtype)
            if hasattr(theirs, "scale"):
                scale, zero = float(theirs.scale), int(theirs.zero_point)  # type: ignore[arg-type]
            else:
                scale, zero = given[0].q_scale(), given[0].q_zero_point()
            return torch.quantize_per_tensor(tensor, scale, zero, dtype)

        args, kwargs = mapped((args, kwargs), (torch.Tensor,), to_reference, objects=False)
        before = {x: torch.is_autocast_enabled(x) for x in autocast}
        try:
            _set_autocast(autocast)
            output = call(*args, **kwargs)
        finally:
            _set_autocast(before)
        return mapped(output, (torch.Tensor,), to_candidate, objects=False)

    return forward


def _set_autocast(enabled: Mapping[str, bool]) -> None:
    for device, is_on in enabled.items():
        torch.set_autocast_enabled(device, is_on)


def _casts(
    source: Mapping[str, Activation], wanted: Mapping[str, Activation]
) -> dict[torch.dtype, torch.dtype]:
    """For each dtype among a call's inputs or outputs, that of the first such on the other side."""
    pairs = [(x.dtype, wanted[label].dtype) for label, x in source.items() if label in wanted]
    return dict(reversed(pairs))


def _device(tensors: Iterable[torch.Tensor]) -> torch.device | None:
    return next((x.device for x in tensors), None)


def _is_same(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    facts = [(type(x), x.dtype, x.device, x.layout) for x in (ours, theirs)]
    is_plain = type(ours) in (torch.Tensor, nn.Parameter) and ours.layout is torch.strided
    return is_plain and facts[0] == facts[1] and torch.equal(ours, theirs)
