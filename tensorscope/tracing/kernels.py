"""Infers the writes of raw kernels, which no mode sees, from the pointers that they are given.

Triton, CuPy, ctypes and NumPy all ask a tensor for its memory first. One that has only been
allocated, and is then handed over, is there to be written to. The rule reads no garbage, so a
replay has the same steps whatever `empty` found.
"""

from dataclasses import dataclass, field
from time import perf_counter
from types import FrameType

import torch

from tensorscope.record.function_steps import FunctionStep
from tensorscope.record.op_traits import CONSTANTS, EXPOSING, RESHAPES, UNINITIALISED, VIEWS
from tensorscope.record.steps import NOWHERE, Record, Site, Step, Value
from tensorscope.torch_compat.internals import storage_key, view_base
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.tracing.ops import Op
from tensorscope.tracing.sites import is_users, users_site
from tensorscope.tracing.statistics import is_readable

_NO_READ = VIEWS | RESHAPES | UNINITIALISED | CONSTANTS | EXPOSING | {"getitem", "contiguous"}
_MAX_SOURCES = 64  # they are kept alive, and a loop may do nothing but hand tensors to NumPy


@dataclass
class Launch:
    """The tensors that have been handed over since the last kernel step.

    Attributes:
        sources: Those that a kernel can read.
        targets: By storage, those that it is taken to write.
        name: Of the Python function that allocated the first target.
        site: That function's line that handed it over.
    """

    sources: dict[Value, torch.Tensor] = field(default_factory=dict)
    targets: dict[int, torch.Tensor] = field(default_factory=dict)
    name: str = ""
    site: Site = NOWHERE
    began: float = field(default_factory=perf_counter)

    def add_source(self, value: Value, tensor: torch.Tensor) -> None:
        self.sources[value] = tensor
        if len(self.sources) > _MAX_SOURCES:
            del self.sources[next(iter(self.sources))]

    def add_target(self, tensor: torch.Tensor, allocation: Step, caller: FrameType) -> None:
        if not self.targets:
            own = allocation.site.code
            frame: FrameType | None = caller
            while frame is not None and frame.f_code is not own:
                frame = frame.f_back
            self.site = users_site(frame or caller)
            self.name = self.site.code.co_name.strip("<>") if self.site.code else "kernel"
        base = view_base(tensor)
        self.targets.setdefault(storage_key(tensor), tensor if base is None else base)

    def is_over(self, op: Op, arguments: Arguments) -> bool:
        """Whether this op shows that the kernel has run, or that none is coming."""
        if op.name in _NO_READ:
            return False
        operands = (storage_key(x) for _, x in tensors_in(arguments, objects=False))
        return not self.targets or not self.targets.keys().isdisjoint(operands)


def is_handed_over(op: Op, tensor: torch.Tensor, caller: FrameType) -> bool:
    """Torch's own code asks for pointers only to compare them."""
    is_dense = tensor.layout is torch.strided
    return is_dense and (op.name != "data_ptr" or is_users(caller.f_code.co_filename))


def allocation(value: Value, record: Record) -> Step | None:
    """The step that allocated or copied this memory, if nothing has written to it since."""
    while value.before is None and (step := record.producer(value)):
        if step.op in UNINITIALISED or step.op in CONSTANTS or step.op == "clone":
            return step
        if step.op not in _NO_READ or not step.operands:
            break
        value = step.operands[0]
    return None


def is_target(step: Step, op: Op, function: FunctionStep | None) -> bool:
    """Whether a kernel that is handed this allocation by `op` is there to fill it.

    Zeros and copies can be accumulators, but outside a custom function they are mostly just read.
    """
    if step.op in UNINITIALISED:
        return True
    if function is not None:
        return step.index >= function.start and (step.op != "clone" or op.query)
    return op.query and "zeros" in step.op


def is_untouched(tensor: torch.Tensor, value: Value) -> bool:
    """Whether these are zeros still, so that their pointer was only looked at."""
    return not value.unwritten and tensor.is_cpu and is_readable(tensor) and not tensor.any()
