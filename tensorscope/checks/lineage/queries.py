"""Where the way back from each kind of suspect starts, and how it goes on."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorscope.checks.lineage import properties
from tensorscope.checks.lineage.elements import follow_element
from tensorscope.checks.lineage.sizes import follow_size
from tensorscope.checks.lineage.tracked import BackStep, Tracked
from tensorscope.checks.operands import (
    Count,
    Device,
    Dtype,
    Rank,
    Size,
    Strides,
    Suspect,
    Values,
    element_text,
)
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Step


@dataclass(frozen=True, eq=False)
class Query:
    """One property to follow back: where it starts, and how to take it through a step."""

    start: Tracked
    follow: Callable[[Step, Tracked], BackStep]
    subject: str = ""  # what is being followed, for a sentence about an origin


def query_of(suspect: Suspect) -> Query | None:
    """What to follow back for this suspect; None if it names no property."""
    x, value = suspect.operand, suspect.operand.value
    match suspect:
        case Size(_, axis, wanted, leftwards) if x.ndim:
            tracked = Tracked(value, x.shape[axis], wanted, axis % x.ndim, leftwards)
            return Query(tracked, follow_size, f"The {tracked.found}")
        case Rank(_, wanted):
            return Query(
                Tracked(value, x.ndim, wanted), properties.follow_rank, "The number of axes"
            )
        case Count(_, wanted):
            tracked = Tracked(value, x.numel, wanted)
            return Query(tracked, properties.follow_count, "The number of elements")
        case Strides():
            return Query(Tracked(value, None), properties.follow_strides, "The layout")
        case Dtype(_, wanted):
            tracked = Tracked(value, x.dtype, wanted)
            return Query(tracked, properties.follow_dtype, f"The dtype {dtype_text(x.dtype)}")
        case Device(_, wanted):
            tracked = Tracked(value, x.device, wanted)
            return Query(tracked, properties.follow_device, f"The device {x.device}")
        case Values() if (element := _first_offender(suspect)) is not None:
            return Query(Tracked(value, element), follow_element, f"The {element_text(element)}")
    return None


def _first_offender(suspect: Values) -> float | None:
    """The element that the finding's details name."""
    elements = suspect.operand.elements.double()
    outside = elements[(elements < suspect.low) | (elements > suspect.high)]
    if suspect.ignore is not None:
        outside = outside[outside != suspect.ignore]
    return outside[0].item() if outside.numel() else None
