"""How hooks, replay and the checks take part in a run without the tracer knowing them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.steps import ModuleCall, Step
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.ops import Op, identify
from tensorscope.tracing.tracer import Tracer


class Stopped(BaseException):
    """Raised by an observer to abandon a run. The model's `except Exception` cannot catch it."""


class Observer:
    """Override the events that matter; the tracer skips the rest.

    Nothing that an observer does is traced. What it returns goes on into the model.
    """

    def listens(self, event: str) -> bool:
        return getattr(type(self), event) is not getattr(Observer, event)

    def before_op(self, tracer: Tracer, op: Op, arguments: Arguments) -> Arguments:
        return arguments

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        """The arguments are final. The call may yet turn out to be no step, as `item` does."""

    def after_query(self, tracer: Tracer, op: Op, args: Sequence[Any], result: Any) -> None:
        """A call that is no step has read a tensor's value, as `item` does, or set grad mode."""

    def function_starts(self, tracer: Tracer, step: FunctionStep, arguments: Arguments) -> None:
        """A custom autograd function is about to run.

        The ops of its forward come next. If it returns a tensor, its own step then has its
        `op_starts` and `after_op`, and only from then on its number.
        """

    def before_write(self, tracer: Tracer, tensors: Sequence[torch.Tensor]) -> None:
        """The op that is starting will write to these."""

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        return result

    def op_failed(self, tracer: Tracer, step: Step, arguments: Arguments, error: Exception) -> None:
        """The error is about to reach the model, which may catch it."""

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        return arguments

    def after_call(self, tracer: Tracer, call: ModuleCall, output: Any) -> Any:
        return output

    def before_outermost(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> None:
        """A call with no traced call round it is about to get its `before_call`."""

    def after_outermost(self, tracer: Tracer, call: ModuleCall, output: Any) -> None:
        """Such a call has had its `after_call`."""

    def outermost_failed(self, tracer: Tracer, call: ModuleCall, error: Exception) -> None:
        """An error is leaving such a call. Its frames still have their variables."""

    def at_tap(self, tracer: Tracer, name: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def at_node(self, tracer: Tracer, name: str, side: str, payload: Any) -> Any:
        """An ONNX node is about to read its "input", or has made its "output"."""
        return payload

    def looks_inside(self, path: str, module: torch.nn.Module) -> bool:
        """Whether it needs the submodules of a layer that torch could run as one fused op."""
        return False


def writes_in_place(step: Step) -> bool:
    return identify(step.func).in_place or bool(step.kwargs.get("inplace"))


def written_result(
    tracer: Tracer, step: Step, arguments: Arguments, result: Any, visit: Callable[[Any], Any]
) -> Any:
    """Let `visit` replace an op's result. The result of an in-place op is the tensor that it
    wrote to, and the model may go on with that, so a replacement is copied into it."""
    written = identify(step.func).written(*arguments) if writes_in_place(step) else ()
    if len(written) != 1:
        return visit(result)
    if (changed := visit(written[0])) is not written[0]:
        tracer.replace(written[0], written[0].copy_(changed), f"{step.module}:{step.op}")
    return result


class PointObserver(Observer):
    """Sees modules, ops and taps alike, as named points that values pass through."""

    def at(self, tracer: Tracer, kind: str, name: str, side: str, payload: Any) -> Any:
        """`kind` is "module", "op", "tap" or "node", and `side` is "input" or "output"."""
        raise NotImplementedError

    def before_op(self, tracer: Tracer, op: Op, arguments: Arguments) -> Arguments:
        changed: Arguments = self.at(tracer, "op", f"{tracer.path}:{op.name}", "input", arguments)
        return changed

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        name = f"{step.module}:{step.op}"
        return written_result(
            tracer, step, arguments, result, lambda x: self.at(tracer, "op", name, "output", x)
        )

    def before_call(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> Arguments:
        return self.at(tracer, "module", call.path, "input", arguments) if call.kind else arguments

    def after_call(self, tracer: Tracer, call: ModuleCall, output: Any) -> Any:
        return self.at(tracer, "module", call.path, "output", output) if call.kind else output

    def at_tap(self, tracer: Tracer, name: str, tensor: torch.Tensor) -> torch.Tensor:
        for side in ("input", "output"):
            tensor = self.at(tracer, "tap", f"{tracer.path}:{name}", side, tensor)
        return tensor

    def at_node(self, tracer: Tracer, name: str, side: str, payload: Any) -> Any:
        return self.at(tracer, "node", f"{tracer.path}:{name}", side, payload)


class OutputCatcher(Observer):
    """The latest result of the root or, if that was never called, of any outermost call."""

    def __init__(self) -> None:
        self._output: Any = None
        self._from_root = False

    def before_outermost(
        self, tracer: Tracer, call: ModuleCall, target: Callable[..., Any], arguments: Arguments
    ) -> None:
        if not call.path:
            self._output = None  # holding it through the next call would raise the peak memory

    def after_outermost(self, tracer: Tracer, call: ModuleCall, output: Any) -> None:
        if not (call.path and self._from_root):
            self._output, self._from_root = output, not call.path

    def take(self) -> Any:
        output, self._output = self._output, None
        return output
