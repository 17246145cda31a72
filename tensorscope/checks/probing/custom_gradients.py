"""The experiment of checking each custom backward against its own forward."""

import functools
import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.checks.catalog import define
from tensorscope.checks.lineage.wording import step_phrase
from tensorscope.checks.located import at_step, finding
from tensorscope.checks.probing.fingerprints import KeyedObserver, is_plain
from tensorscope.checks.probing.finite_differences import Differentiated, RoughError, Slopes
from tensorscope.checks.probing.precision import Float64Mode, Jitter
from tensorscope.checks.probing.trials import NotApplicableError, TrialError, TrialRunner
from tensorscope.record.findings import Finding
from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.notation import number_text, shape_text
from tensorscope.record.steps import Gap, Record, Site, Step, Value
from tensorscope.torch_compat.custom_functions import is_checkpoint, is_function
from tensorscope.torch_compat.global_state import grad_mode, inference_mode
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import Arguments, mapped, tensors_in
from tensorscope.tracing.module_names import argument_names
from tensorscope.tracing.ops import Op
from tensorscope.tracing.source import place
from tensorscope.tracing.tracer import Tracer

WRONG_GRADIENT = define(
    "wrong-gradient", "A custom backward disagrees with the slope of its forward.", "warning"
)

SUBJECT = "wrong gradients"
_NAMED_AS_MEANT = re.compile(
    r"STE(?![A-Z][A-Z]|P)|Ste(?![a-z])|(^|_)ste($|_)"
    r"|(?i:straight_?through|pass_?through|surrogate|guided|grad\w*(rev|scal|clip|mult)"
    r"|(rev|scale|clip)\w*grad)"
)


@dataclass(frozen=True)
class _Precision:
    """`is_forced` also undoes the function's own casts. `steps` are relative to each element."""

    dtype: torch.dtype
    is_forced: bool
    steps: tuple[float, ...]


_PRECISIONS = (
    _Precision(torch.float64, True, (1e-6, 1e-3)),
    _Precision(torch.float64, False, (1e-6, 1e-3)),
    _Precision(torch.float32, False, (1e-3, 1e-2)),
)


@dataclass(frozen=True, eq=False)
class _Pinned:
    """A weight that is passed beside the module that reads it, as to a hand-written checkpoint.

    A copy of it would have no effect. Being callable, this is not looked into for tensors.
    """

    weight: torch.Tensor

    def __call__(self) -> torch.Tensor:
        return self.weight


@dataclass(frozen=True)
class _Call:
    """One call of a custom function, with copies of its arguments.

    Attributes:
        needed: For each tensor among those, whether it required a gradient.
    """

    step: Step
    arguments: Arguments
    needed: list[bool]

    @property
    def function(self) -> Callable[..., Any]:
        func: Any = self.step.func
        apply: Callable[..., Any] = func.apply if is_function(func) else func
        return apply


def wrong_gradients(runner: TrialRunner) -> list[Finding]:
    """A finding for each custom function whose backward is wrong, at its first such call.

    Raises:
        NotApplicableError: If the model calls none.
    """
    collector, record = _Collector(), runner.record
    with runner.isolation() as isolation:
        run = runner.call(runner.arguments, isolation, [collector]).record
    calls = [x for x in collector.calls.values() if x.step.outputs]
    if not calls:
        record.note("The model called no custom autograd function, so there was none to check.")
        raise NotApplicableError
    used, found = _used_values(run), {}
    base = {key: number for number, key in runner.base.prints.keys.items()}
    for call in calls:
        step = call.step
        outputs = [i for i, x in enumerate(step.outputs) if x in used] or [0]
        if step.func not in found and (fault := _Checker(runner, call, outputs).fault()):
            number = base.get(collector.keys[step.index])
            found[step.func] = replace(at_step(fault, step), step=number)
    return list(found.values())


