"""Shows a watch DeepSpeed's backward passes and steps as those of a plain loop.

The engine divides and scales the loss by itself. Its optimizers move the gradients into flat
partitions, skip a step if any overflows, and step a torch optimizer once for each parameter group.
So the watch does not look inside these calls, and takes each as one event.
"""

import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer

from tensorscope.record.notation import listed
from tensorscope.record.steps import Gap, Site
from tensorscope.torch_compat import deepspeed_engine
from tensorscope.torch_compat.loop_patches import Interception
from tensorscope.torch_compat.undo import UndoStack
from tensorscope.training.detectors.detector import Detectors, Loop
from tensorscope.training.events import ShardedStep, Update
from tensorscope.training.loop_mode import AnyCallable, LoopMode
from tensorscope.training.seeds import Seeds

_BACKWARD = Interception(deepspeed_engine.engine_class, "backward")
_SCALE = Interception(deepspeed_engine.engine_class, "scale")
_MODEL_STEP = Interception(deepspeed_engine.engine_class, deepspeed_engine.MODEL_STEP)
_NO_NORM = Gap("no-gradients", "DeepSpeed computed no gradient norm, so only losses were checked.")


class _Listener(Protocol):
    loop: Loop
    detectors: Detectors

    def scaled(self, loss: Any, result: Any) -> None: ...

    def backward(self, seeds: Seeds, site: Site, run: AnyCallable) -> Any: ...

    def sharded_step(self, update: Update, step: ShardedStep) -> None: ...

    def hold_back(self, optimizer: Optimizer) -> None: ...

    def stepped(self, optimizer: Optimizer) -> None: ...


class DeepSpeedEvents:
    """Intercepts the engine's methods, from the import of DeepSpeed until `undo` closes."""

    def __init__(self, listener: _Listener, mode: LoopMode, undo: UndoStack) -> None:
        self._listener, self._mode = listener, mode
        self._undo: UndoStack | None = undo

    def attach(self) -> None:
        """A script imports DeepSpeed after its watch has begun."""
        if self._undo is not None and (engine := deepspeed_engine.engine_class()):
            undo, self._undo = self._undo, None
            _BACKWARD.hold(undo, self._backward)
            _MODEL_STEP.hold(undo, self._model_step)
            if hasattr(engine, "scale"):
                _SCALE.hold(undo, self._scale)

    def _scale(self, original: AnyCallable, engine: Any, loss: Any) -> Any:
        """For a loop that calls `backward` on the result."""
        self._leave_gradients_to(engine)
        self._listener.scaled(loss, result := original(engine, loss))
        return result

    def _backward(
        self, original: AnyCallable, engine: Any, loss: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not (isinstance(loss, torch.Tensor) and loss.requires_grad and loss.numel() == 1):
            return original(engine, loss, *args, **kwargs)
        self._leave_gradients_to(engine)
        passes = engine.gradient_accumulation_steps() if kwargs.get("scale_wrt_gas", True) else 1
        share = loss / passes if passes > 1 else loss  # so that an iteration's loss is their mean
        site = self._listener.loop.sites.users(sys._getframe(1))
        if deepspeed_engine.loss_scale(engine) != 1:
            self._listener.scaled(share, share)
        return self._mode.unseen(
            self._listener.backward,
            *([(share, None)], site, lambda: original(engine, loss, *args, **kwargs)),
        )

    def _model_step(self, original: AnyCallable, engine: Any, *args: Any) -> Any:
        if not _keeps_gradients(engine):
            return original(engine, *args)
        site = self._listener.loop.sites.users(sys._getframe(1))
        return self._mode.unseen(self._step, engine, site, lambda: original(engine, *args))

    def _step(self, engine: Any, site: Site, run: Callable[[], Any]) -> Any:
        """Report it as the first group is about to be updated or, if none is, afterwards."""
        listener, inner = self._listener, engine.optimizer.optimizer
        update = Update(site, inner, list(engine.module.parameters()))
        groups, has_begun = inner.param_groups, False

        def report(skipped: bool) -> None:
            norm, scale = (
                deepspeed_engine.gradient_norm(engine),
                deepspeed_engine.loss_scale(engine),
            )
            if norm is None and not skipped:
                listener.loop.record.add_gap(_NO_NORM)
            step = ShardedStep(groups, norm, engine.gradient_clipping(), scale, skipped)
            listener.sharded_step(update, step)

        def before_group(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                report(skipped=False)
            listener.hold_back(optimizer)

        with UndoStack() as undo:
            undo.callback(setattr, inner, "param_groups", groups)  # it steps with one of them
            undo.callback(inner.register_step_pre_hook(before_group).remove)
            result = run()
        if not has_begun:
            report(skipped=True)
        listener.stepped(inner)
        return result

    def _leave_gradients_to(self, engine: Any) -> None:
        if _keeps_gradients(engine) and (
            dropped := self._listener.detectors.drop_gradient_readers()
        ):
            codes = listed((f"`{x.code}`" for x in dict.fromkeys(dropped)), most=len(dropped))
            text = f"DeepSpeed keeps the gradients to itself, so nothing was checked for {codes}."
            self._listener.loop.record.add_gap(Gap("skipped", text))


def _keeps_gradients(engine: Any) -> bool:
    """In float32 and without ZeRO, it steps the user's optimizer as any loop does."""
    return isinstance(getattr(engine.optimizer, "optimizer", None), Optimizer)
