"""Where the way back from each kind of suspect starts, and how it goes on."""

from collections.abc import Callable
from dataclasses import dataclass

from tensorscope.checks.lineage import properties
from tensorscope.checks.lineage.elements import follow_element
from tensorscope.checks.lineage.matrices import follow_entries
from tensorscope.checks.lineage.sizes import follow_size
from tensorscope.checks.lineage.tracked import BackStep, Position, Tracked
from tensorscope.checks.operands import (
    Count,
    Device,
    Dtype,
    Element,
    Entries,
    Rank,
    Size,
    Strides,
    Suspect,
    Values,
    element_text,
)
from tensorscope.record.notation import dtype_text
from tensorscope.record.steps import Step, Value
from tensorscope.tracing.statistics import first_position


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
        case Entries(_, is_marginal):
            return Query(Tracked(value, is_marginal), follow_entries, "The matrix")
        case Dtype(_, wanted):
            tracked = Tracked(value, x.dtype, wanted)
            return Query(tracked, properties.follow_dtype, f"The dtype {dtype_text(x.dtype)}")
        case Device(_, wanted):
            tracked = Tracked(value, x.device, wanted)
            return Query(tracked, properties.follow_device, f"The device {x.device}")
        case Element(_, at):
            return element_query(value, float(x.elements[at]), at)
        case Values() if (position := _first_offender(suspect)) is not None:
            return element_query(value, float(x.elements[position]), position)
    return None


def element_query(value: Value, element: float, position: Position) -> Query:
    """Follow the element that lies at this position."""
    tracked = Tracked(value, element, position=position)
    return Query(tracked, follow_element, f"The {element_text(element)}")


def _first_offender(suspect: Values) -> Position | None:
    """Where the element that the finding's details name lies."""
    elements = suspect.operand.elements.cpu().double()
    outside = (elements < suspect.low) | (elements > suspect.high)
    if suspect.ignore is not None:
        outside &= elements != suspect.ignore
    return first_position(outside) if outside.any() else None