class _Collector(KeyedObserver):
    """Keeps the first call of each function from each line with each kind of arguments."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Hashable, _Call] = {}

    def function_starts(self, tracer: Tracer, step: FunctionStep, arguments: Arguments) -> None:
        # The backward of a function that runs inside another's forward is never called.
        if not is_checkpoint(step.func) and (step.outer is None or is_checkpoint(step.outer.func)):
            self._keep(step, arguments)

    def op_starts(self, tracer: Tracer, step: Step, op: Op, arguments: Arguments) -> None:
        namespace = getattr(step.func, "namespace", "aten")  # of an op from `torch.library`
        if namespace not in ("aten", "prims", "quantized") and tracer.function is None:
            self._keep(step, arguments)

    def after_op(self, tracer: Tracer, step: Step, arguments: Arguments, result: Any) -> Any:
        self.new_key(step)
        return result

    def _keep(self, step: Step, arguments: Arguments) -> None:
        kinds = [x.shape if isinstance(x, Value) else repr(x) for x in step.args]
        if (key := (step.func, step.site, step.site.own, *kinds)) not in self.calls:
            if any(map(callable, arguments[0])):
                arguments = mapped(arguments, torch.nn.Parameter, _Pinned, False)
            with no_torch_function():
                needed = [x.requires_grad for x in _tensors(arguments)]
                copies = mapped(arguments, torch.Tensor, lambda x: x.detach().clone(), False)
            self.calls[key] = _Call(step, copies, needed)


class _Checker:
    """Checks one call, for each floating-point argument in turn."""

    def __init__(self, runner: TrialRunner, call: _Call, outputs: Sequence[int]) -> None:
        """Only these `outputs` count. A backward may ignore one that nothing differentiates."""
        self._runner, self._call, self._outputs = runner, call, outputs
        self._tensors = _tensors(call.arguments)

    def fault(self) -> Finding | None:
        step, record = self._call.step, self._runner.record
        for index, tensor in enumerate(self._tensors):
            if not (tensor.is_floating_point() or tensor.is_complex()) or not tensor.numel():
                continue
            try:
                if (found := self._check(index)) is not None:
                    return found
            except TrialError as reason:
                if self._call.needed[index] or not (index or any(self._call.needed)):
                    what = f"{self._name(index)} of {step_phrase(step)}"
                    text = f"The probe for {SUBJECT} skipped {what}: {reason}."
                    record.add_gap(Gap("skipped", text))
        return None

    def _check(self, index: int) -> Finding | None:
        if not (is_plain(self._tensors[index]) or self._tensors[index].is_complex()):
            raise TrialError("its elements cannot be changed")
        refusals: list[TrialError] = []
        for precision in _PRECISIONS if self._runner.has_float64 else _PRECISIONS[-1:]:
            function = self._function(precision, index)
            try:
                slopes = function.slopes(precision.steps)
                return None if slopes.agree else self._judge(precision, index, slopes)
            except RoughError as refusal:
                if function.jumps():  # a fine quantiser is rough at any step
                    return self._meant("is a step function")
                refusals.append(refusal)
            except TrialError as refusal:
                refusals.append(refusal)
        raise refusals[-1]

    def _function(self, precision: _Precision, index: int) -> Differentiated:
        run = functools.partial(self._run, precision, index)
        return Differentiated(run, run, _cast(self._tensors[index], precision.dtype))

    def _has_jumps(self, precision: _Precision, index: int) -> bool:
        """In any argument that is trained: a quantised weight also blurs its input's gradient."""
        others = [i for i, x in enumerate(self._call.needed) if x and i != index]
        return any(self._function(precision, x).jumps() for x in (index, *others))

    def _judge(self, precision: _Precision, index: int, slopes: Slopes) -> Finding | None:
        function = self._function(precision, index)
        step, is_absent = self._call.step, not slopes.analytic.any()
        if is_absent and not self._call.needed[index]:
            return None
        output = function.forward(function.point)
        inputs = [
            x for x in self._tensors if x.layout is torch.strided and x.device == output.device
        ]
        if any(_cast(x, output.dtype).flatten().equal(output) for x in inputs):
            return self._meant("returns its input")
        name, hint = f"{self._name(index)}, of shape {shape_text(function.point.shape)}", ""
        if function.ignores_incoming():
            what = f"gives the same gradient for {name}, whatever gradient comes in"
            hint = "Multiply by the incoming gradient, as the chain rule demands."
        elif _NAMED_AS_MEANT.search(step.op):
            return self._meant("is named as such")
        elif not slopes.numeric.any() or self._has_jumps(precision, index):
            return self._meant("is a step function")
        elif function.passes_through_a_clamp():
            return self._meant("is a clamp")
        elif is_absent:
            what = f"gives no gradient for {name}, though the output depends on it"
            hint = "Return one gradient for each argument of `forward`, in their order."
        elif not slopes.analytic.isfinite().all():
            what = f"gives a NaN or inf for {name}, where the forward has a finite slope"
        elif (factor := slopes.factor) is not None:
            what = f"gives {number_text(round(factor, 3))} times the right gradient for {name}"
        else:
            ours, theirs = (number_text(x[0].item()) for x in (slopes.analytic, slopes.numeric))
            what = (
                f"is off by {slopes.error / slopes.scale:.0%} for {name}. Along a random "
                f"direction it gives a slope of {ours}, and finite differences give {theirs}"
            )
        return finding(WRONG_GRADIENT(f"{self._backward_text()} {what}.", hint=hint))

    def _meant(self, reason: str) -> Finding | None:
        self._runner.record.note(
            f"The backward of `{self._call.step.op}` is not the slope of its forward. That is "
            f"taken as meant, since the function {reason}."
        )
        return None

    def _run(
        self,
        precision: _Precision,
        index: int,
        point: torch.Tensor,
        incoming: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each run starts from the same random state, so a dropout inside drops the same."""
        tensors = [_cast(x, precision.dtype) for x in self._tensors]
        tensors[index] = point
        new = iter(tensors)
        arguments = mapped(self._call.arguments, torch.Tensor, lambda _: next(new), False)
        modes = [Float64Mode(Jitter(False))] * precision.is_forced
        target = functools.partial(self._differentiate, index, incoming)
        with self._runner.isolation() as isolation:
            result: torch.Tensor = self._runner.call(arguments, isolation, (), modes, target).output
        return result.detach()

    def _differentiate(
        self, index: int, incoming: torch.Tensor | None, /, *args: Any, **kwargs: Any
    ) -> torch.Tensor:
        """The outputs as one vector or, for a vector coming in, the argument's gradient."""
        with inference_mode(False), grad_mode(True):
            leaves = [
                x.detach().clone().requires_grad_(i == index or self._call.needed[i])
                for i, x in enumerate(_tensors((args, kwargs)))
            ]
            copies = (x.clone() for x in leaves)  # it may work in place, which a leaf refuses
            args, kwargs = mapped((args, kwargs), torch.Tensor, lambda _: next(copies), False)
            args, kwargs = mapped((args, kwargs), _Pinned, lambda x: x(), False)
            returned = _tensors(self._call.function(*args, **kwargs))
            outputs = [returned[i].flatten() for i in self._outputs if returned[i].requires_grad]
            vector = torch.cat(outputs) if outputs else leaves[index].flatten()
            if incoming is None:
                return vector
            return torch.autograd.grad(vector, leaves[index], incoming, materialize_grads=True)[0]

    def _name(self, index: int) -> str:
        """The argument that holds this tensor, as `forward` calls it."""
        args, kwargs = self._call.arguments
        func: Any = self._call.step.func
        names = [f"argument {x}" for x in range(len(args))]
        if is_function(func):
            takes_context = func.setup_context is torch.autograd.Function.setup_context
            own = argument_names(func.forward, len(args) + takes_context)[takes_context:]
            names = [old if "[" in x else f"`{x}`" for old, x in zip(names, own, strict=True)]
        given = zip([*names, *(f"`{x}`" for x in kwargs)], [*args, *kwargs.values()], strict=True)
        return [name for name, argument in given for _ in _tensors(argument)][index]

    def _backward_text(self) -> str:
        func: Any = self._call.step.func
        if not is_function(func):
            return f"The backward of `{self._call.step.op}`"
        code = inspect.unwrap(func.backward).__code__
        return f"`{func.__name__}.backward` ({place(Site(code.co_filename, code.co_firstlineno))})"


def _tensors(structure: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in tensors_in(structure, objects=False)]


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.is_complex():
        return tensor.to(dtype.to_complex())
    return tensor.to(dtype.to_real()) if tensor.is_floating_point() else tensor


def _used_values(record: Record) -> set[Value]:
    """Those through which a gradient could come from the model's output."""
    used = set(record.results)
    for step in reversed(record.steps):
        is_passed = step.op not in ("detach", "data") and not used.isdisjoint(step.outputs)
        if is_passed or step.op in ("backward", "grad"):
            used.update(x for value in step.operands for x in value.history())
    return used
