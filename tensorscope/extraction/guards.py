"""The conditions under which recorded ops are right for other inputs.

Where Python takes a value from a tensor, as in `if x.any():` or `x.item()`, the ops that follow
are those for that value. A guard checks at each call that Python would get the same again.
"""

import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tensorscope.extraction.read_sites import ReadSite
from tensorscope.extraction.statements import CapturedTensor, Guard, OpStatement, Variable
from tensorscope.record.op_traits import EXPOSING, VALUE_READS
from tensorscope.record.steps import Site
from tensorscope.torch_compat.nesting import Arguments, main_tensors
from tensorscope.tracing.dataflow import describe
from tensorscope.tracing.ops import identify
from tensorscope.tracing.sites import is_machinery, is_users, users_site
from tensorscope.tracing.tracer import Tracer, active_tracer

_VALUES = (
    VALUE_READS | EXPOSING | {"index", "complex", "format", "is_nonzero", "_local_scalar_dense"}
)
_SIZES = {"shape", "size", "len", "numel", "nelement", "unbind"}  # a `for` loop calls the last

Condition = tuple[str, Sequence[Any]]  # code, and what its numbered fields stand for


@dataclass(frozen=True)
class Read:
    """One call that has handed a value or a size to Python."""

    op: str
    arguments: Arguments
    answer: Any

    @property
    def is_of_size(self) -> bool:
        return self.op in _SIZES

    @property
    def tensors(self) -> list[torch.Tensor]:
        return main_tensors(self.arguments)

    @property
    def site(self) -> Site:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        # The tracer makes some calls from a frame that has the user's file, but not the code.
        real = (x for x in frames if is_users(x.f_code.co_filename) and not is_machinery(x.f_code))
        return users_site(next(real, None))


class ReadMode(TorchFunctionMode):
    """Sits under the tracer, and reports the calls that only read, which no observer is shown."""

    keeps_fused_paths = True

    def __init__(self, on_read: Callable[[Tracer, Read], None]) -> None:
        self._on_read = on_read

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        answer, tracer, op = func(*args, **(kwargs or {})), active_tracer(), identify(func)
        is_read = op.name in _SIZES or (op.name in _VALUES and not torch.is_tensor(answer))
        if tracer and is_read and not (op.query and tracer.paused):
            self._on_read(tracer, Read(op.name, (args, kwargs or {}), answer))
        return answer


def value_condition(read: Read, site: ReadSite) -> Condition:
    """True wherever Python would go on as it did after this read of a value."""
    (args, kwargs), answer = read.arguments, read.answer
    tensor = read.tensors[0]
    if read.op in ("equal", "allclose", "contains"):
        given = [*args, *kwargs.values()]
        if read.op == "equal" and given[0].shape != given[1].shape:
            return "torch.tensor({0}.shape != {1}.shape)", given
        labels = [""] * len(args) + [f"{key}=" for key in kwargs]
        fields = ", ".join(f"{label}{{{at}}}" for at, label in enumerate(labels))
        test = f"torch.isclose({fields})" if read.op == "allclose" else "({0} == {1})"
        return f"{'' if answer else '~'}{test}.{'any' if read.op == 'contains' else 'all'}()", given
    if isinstance(answer, bool):
        return f"{'' if answer else '~'}{{0}}{'.bool()' * (tensor.dtype != torch.bool)}", [tensor]
    if isinstance(answer, int):
        number = "{0}.long()" if tensor.is_floating_point() else "{0}"
        return _tested(number, answer, site) or f"{number} == {answer}", [tensor]
    if isinstance(answer, float) and (code := _tested("{0}.cpu().double()", answer, site)):
        return code, [tensor]
    traced = Variable("traced", describe(tensor), captured=CapturedTensor.of(tensor.data, ""))
    if tensor.is_floating_point() or tensor.is_complex():  # another device rounds otherwise
        # So does the function after `half()`.
        rtol = "max(1e-5, 4 * torch.finfo({0}.dtype).eps)" if tensor.itemsize > 2 else "1e-5"
        return f"{{0}}.isclose({{1}}.to({{0}}), {rtol}, 0, equal_nan=True)", [tensor, traced]
    return "{0} == {1}", [tensor, traced]


def size_conditions(read: Read, site: ReadSite) -> Iterator[Condition]:
    """Likewise for the sizes that a read gives. A read of values gives all of them."""
    (args, kwargs), tensor = read.arguments, read.tensors[0]
    if read.op in ("numel", "nelement"):
        sizes = {"numel()": tensor.numel()}
    elif read.op == "shape" or (read.op == "size" and isinstance(read.answer, tuple)):
        axes = site.axes(tensor.ndim)
        sizes = {f"size({axis})": tensor.size(axis) for axis in axes}
    elif read.is_of_size:
        axis = [*args, *kwargs.values(), 0][1]
        sizes = {f"size({axis})": tensor.size(axis)}
    else:
        sizes = {f"size({axis})": size for axis, size in enumerate(tensor.shape)}
    for call, size in sizes.items():
        number = f"torch.tensor({{0}}.{call})"
        test = _tested(number, size, site) if read.is_of_size and len(sizes) == 1 else None
        yield test or f"{number} == {size}", [tensor]


def without_idle_guards(
    statements: Sequence[OpStatement], varying: Collection[Variable]
) -> list[OpStatement]:
    """A guard that depends on none of the `varying` variables would always hold."""
    reached, kept = set(varying), []
    for statement in statements:
        if varies := any(x in reached or x.root in reached for x in statement.reads):
            reached.update(statement.makes, statement.writes)
        if varies or not isinstance(statement, Guard):
            kept.append(statement)
    return kept


def _tested(number: str, answer: float, site: ReadSite) -> str:
    """The tests that the source makes of this number, as they came out."""
    tests = site.predicates() or ()
    return " & ".join(f"{'' if x.holds(answer) else '~'}({x.code.format(number)})" for x in tests)
