"""What is followed backwards, and what a step did with it."""

from dataclasses import dataclass, field
from typing import Any

from tensorscope.record.steps import Value

Position = tuple[int, ...]


@dataclass(frozen=True)
class Tracked:
    """The offending property, as it lies in one value."""

    value: Value
    found: Any  # the size, dtype or element that offends; a size changes as it is followed
    wanted: Any = None  # what would have fitted in its place, if that is known
    axis: int | None = None
    leftwards: tuple[int, ...] = ()  # as in `Size`
    inner: int = 1  # for a size merged into a longer axis: the product of those merged after it
    scale: float = 1.0  # how much a size grows between here and the clash
    shrink: int = 1  # the product of the strides between here and the clash
    position: Position | None = None  # of an element, while every step has shown where it lay

    @property
    def is_merged(self) -> bool:
        return self.axis is not None and shape_of(self.value)[self.axis] != self.found


@dataclass(frozen=True)
class BackStep:
    """One step, seen backwards. With no `effect`, it only passed the property on."""

    sources: list[Tracked] = field(default_factory=list)
    effect: str = ""  # a sentence that "at <the step>" completes
    explains: bool = False  # it quietly lost or swapped just what the clash is missing
    hint: str = ""
    rounds: bool = False
    innocent: bool = False  # the property cannot have come this way

    @property
    def splits(self) -> bool:
        """It took the size out of a longer axis, into which it may only have been merged."""
        return bool(self.effect and self.sources and self.sources[0].is_merged)


def shape_of(value: Value) -> tuple[int, ...]:
    """The value's shape; () for a nested tensor."""
    return tuple(value.shape or ())
