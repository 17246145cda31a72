"""What a torch function is called, and which of its arguments it writes to."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tensorscope.errors import ReplayError
from tensorscope.record.op_traits import (
    ASSERTING,
    FUSED,
    POINTERS,
    PRESERVING,
    UNINITIALISED,
    VALUE_READS,
)
from tensorscope.record.steps import Step
from tensorscope.torch_compat.custom_functions import is_function
from tensorscope.torch_compat.internals import VERSION_GETTER, is_higher_order, written_arguments

_RENAMED = {
    "and": "bitwise_and",
    "floordiv": "floor_divide",
    "invert": "bitwise_not",
    "log_sigmoid": "logsigmoid",
    "lshift": "bitwise_left_shift",
    "mod": "remainder",
    "or": "bitwise_or",
    "pos": "positive",
    "rshift": "bitwise_right_shift",
    "truediv": "div",
    "xor": "bitwise_xor",
    "_threshold": "threshold",
}
_OPERATORS = {"add", "and", "div", "floordiv", "lshift", "matmul", "mod", "mul", "or", "pow"}
_OPERATORS |= {"rshift", "sub", "truediv", "xor"}
_NAMESPACES = ("linalg_", "special_", "fft_")

# Most calls in a model are these. They return no tensor and change none, so they are not steps.
_QUERIES = {"size", "dim", "ndimension", "numel", "nelement", "stride", "len", "element_size"}
_QUERIES |= {"shape", "ndim", "dtype", "device", "layout", "requires_grad", "grad_fn"}
_QUERIES |= {"storage_offset", VERSION_GETTER, "hash", "repr", "format"}
_ANNOUNCED = VALUE_READS | POINTERS | {"_set_grad_enabled"}
_QUERIES |= _ANNOUNCED

# The flag that makes each of these update its running mean and variance.
_RUNNING_STATISTICS = {"batch_norm": "training", "instance_norm": "use_input_stats"}
# Only with one of these can an op that is not `may_write` write to a tensor, or build a graph.
MODAL_KEYWORDS = frozenset({"inplace", "out", "max_norm", "use_input_stats", "create_graph"})


@dataclass(frozen=True, slots=True)
class Op:
    name: str
    query: bool = False
    reflected: bool = False  # `1 - x` arrives as (x, 1)
    in_place: bool = False  # writes to its first argument
    declared: tuple[tuple[int, str], ...] = ()  # other arguments that its schema says it writes
    cast: bool = False  # `x.float()`, which has the same name as `float(x)`
    special: bool = False  # the tracer may not record it as it comes
    custom: bool = False  # a custom autograd function, given by its class or its `apply`
    may_write: bool = field(init=False)  # even when it is given no keywords
    may_assert: bool = field(init=False)
    announced: bool = field(init=False)  # a query that the tracer takes note of
    allocates: bool = field(init=False)  # and leaves the memory as it was
    preserves: bool = field(init=False)  # the elements of its first operand
    fused: bool = field(init=False)

    def __post_init__(self) -> None:
        writes = (
            self.in_place
            or bool(self.declared)
            or self.name.endswith(("batch_norm", "obs_fake_quant"))
        )
        object.__setattr__(self, "may_write", writes)
        object.__setattr__(self, "may_assert", self.name in ASSERTING)
        object.__setattr__(self, "announced", self.name in _ANNOUNCED)
        object.__setattr__(self, "allocates", self.name in UNINITIALISED)
        object.__setattr__(self, "preserves", self.name in PRESERVING)
        object.__setattr__(self, "fused", self.name in FUSED)

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
        """The tensors that this call writes to.

        Judged by name, because version counters miss inference tensors and running statistics,
        and because a replay has to know before the op runs.
        """
        if self.in_place or kwargs.get("inplace"):
            targets = args[0] if args else next(iter(kwargs.values()), None)
        elif self.declared:
            given = (args[i] if i < len(args) else kwargs.get(name) for i, name in self.declared)
            targets = [x for item in given for x in (item if isinstance(item, list) else [item])]
        elif self.name in ("batch_norm", "native_batch_norm") and len(args) > 5 and args[5] is True:
            targets = list(args[3:5])  # aten's order
        elif self.name in _RUNNING_STATISTICS and kwargs.get(_RUNNING_STATISTICS[self.name]):
            targets = [*args[1:3], kwargs.get("running_mean"), kwargs.get("running_var")]
        elif self.name == "fused_moving_avg_obs_fake_quant":
            targets = list(args[3:7])  # the observer's range, scale and zero point
        elif self.name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
            targets = args[1]
        else:
            targets = kwargs.get("out")
        if not isinstance(targets, list | tuple):
            targets = [targets]
        return [target for target in targets if isinstance(target, torch.Tensor)]


@dataclass(frozen=True)
class RawKernel:
    """Stands where a step has its function, for code that wrote through a pointer."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ReplayError(
            f"`{self.name}` wrote through a pointer, which cannot be repeated apart from the code "
            "round it"
        )


