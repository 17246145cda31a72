"""What a rule is given, and how it points at what is wrong."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from tensorscope.record.notation import dtype_text, number_text, shape_text
from tensorscope.record.steps import Value
from tensorscope.tracing.statistics import is_readable


class UnreadableError(Exception):
    """Ends a rule that needs elements which are not there. What it has yielded stands."""


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """A float8 tensor, which has next to no ops, as bfloat16. Any other as it is."""
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.itemsize == 1 else tensor


def element_text(element: float) -> str:
    """An element at fault, with enough digits that one just past 1 does not read as 1."""
    text = str(element) if isinstance(element, int) else number_text(element)
    return f"{element:.8g}" if text in ("1", "-1") else text


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor under the name that the user's line gives it. In an f-string it is that name."""

    name: str
    value: Value
    tensor: torch.Tensor  # for its flags and strides; read it only through `elements`

    def __str__(self) -> str:
        return f"`{self.name}`"

    @property
    def is_readable(self) -> bool:
        """False for a meta tensor, one whose storage was freed, and one under vmap."""
        return is_readable(self.tensor) and torch.func.debug_unwrap(self.tensor) is self.tensor

    @property
    def elements(self) -> torch.Tensor:
        """The tensor, for reading. Raises `UnreadableError` unless it `is_readable`."""
        if not self.is_readable:
            raise UnreadableError(f"The elements of {self} cannot be read.")
        return widened(self.tensor.detach())

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.shape or ())

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return self.value.numel

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.value.device

    @property
    def is_shape(self) -> str:
        """The clause "`x` is (2, 16)"."""
        return f"{self} is {shape_text(self.value.shape)}"

    @property
    def is_dtype(self) -> str:
        """The clause "`x` is float64"."""
        return f"{self} is {dtype_text(self.dtype)}"


@dataclass(frozen=True)
class Suspect:
    """A property of an operand that takes part in a clash. Lineage follows it backwards.

    A bare `Suspect` names no property, so its operand is only shown in the diagram.
    """

    operand: Operand


@dataclass(frozen=True)
class Size(Suspect):
    """The size of one axis (negative counts from the end), and the size that would have fitted."""

    axis: int
    wanted: int | None = None
    leftwards: tuple[int, ...] = ()  # in broadcasting, what it would meet one, two... axes earlier


@dataclass(frozen=True)
class Rank(Suspect):
    """The number of axes."""

    wanted: int | None = None


@dataclass(frozen=True)
class Count(Suspect):
    """The number of elements."""

    wanted: int | None = None


@dataclass(frozen=True)
class Strides(Suspect):
    """The layout in memory."""


@dataclass(frozen=True)
class Entries(Suspect):
    """The elements of a matrix as a whole, which make it singular or indefinite."""

    is_marginal: bool = False  # a little more on its diagonal would mend it


@dataclass(frozen=True)
class Dtype(Suspect):
    """The dtype, and one that would have fitted."""

    wanted: torch.dtype | None = None


@dataclass(frozen=True)
class Device(Suspect):
    """The device, and one that would have fitted."""

    wanted: torch.device | None = None


@dataclass(frozen=True)
class Values(Suspect):
    """Elements that lie outside `low..high`, both inclusive."""

    low: float
    high: float
    ignore: int | None = None  # allowed although it is outside


@dataclass(frozen=True)
class Element(Suspect):
    """The element at one position."""

    position: tuple[int, ...]
