"""The way that a NaN or inf has come since it first appeared."""

from dataclasses import dataclass
from enum import IntEnum

from tensorscope.checks.numerics.reasons import Reason
from tensorscope.checks.numerics.zeros import Zero
from tensorscope.record.steps import Step, Value


class OriginKind(IntEnum):
    """What sort of origin it is. Where several trails meet, the lowest wins."""

    FAULT = 0
    UNINITIALISED = 1
    MASK = 2


@dataclass(eq=False)
class NonfiniteOrigin:
    """Where a NaN or inf first appears, and why."""

    kind: OriginKind
    step: Step  # for a tensor from outside, the step that read it
    value: Value  # the first to be non-finite
    position: tuple[int, ...] = ()
    samples: tuple[tuple[int, float], ...] = ()  # an operand's index, and its element there
    reason: Reason | None = None  # None for a tensor from outside
    mask: "NonfiniteOrigin | None" = None  # the constant that it was made from
    absorbed_by: Step | None = None
    zero: Zero | None = None  # where the 0 began that it divided by, or took the log of


@dataclass(frozen=True, eq=False)
class Trail:
    """One non-finite value, linked to the earlier ones on the way from its origin."""

    origin: NonfiniteOrigin
    step: Step
    value: Value
    earlier: "Trail | None" = None

    @property
    def precedence(self) -> tuple[OriginKind, int]:
        return self.origin.kind, self.origin.step.index
