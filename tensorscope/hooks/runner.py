"""Fires hooks during a run."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.errors import HookError
from tensorscope.hooks.edits import Edit, Edits, WriteDetector
from tensorscope.hooks.kept import SIDES, KeptTensors, TensorKey, point_name
from tensorscope.hooks.patterns import layer_index
from tensorscope.hooks.targets import PatternTarget
from tensorscope.record.exceptions import message_of
from tensorscope.record.steps import Step
from tensorscope.torch_compat.checkpointed_draws import allow_for_draws
from tensorscope.torch_compat.edited_checkpoints import leave_checkpointing, may_be_recomputed
from tensorscope.torch_compat.global_state import RngState
from tensorscope.torch_compat.internals import view_base
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.tracing.observer import PointObserver
from tensorscope.tracing.ops import Op
from tensorscope.tracing.tracer import Tracer

Callback = Callable[[str, torch.Tensor, int], object]
Inspect = Callable[[Tracer, Any, str, torch.Tensor], None]


@dataclass(eq=False)
class Hook:
    """What `scope.hook` or `scope.expect` has set up."""

    target: PatternTarget
    callback: Callback | None  # without one, the tensor is kept
    on: str
    every: bool
    expectation: object = None  # instead of either, it is handed to the run's inspector


class HookRunner(PointObserver):
    """Fires a scope's hooks during one run. The list is the scope's own, and may change."""

    def __init__(
        self,
        hooks: list[Hook],
        tensors: KeptTensors,
        edits: Edits,
        inspect: Inspect,
        has_body: bool,
    ) -> None:
        self._inspect = inspect
        self._has_body = has_body
        self._hooks = hooks
        self.tensors = tensors
        self._edits = edits
        self._leaf_hooks = UndoStack()
        self.sides: Sequence[str] = SIDES  # a replay for a backward pass fires gradient hooks only
        self.muted = False  # while a debugger repeats what the callbacks have already seen
        self.on_edit: Callable[[str, str, Edit], None] = lambda name, side, edit: None
        self.fired: set[Hook] = set()
        self.awaiting: set[Hook] = set()  # gradient hooks that found a tensor which will get one
        self.taps: dict[str, None] = {}
        self.error: HookError | None = None  # kept, in case the model catches it

    def at(self, tracer: Tracer, kind: str, name: str, side: str, payload: Any) -> Any:
        if kind == "tap":
            self.taps[name] = None
        if not self._hooks:
            return payload
        kept: set[TensorKey] = set()  # two hooks that keep the same tensor make one entry
        for hook in tuple(self._hooks):
            if (hook.on == "input") != (side == "input") or hook.on not in self.sides:
                continue
            shown = hook.target.name_for(kind, name)
            if shown is None:
                continue
            for position, tensor in enumerate(main_tensors(payload)[: None if hook.every else 1]):
                self.fired.add(hook)
                key = TensorKey(shown, hook.on, position)
                if hook.expectation is not None:
                    self._inspect(tracer, hook.expectation, shown, tensor)
                    continue
                if hook.callback is None:
                    if key in kept:
                        continue
                    kept.add(key)
                if hook.on == "grad":
                    self._await_gradient(hook, key, tensor, kind)
                elif self.muted and hook.callback is not None:
                    continue
                elif (new := self._fire(hook, key, tensor, kind)) is not None:
                    payload, edit = self._edits.make(tracer, name, side, payload, position, new)
                    self.on_edit(name, side, edit)
                    kept.discard(key)
        return payload

    def before_op(self, tracer: Tracer, op: Op, arguments: Arguments) -> Arguments:
        return super().before_op(tracer, op, arguments) if self._hooks else arguments

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        return super().after_op(tracer, step, arguments, result) if self._hooks else result

    def callbacks(self) -> list[Hook]:
        return [hook for hook in self._hooks if hook.callback is not None and hook.on != "grad"]

    def listens(self, event: str) -> bool:
        """In a `with` body hooks can still be added. In a single call, these are all."""
        patterns = [pattern for hook in self._hooks for pattern in hook.target.selector.patterns]
        if event.endswith("_op"):
            patterns = [pattern for pattern in patterns if pattern.reaches_ops]
        return super().listens(event) and (self._has_body or bool(patterns))

    def looks_inside(self, path: str, module: torch.nn.Module) -> bool:
        return any(hook.target.selects_inside(path, module) for hook in self._hooks)

    def close(self) -> None:
        """Gradient hooks on the run's own graph stay, so that a later backward still fires them.
        Those on parameters and inputs would outlive it."""
        self._leaf_hooks.close()

    def _fire(
        self, hook: Hook, key: TensorKey, tensor: torch.Tensor, kind: str
    ) -> torch.Tensor | None:
        """The replacement, if the callback returned one or edited the tensor in place."""
        if hook.callback is None:
            self.tensors.keep(key, tensor, tap=kind in ("tap", "node"))
            return None
        # A checkpoint would recompute without the callback's writes, and without its draws.
        is_checkpointed = key.on != "grad" and may_be_recomputed(sys._getframe(1))
        rng = RngState.now() if is_checkpointed else None
        name, detector = point_name(key.name, key.position), WriteDetector(tensor, is_checkpointed)
        try:
            with UndoStack() as undo:
                leave_checkpointing(undo)
                result = hook.callback(name, tensor, layer_index(key.name))
        except Exception as error:
            self.error = HookError(
                f"The hook on {str(hook.target.selector)!r} failed at {name!r} with "
                f"{type(error).__name__}: {message_of(error)}"
            )
            raise self.error from error
        if rng is not None:
            allow_for_draws(sys._getframe(1), name, rng)
        if isinstance(result, torch.Tensor) and result is not tensor:
            return result
        return tensor if detector.written() else None

    def _await_gradient(self, hook: Hook, key: TensorKey, tensor: torch.Tensor, kind: str) -> None:
        if not tensor.requires_grad:
            return
        self.awaiting.add(hook)
        arrived = False

        def on_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
            nonlocal arrived
            arrived = True
            if gradient is None or hook not in self._hooks:
                return None
            return self._fire(hook, key, gradient, kind)

        handle = tensor.register_hook(on_gradient)
        base, shape = view_base(tensor), tensor.shape
        if tensor.grad_fn is None:
            self._leaf_hooks.callback(handle.remove)
        elif base is not None and base.grad_fn is not None and _is_reshape_of(tensor, base):
            # `linear` returns a view, and an in-place activation then takes it out of the graph.
            def on_base_gradient(gradient: torch.Tensor | None) -> torch.Tensor | None:
                nonlocal arrived
                new = None
                if gradient is not None and not arrived:
                    new = on_gradient(gradient.reshape(shape))
                arrived = False
                return None if new is None or gradient is None else new.reshape(gradient.shape)

            base.register_hook(on_base_gradient)


def _is_reshape_of(view: torch.Tensor, base: torch.Tensor) -> bool:
    return view.numel() == base.numel() and view.is_contiguous() and base.is_contiguous()
