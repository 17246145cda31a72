"""What the graph explorer tells its front end."""

from typing import Literal, NamedTuple, TypedDict

Measure = Literal[
    "error",
    "magnitude",
    "nonfinite",
    "seconds",
    "backward_seconds",
    "flops",
    "saved_bytes",
    "memory",
    "parameters",
]


class Heading(TypedDict):
    """What a box is called. `kind` is that of `Box`, and `role` that of a `Mark`, or empty."""

    id: str
    kind: str
    title: str
    subtitle: str
    role: str


class Read(NamedTuple):
    """A value that enters a box from the leaf `source`."""

    source: int
    shape: str
    is_arithmetic: bool
    is_on_cause_path: bool


class DrawnBox(Heading):
    """It holds the leaves from `start` up to `stop`. `undrawn` counts the reads left out."""

    start: int
    stop: int
    opens: bool
    isArithmetic: bool
    measures: dict[Measure, float | Literal["Infinity"]]
    reads: list[Read]
    undrawn: int


class Levels(TypedDict):
    """The children of some boxes, by id."""

    levels: dict[str, list[DrawnBox]]


class MarkText(TypedDict):
    """What a finding says at one place."""

    role: str
    text: str


class FindingPlace(MarkText):
    """The same, with the box that it is on."""

    id: str | None


class GraphFinding(TypedDict):
    """Where a finding showed, and where it began."""

    effect: FindingPlace
    cause: FindingPlace | None


class Overview(TypedDict):
    """A whole graph. `open` has the boxes to show open at first."""

    name: str
    nodes: int
    arithmetic: int
    measures: list[Measure]
    open: list[str]
    findings: list[GraphFinding]


class GraphTarget(TypedDict):
    """What the host can select, hook or inspect."""

    node: str | None
    step: int | None
    pattern: str | None
    isCluster: bool


class DetailSection(TypedDict):
    """A row is a name and a text; then maybe a note; then maybe the box that it leads to."""

    title: str
    rows: list[list[str]]
    more: int


class BoxDetails(TypedDict):
    """The details pane of one box. `hasUnmeasured` tells of weights without statistics."""

    name: str
    target: GraphTarget | None
    hasUnmeasured: bool
    marks: list[MarkText]
    sections: list[DetailSection]


class BoxPath(TypedDict):
    """The boxes around one, outermost first, and itself. Empty if there is no such box."""

    path: list[str]


class BoxMatch(Heading):
    """A box that a search found."""

    name: str


class BoxMatches(TypedDict):
    """The first of the `total` boxes that a search found."""

    matches: list[BoxMatch]
    total: int
