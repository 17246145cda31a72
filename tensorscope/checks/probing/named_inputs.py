"""A call's tensors by the names that the model gives them, and which of them hold a sequence."""

import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorscope.checks.probing.fingerprints import is_plain
from tensorscope.checks.probing.perturbing import is_mask_like, replaced
from tensorscope.record.steps import Record, Value
from tensorscope.torch_compat.nesting import Arguments, tensors_in
from tensorscope.tracing.module_names import argument_names

POSITIONS = re.compile(
    r"(\w+_)?(pos|positions?|offset)(_ids|_offset|_idx)?|past_len(gth)?|cache_(len|index|offset)"
)
_TARGET_SIDE = re.compile(r"(^|_)(tgt|trg|decoder|dec)(_|$)")
_MAX_SUBSETS = 24


@dataclass(frozen=True, eq=False)
class Input:
    """A tensor among the arguments. `path` is as in a record, such as `batch['ids']`."""

    path: str
    tensor: torch.Tensor
    is_array: bool = False

    @property
    def name(self) -> str:
        return last_name(self.path)

    @property
    def is_target_side(self) -> bool:
        """Whether its name gives it to the decoder of an encoder-decoder."""
        return _TARGET_SIDE.search(self.name) is not None

    @property
    def is_data(self) -> bool:
        return _holds_data(self.name, self.tensor.dtype, self.tensor.ndim)


@dataclass(frozen=True, eq=False)
class SequenceInput:
    """An input with an axis of positions, or with two if it is a mask of all pairs."""

    input: Input
    axes: tuple[int, ...]

    def cut(self, tensor: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        for axis in self.axes:
            tensor = tensor.narrow(axis, start, stop - start)
        return tensor.contiguous()


def parameters_of(model: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The parameters of a function or of a module's `forward`, if Python can see them."""
    try:
        return inspect.signature(
            model.forward if isinstance(model, nn.Module) else model
        ).parameters
    except (TypeError, ValueError):
        return {}


def named_arguments(model: Callable[..., Any], arguments: Arguments) -> dict[str, Any]:
    """Each argument, positional or not, by its name."""
    args, kwargs = arguments
    return dict(zip(argument_names(model, len(args)), args, strict=True)) | kwargs


def with_arguments(
    model: Callable[..., Any], arguments: Arguments, changes: Mapping[str, Any]
) -> Arguments:
    """The arguments with these set: each in its place if it was given there, else by keyword."""
    args, kwargs = arguments
    names = argument_names(model, len(args))
    positional = tuple(changes.get(name, old) for name, old in zip(names, args, strict=True))
    return positional, kwargs | {name: x for name, x in changes.items() if name not in names}


def named_inputs(arguments: Mapping[str, Any]) -> list[Input]:
    """The readable tensors in these arguments, each once."""
    found: dict[int, Input] = {}
    for name, argument in arguments.items():
        for path, tensor in tensors_in(argument, name):
            if is_plain(tensor) and tensor.numel():
                own = path.removesuffix(".values")  # of an `ArrayInput`
                found.setdefault(id(tensor), Input(own, tensor, own != path))
    return list(found.values())


def as_sequence(given: Input, samples: int, length: int, batch_axis: int) -> SequenceInput | None:
    """Where an input has `length` positions, beside an axis of `samples` or of one; else None."""
    shape = given.tensor.shape
    is_by_sample = shape == (samples, length) and re.search("pad|attention_mask", given.name)
    is_square = shape[-2:] == (length, length) and not (given.is_data or is_by_sample)
    if is_square and is_mask_like(given.tensor):
        return SequenceInput(given, (len(shape) - 2, len(shape) - 1))
    if shape == (length,):
        return SequenceInput(given, (0,)) if samples == 1 or not given.is_data else None
    layouts = [(batch_axis, 1 - batch_axis), (0, 1), (0, len(shape) - 1), (1, 0), (0, 2)]
    for batch, axis in layouts:
        fits = min(batch, axis) >= 0 and max(batch, axis) < len(shape) and batch != axis
        if fits and shape[axis] == length and shape[batch] in (samples, 1):
            return SequenceInput(given, (axis,))
    return None


def subsets(candidates: Sequence[SequenceInput]) -> Iterator[list[SequenceInput]]:
    """The fewest first. An input may be as long as the sequence by chance, as a target is that
    has as many tokens as its source, and only the model can tell: it refuses to have one cut
    without the other."""
    sizes = range(len(candidates))
    smaller = itertools.chain.from_iterable(itertools.combinations(candidates, x) for x in sizes)
    yield from map(list, itertools.islice(smaller, _MAX_SUBSETS))
    yield list(candidates)


def one_sample(
    arguments: Arguments,
    inputs: Sequence[Input],
    sequences: Sequence[SequenceInput],
    rows: Sequence[int],
    samples: int,
) -> tuple[Arguments, dict[Input, torch.Tensor]]:
    """The arguments with only these rows of the batch, and what has become of each input."""
    taken = {x.input: x.axes for x in sequences}
    tensors = {}
    for given in inputs:
        tensor = given.tensor
        axes = [x for x in range(tensor.ndim)[:2] if x not in taken.get(given, ())]
        if (axis := next((x for x in axes if tensor.shape[x] == samples), None)) is not None:
            tensor = tensor.index_select(axis, torch.tensor(rows, device=tensor.device))
        tensors[given] = tensor
    return replaced(arguments, {id(x.tensor): new for x, new in tensors.items()}), tensors


def computed_from_data(record: Record, but: str | None = None) -> Callable[[Value], bool]:
    """Tells whether a value of this run depends on an input other than masks and positions.

    `but` is the path of one more input that does not count.
    """
    steps: set[int] = set()

    def is_data(value: Value) -> bool:
        if value.step is not None:
            return value.step in steps
        is_input = value.origin in ("input", "") and value.name != but
        return is_input and _holds_data(last_name(value.name), value.dtype, len(value.shape or ()))

    for step in record.steps:
        operands = step.operands[1:] if step.op.startswith("new_") else step.operands
        if step.op in ("to", "type_as"):
            operands = operands[:1]
        if any(is_data(x) for value in operands for x in value.history()):
            steps.add(step.index)
    return is_data


def _holds_data(name: str, dtype: torch.dtype, rank: int) -> bool:
    """Not a mask, nor positions, unless those are points in space."""
    are_points = dtype.is_floating_point and rank > 2
    return not (re.search("mask|padding", name) or (POSITIONS.fullmatch(name) and not are_points))


def last_name(path: str) -> str:
    """`ids`, for `batch['ids']`."""
    return ["", *re.findall(r"[A-Za-z_]\w*", path)][-1].lower()
