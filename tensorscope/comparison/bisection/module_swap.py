"""Runs a PyTorch candidate with some of the reference's modules in the place of its own."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from tensorscope.comparison.backends.protocol import UntracedOutputs
from tensorscope.comparison.backends.pytorch import TorchBackend
from tensorscope.comparison.bisection.module_pairs import ModulePair, casts
from tensorscope.comparison.bisection.unrounded import Unrounded
from tensorscope.comparison.outline import Crash
from tensorscope.replay.isolated_run import isolated_run
from tensorscope.replay.isolation import Isolation
from tensorscope.torch_compat.compiler_sandbox import compile_aside
from tensorscope.torch_compat.devices import AUTOCAST_KINDS
from tensorscope.torch_compat.internals import forward_hooks
from tensorscope.torch_compat.nesting import mapped
from tensorscope.torch_compat.patches import disable_attention_fast_path, run_compiled_code_eagerly
from tensorscope.torch_compat.undo import UndoStack

Forward = Callable[..., Any]
_Grid = tuple[float, int, torch.dtype]  # the scale, zero point and dtype of a quantised tensor


class ModuleSwap:
    """Runs the candidate again and again. The reference's modules are never compiled."""

    def __init__(self, candidate: TorchBackend, pairs: Iterable[ModulePair]) -> None:
        self._candidate = candidate
        self._grids: dict[nn.Module, _Grid] = {}
        self._unrounded = Unrounded()
        run_eagerly(candidate, {x.candidate: self._noting_grid(x.candidate) for x in pairs})

    def rounds(self, pair: ModulePair) -> bool:
        """Whether the candidate's module returns a quantised tensor."""
        return pair.candidate in self._grids

    def run_eagerly(self, pairs: Collection[ModulePair], joined: bool) -> UntracedOutputs | Crash:
        """With no compiled code and no fused attention. If they are `joined`, a tensor that goes
        straight from one of these modules to another is not cast."""
        with isolated_run() as run:
            forwards = self._stand_ins(pairs, run.isolation, joined)
            with self._unrounded if self._grids else nullcontext():
                return run_eagerly(self._candidate, forwards)

    def run_compiled(
        self, pairs: Collection[ModulePair], with_grad: bool
    ) -> list[UntracedOutputs | Crash]:
        """Two calls. The rest of the candidate's compiled code is compiled anew."""
        with isolated_run() as run:
            undo, forwards = run.isolation.undo, self._stand_ins(pairs, run.isolation)
            compile_aside(undo, allow_breaks=True)
            _replace_forwards({x: torch.compiler.disable(y) for x, y in forwards.items()}, undo)
            return [self._candidate.run_once(in_callers_modes=with_grad) for _ in range(2)]

    def _stand_ins(
        self, pairs: Collection[ModulePair], isolation: Isolation, joined: bool = False
    ) -> dict[nn.Module, Forward]:
        """A stand-in runs the reference's hooks, so the candidate's are off."""
        isolation.protect(*(x for pair in pairs for x in (pair.reference, *pair.fused)))
        for pair in (x for x in pairs if x.reference is not x.candidate):
            for hooks in forward_hooks(pair.candidate):
                isolation.undo.callback(hooks.update, dict(hooks))
                hooks.clear()
        return {x.candidate: self._standing_in(x, joined) for x in pairs}

    def _noting_grid(self, module: nn.Module) -> Forward:
        original = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            if isinstance(output, torch.Tensor) and output.is_quantized:
                self._grids[module] = output.q_scale(), output.q_zero_point(), output.dtype
            return output

        return forward

    def _standing_in(self, pair: ModulePair, joined: bool) -> Forward:
        """The reference's module, between casts from and to the tensors that the candidate has."""
        ours, theirs, grid = pair.reference, pair.candidate, self._grids.get(pair.candidate)
        call = ours.forward if ours is theirs else ours
        inward = casts(pair.theirs.inputs, pair.ours.inputs)
        outward = casts(pair.ours.outputs, pair.theirs.outputs)
        home, away = _device(ours.parameters()), _device(theirs.parameters())
        autocast = {x: torch.is_autocast_enabled(x) for x in AUTOCAST_KINDS}

        def to_reference(tensor: torch.Tensor) -> torch.Tensor:
            tensor = self._unrounded.floats(tensor)
            return tensor.to(home, inward.get(tensor.dtype))

        def to_candidate(device: torch.device | None, tensor: torch.Tensor) -> torch.Tensor:
            if grid is not None:
                return self._unrounded.quantised(tensor.to(device), *grid)
            rounded = tensor.to(device, outward.get(tensor.dtype))
            if joined:
                self._unrounded.remember_cast(tensor, rounded)
            return rounded

        def forward(*args: Any, **kwargs: Any) -> Any:
            device = away or _device(x for x in args if isinstance(x, torch.Tensor))
            args, kwargs = mapped((args, kwargs), torch.Tensor, to_reference, objects=False)
            with UndoStack() as undo:
                for kind, is_on in autocast.items():
                    undo.callback(torch.set_autocast_enabled, kind, torch.is_autocast_enabled(kind))
                    torch.set_autocast_enabled(kind, is_on)
                output = call(*args, **kwargs)
                for module in pair.fused:
                    output = module(output)
            return mapped(output, torch.Tensor, functools.partial(to_candidate, device), False)

        return forward


def run_eagerly(
    side: TorchBackend, forwards: Mapping[nn.Module, Forward]
) -> UntracedOutputs | Crash:
    """With these in the place of its modules' own, and so without the kernels that skip those."""
    with UndoStack() as undo:
        run_compiled_code_eagerly(undo)
        disable_attention_fast_path(undo)
        _replace_forwards(forwards, undo)
        return side.run_once(in_callers_modes=False)


def _replace_forwards(forwards: Mapping[nn.Module, Forward], undo: UndoStack) -> None:
    for module, forward in forwards.items():
        members = vars(module)
        if "forward" in members:
            undo.callback(members.__setitem__, "forward", members["forward"])
        else:
            undo.callback(members.pop, "forward", None)
        members["forward"] = forward


def _device(tensors: Iterable[torch.Tensor]) -> torch.device | None:
    """Offloaded weights rest on meta, and their hooks move the inputs."""
    return next((x.device for x in tensors if not x.is_meta), None)
