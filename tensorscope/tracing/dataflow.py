"""Knows which step made each live tensor, without keeping any of them alive."""

import functools
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.nn import Parameter

from tensorscope.record.steps import Opaque, Step, Value
from tensorscope.torch_compat.internals import (
    is_distributed,
    local_part,
    no_torch_function,
    node_of,
    storage_key,
    view_base,
)
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.torch_compat.wrappers import untransformed
from tensorscope.tracing.outside_data import checksum

_PLAIN = {int, float, bool, complex, str, type(None), type(...), type, range}
_PLAIN |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
_CPU, _STRIDED = torch.device("cpu"), torch.strided
_LONGEST_LITERAL = 4096  # a longer list of numbers is data, and the record keeps no data
_DEEPEST_LITERAL = 16  # a list may be a parse tree, or contain itself


def describe(tensor: torch.Tensor, step: int | None = None, position: int | None = None) -> Value:
    device = _CPU if tensor.is_cpu else tensor.device  # which would be a new object each time
    if tensor.is_nested:
        return Value(None, tensor.dtype, device, None, step, position)
    stride = tensor.stride() if tensor.layout is _STRIDED else None
    return Value(tensor.shape, tensor.dtype, device, stride, step, position)


def live_arguments(step: Step, arguments: Arguments) -> Arguments:
    """The step's own arguments, with the tensor in the place of each value."""

    def filled(template: Any, argument: Any) -> Any:
        if isinstance(template, list | tuple):
            return type(template)(map(filled, template, argument))
        if isinstance(template, dict):
            return {key: filled(x, argument[key]) for key, x in template.items()}
        return argument if isinstance(template, Value | slice) else template

    return filled(step.args, arguments[0]), filled(step.kwargs, arguments[1])


