"""What a profile found, as plain data."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tensorscope.record.steps import NOWHERE, ModuleCall, Record, Site, Step

BlockKind = Literal["saved", "activation", "temporary", "gradient"]


@dataclass(slots=True, eq=False)
class Cost:
    """What one step costs. Without a step, it is for Python that runs no op, or for the loss.

    Attributes:
        uncounted: The ops in it whose FLOPs are not known.
        peak_bytes: The most that the pass held while this ran, forward or backward.
        bytes_at_peak: How much of the pass's own peak was allocated here.
    """

    step: Step | None = None
    call: ModuleCall | None = None
    site: Site = NOWHERE
    seconds: float = 0.0
    backward_seconds: float = 0.0
    flops: int = 0
    backward_flops: int = 0
    uncounted: tuple[str, ...] = ()
    backward_uncounted: tuple[str, ...] = ()
    saved_bytes: int = 0
    peak_bytes: int = 0
    bytes_at_peak: int = 0


class Level(NamedTuple):
    """The memory in use after a step or its backward, and the most while that ran."""

    step: Step | None
    is_backward: bool
    bytes: int
    peak_bytes: int


class Block(NamedTuple):
    """A piece of memory that is alive at the peak, and the step that allocated it."""

    step: Step | None
    is_backward: bool
    kind: BlockKind
    bytes: int
    shape: tuple[int, ...] | None  # if it is known to hold one tensor
    parameter: str = ""  # of a gradient


@dataclass(eq=False)
class Measurements:
    """One profile. A total that was not measured is None, and the record has a gap for it.

    Attributes:
        record: The steps and module calls, with the profile's notes and gaps.
        costs: One for each step, in order, and then those that have no step.
        outside: That of the loss, and of whatever else belongs to no module.
        samples: The seconds of each plain forward call.
    """

    name: str
    record: Record
    device: str
    has_backward: bool
    parameter_bytes: int
    buffer_bytes: int
    costs: list[Cost] = field(init=False)
    outside: Cost = field(default_factory=Cost)
    seconds: float | None = None
    backward_seconds: float | None = None
    flops: int | None = None
    backward_flops: int | None = None
    saved_bytes: int | None = None
    peak_bytes: int | None = None
    samples: list[float] = field(default_factory=list)
    levels: list[Level] = field(default_factory=list)
    alive: list[Block] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.costs = [*(Cost(x, x.call, x.site) for x in self.record.steps), self.outside]

    def op_of(self, cost: Cost) -> str:
        return cost.step.op if cost.step else "loss" if cost is self.outside else "Python"

    def cost_at(self, index: int | None) -> Cost:
        """Of the step with this number. Whatever follows the last step counts as a part of it."""
        if index is None or not self.record.steps:
            return self.outside
        return self.costs[min(index, len(self.record.steps) - 1)]