@dataclass(frozen=True)
class HandedOn:
    """Repeats the step of a custom function whose ops are repeated one by one."""

    name: str

    def __call__(self, *args: Any) -> tuple[torch.Tensor, ...]:
        return tuple(x for x in args if isinstance(x, torch.Tensor))


def args_as_written(step: Step) -> tuple[Any, ...]:
    """`(1, x)` for `1 - x`, which torch is handed the other way round."""
    return step.args[::-1] if identify(step.func).reflected else step.args


@functools.lru_cache(maxsize=4096)
def identify(func: Callable[..., Any]) -> Op:
    """Name a function as its user would: `__rsub__` is `sub`, `aten.add_.Tensor` is `add_`."""
    if isinstance(func, RawKernel | HandedOn):
        return Op(_own_name(func.name))
    if is_function(kind := getattr(func, "__self__", func)):
        return Op(_own_name(kind.__name__), custom=True)
    name = str(getattr(func, "__name__", type(func).__name__)).partition(".")[0]
    if is_higher_order(func) or func is torch.Tensor.view_as:
        return Op(name, special=True)
    if name in ("__get__", "__set__", "__delete__"):
        descriptor = func.__self__  # type: ignore[attr-defined]
        attribute = getattr(descriptor, "fget", descriptor).__name__
        if name == "__get__":
            return Op(attribute, query=attribute in _QUERIES or attribute.startswith("is_"))
        writes = attribute in ("data", "real", "imag")
        return Op(f"set_{attribute}", query=not writes and attribute != "grad", in_place=writes)

    if name in ("float", "int", "bool") and not isinstance(func, type):
        return Op(name, cast=True)
    if is_dunder := name.startswith("__") and name.endswith("__"):
        name = name[2:-2]
    elif name in ("and_", "or_"):  # from the operator module
        name = name[:-1]
    elif name == "rsub":
        return Op(name)
    if is_dunder and name[:1] == "r" and name[1:] in _OPERATORS:
        return Op(_RENAMED.get(name[1:], name[1:]), reflected=True)
    if name[:1] == "i" and name[1:] in _OPERATORS:
        return Op(_RENAMED.get(name[1:], name[1:]) + "_", in_place=True)

    for namespace in _NAMESPACES:
        name = name.removeprefix(namespace)
    name = _RENAMED.get(name, name).removesuffix("_with_indices")
    in_place = name == "setitem" or (name.endswith("_") and name != "requires_grad_")
    query = name in _QUERIES or name.startswith("is_")
    return Op(name, query, in_place=in_place, declared=written_arguments(func))


def _own_name(name: str) -> str:
    """Checks know an op by its name, and the user's `softmax` need not be torch's."""
    name = name.rstrip("_")
    is_taken = any(hasattr(x, name) for x in (torch, torch.Tensor, torch.nn.functional))
    return f"custom_{name}" if is_taken else name
