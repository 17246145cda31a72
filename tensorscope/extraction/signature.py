"""What an extracted function takes and gives, and how a call falls short of that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.checks.catalog import Check
from tensorscope.checks.crashes.non_tensor_args import not_a_tensor
from tensorscope.checks.located import finding
from tensorscope.record.findings import Finding, Sketch
from tensorscope.record.notation import counted, dtype_text, listed, shape_text, suggestion

# These are no findings of a trace, so they are not in the catalogue.
COUNT = Check("argument-count", "Each input of the function must be given once.")
SHAPE = Check("argument-shape", "An argument must have the shape in the signature.")
DTYPE = Check("argument-dtype", "An argument must have the dtype in the signature.")
DEVICE = Check("argument-device", "An argument must be on the device of its example.")
VALUE = Check("argument-value", "What Python read from a tensor in the run must be the same again.")


@dataclass(frozen=True)
class TensorSpec:
    """One input or output."""

    name: str
    shape: tuple[int, ...] | None  # None for a ragged tensor
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"{self.name}: {dtype_text(self.dtype)}{shape_text(self.shape)}"


@dataclass(frozen=True)
class Signature:
    """What an extracted function takes and gives."""

    name: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(repr, x)) for x in (self.inputs, self.outputs))
        return f"{self.name}({inputs}) -> ({outputs})"


def shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_nested else tuple(tensor.shape)


def binding_findings(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[Finding]:
    if len(args) > len(names):
        takes = f"{counted(len(names), 'input')}{': ' if names else ''}{_quoted(names)}"
        yield finding(COUNT(f"It was given {len(args)} and takes {takes}."))
    for key in kwargs:
        if key not in names:
            yield finding(COUNT(f"No input is called {key!r}.{suggestion(key, names)}"))
        elif key in names[: len(args)]:
            yield finding(COUNT(f"`{key}` was given by position and by name."))
    if missing := [name for name in names[len(args) :] if name not in kwargs]:
        yield finding(COUNT(f"Nothing was given for {_quoted(missing)}."))


def argument_findings(
    name: str, given: object, example: torch.Tensor, any_size: bool
) -> Iterator[Finding]:
    """`any_size` is for a body that works its sizes out at each call."""
    if not isinstance(given, torch.Tensor):
        yield finding(not_a_tensor(name, given))
        return

    def found(check: Check, text: str, hint: str, *marked: int | str) -> Finding:
        sketches = tuple(
            Sketch(label, shape_of(x), dtype_text(x.dtype), str(x.device), frozenset(marked))
            for label, x in ((name, given), ("expected", example))
        )
        return replace(finding(check(f"`{name}` is {text}.", hint=hint)), operands=sketches)

    shape, wanted = shape_of(given), shape_of(example)
    if shape != wanted and not any_size:
        sizes = zip(shape or (), wanted or (), strict=False)
        axes = [axis for axis, (a, b) in enumerate(sizes) if a != b and given.ndim == example.ndim]
        text = f"{shape_text(shape)}; expected {shape_text(wanted)}"
        yield found(SHAPE, text, "For other sizes, extract it from a run that has them.", *axes)
    if given.dtype != example.dtype and not _autocast_may_give(given, example):
        text = f"{dtype_text(given.dtype)}; expected {dtype_text(example.dtype)}"
        yield found(DTYPE, text, f"Pass `{name}.to({example.dtype})`.", "dtype")
    if given.device != example.device:
        text = f"on {given.device}; expected {example.device}"
        hint = f"Move the argument, or the function with `.to({str(given.device)!r})`."
        yield found(DEVICE, text, hint, "device")


def value_finding(line: str) -> Finding:
    """For a call in which the guard of this line failed."""
    details = (
        f"At {line}, Python would read another value from a tensor than in the traced run. This "
        "function has only the ops that followed from the traced value."
    )
    hint = "Extract a module that has this line, or extract from a run with these inputs."
    return finding(VALUE(details, hint=hint))


def _autocast_may_give(given: torch.Tensor, example: torch.Tensor) -> bool:
    kind = given.device.type
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_on and given.is_floating_point() and example.is_floating_point()


def _quoted(names: Sequence[str]) -> str:
    return listed(f"`{name}`" for name in names)