class Dataflow:
    """Maps live tensors to values.

    Python reuses the id of a dead tensor, so each entry carries a weak reference as proof. Torch
    reuses storage keys too, but a write that came after a live tensor was last seen can only have
    gone to that tensor's storage, so the order of steps is proof enough for those.
    """

    def __init__(
        self,
        steps: Sized,
        state: Mapping[int, tuple[str, str, torch.Tensor]],
        locate: Callable[[torch.Tensor], tuple[str, str]],
    ) -> None:
        """`locate` gives the origin and name of a tensor from outside. `state` has the model's."""
        self._steps, self._state, self.locate = steps, state, locate
        self._latest_write = -1
        self._known: dict[int, tuple[weakref.ref[torch.Tensor], Value, int]] = {}
        self._last_write: dict[int, int] = {}
        self._vmapped: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}  # of all samples

    def read(self, tensor: torch.Tensor, input_name: str = "") -> Value:
        """The value that this tensor holds now. `input_name` names it if it is new."""
        entry = self._known.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return self._meet(tensor, input_name)
        _, value, seen = entry
        if (
            self._latest_write > seen
            and (step := self._last_write.get(storage_key(tensor), -1)) > seen
        ):
            with no_torch_function():
                before, value = value, describe(tensor, step)
            value.before, value.unwritten = before, before.unwritten
            self.assign(tensor, value, step)
        return value

    def knows(self, tensor: torch.Tensor) -> bool:
        """Whether the run has seen this tensor. Any thread may ask."""
        entry = self._known.get(id(tensor))
        return entry is not None and entry[0]() is tensor

    def assign(self, tensor: torch.Tensor, value: Value, step: int) -> Value:
        self._known[id(tensor)] = (weakref.ref(tensor), value, step)
        return value

    def unwrap(self, tensor: torch.Tensor, value: Value) -> None:
        """No op is seen to take the local part out of a DTensor or the samples out of a vmapped
        tensor, nor to put them in."""
        if is_distributed(type(tensor)):
            self._carry(value, local_part(tensor))
        elif (whole := untransformed(tensor)) is not tensor:
            self._vmapped[id(whole)] = weakref.ref(whole), value

    def wrote(self, tensor: torch.Tensor, step: int) -> None:
        self._last_write[storage_key(tensor)] = self._latest_write = step

    def was_written(self, tensors: Iterable[torch.Tensor]) -> bool:
        """Whether a step may have written to any of these, which were there before the run."""
        return bool(self._last_write) and any(storage_key(x) in self._last_write for x in tensors)

    def replace(self, old: torch.Tensor, new: torch.Tensor, point: str) -> Value:
        """Note that the user put `new` in place of `old`, or edited it in place."""
        before = self.read(old)
        value = describe(new, before.step)
        value.before, value.replaced_at = before, point
        return self.assign(new, value, len(self._steps) - 1)

    def templates(
        self, arguments: Iterable[Any], operands: list[Value], depth: int = 0
    ) -> tuple[Any, ...]:
        """The arguments with a value for each tensor, which is also added to `operands`."""
        result = []
        for argument in arguments:
            if type(argument) not in _PLAIN:
                if isinstance(argument, torch.Tensor):
                    argument = self.read(argument)
                    operands.append(argument)
                else:
                    argument = self._nested_template(argument, operands, depth + 1)
            result.append(argument)
        return tuple(result)

    def keyword_templates(
        self, kwargs: Mapping[str, Any], operands: list[Value], depth: int = 0
    ) -> dict[str, Any]:
        if _PLAIN.issuperset(map(type, kwargs.values())):
            return {**kwargs}
        return dict(zip(kwargs, self.templates(kwargs.values(), operands, depth), strict=True))

    def live(self) -> list[tuple[torch.Tensor, Value]]:
        """The tensors that the run has seen and that something still holds, the oldest first."""
        known = sorted(self._known.values(), key=lambda entry: (entry[2], entry[1].step is None))
        entries = [(reference(), value) for reference, value, _ in known]
        return [(tensor, value) for tensor, value in entries if tensor is not None]

    def live_outputs(self) -> list[weakref.ref[torch.Tensor]]:
        """Those of the `live` tensors that steps have made, and that have a graph."""
        live = ((x, x()) for x, value, _ in self._known.values() if value.origin != "parameter")
        return [reference for reference, x in live if x is not None and node_of(x) is not None]

    def written_storages(self) -> Container[int]:
        return self._last_write.keys()

    def forget(self) -> None:
        """Drop the weak references, which would make `swap_tensors` refuse a parameter."""
        self._known.clear()
        self._vmapped.clear()

    def _meet(self, tensor: torch.Tensor, input_name: str) -> Value:
        if type(tensor) is Parameter and not input_name and (named := self._state.get(id(tensor))):
            with no_torch_function():
                value = describe(tensor)
            value.origin, value.name, _ = named
            return self.assign(tensor, value, len(self._steps) - 1)
        if is_distributed(type(tensor)) and (wrapper := self._wrapped(tensor)):
            return wrapper
        with no_torch_function():
            value = describe(tensor)
            source = value.across_vmap = self._across_vmap(tensor)
        value.origin, value.name = ("input", input_name) if input_name else self.locate(tensor)
        if source is not None and not value.origin:
            value.origin, value.name = source.origin, source.name
        if not value.origin:
            value.checksum = checksum(tensor)
        return self.assign(tensor, value, len(self._steps) - 1)

    def _across_vmap(self, tensor: torch.Tensor) -> Value | None:
        whole = untransformed(tensor)
        for x in (whole, view_base(whole)) if self._vmapped else ():  # it may move the batch axis
            if (entry := self._vmapped.get(id(x))) and x is not None and entry[0]() is x:
                return entry[1]
        return None if whole is tensor else self.read(whole)

    def _wrapped(self, tensor: torch.Tensor) -> Value | None:
        with no_torch_function():
            entry = self._known.get(id(part := local_part(tensor)))
            is_made = entry is not None and entry[0]() is part and entry[1].step is not None
            return self._carry(self.read(part), tensor) if is_made else None

    def _carry(self, source: Value, tensor: torch.Tensor) -> Value:
        value = describe(tensor, source.step)
        value.before, value.stats = source, source.stats
        return self.assign(tensor, value, len(self._steps) - 1)

    def _nested_template(self, argument: Any, operands: list[Value], depth: int) -> Any:
        if depth > _DEEPEST_LITERAL:
            return _opaque(type(argument).__name__)
        if type(argument) is slice:
            bounds = argument.start, argument.stop, argument.step
            is_plain = _PLAIN.issuperset(map(type, bounds))
            return argument if is_plain else slice(*self.templates(bounds, operands))
        if isinstance(argument, (tuple, list)):
            if len(argument) <= _LONGEST_LITERAL or isinstance(argument[0], torch.Tensor):
                items = self.templates(argument, operands, depth)
                return list(items) if isinstance(argument, list) else items
        elif type(argument) is dict:
            return self.keyword_templates(argument, operands, depth)
        elif isinstance(argument, np.generic):
            return argument.item()
        if total := checksum(argument):
            return Opaque(type(argument).__name__, total)
        return _opaque(type(argument).__name__)


_opaque = functools.lru_cache(maxsize=256)(Opaque)
