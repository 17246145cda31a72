"""What a comparison found, as plain data."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from tensorscope.comparison.metrics.hidden_error import HiddenError
from tensorscope.record.graph import Structure
from tensorscope.record.notation import listed
from tensorscope.record.steps import NOWHERE, Site
from tensorscope.torch_compat.nesting import Arguments


@dataclass(frozen=True)
class Row:
    """One tensor on both sides. Names, the step and the shape are the reference's."""

    module: str
    op: str  # "output" in the row of a module that returns another row's tensor
    status: str  # "ok", "new", "inherited", "absorbed" or "raised"
    abs_error: float = math.nan
    rel_error: float = math.nan
    new_error: float = math.nan  # `rel_error` when the candidate is given the reference's inputs
    harm: float = math.nan  # the outputs' relative error from this row's error alone
    cosine: float = math.nan
    reference_nonfinite: int = 0
    candidate_nonfinite: int = 0
    rtol: float = math.nan
    passing_rtol: float = math.nan
    cause: str = ""  # backticks mark names
    candidate: str = ""  # its `module:op`, or its node
    step: int | None = None
    shape: tuple[int, ...] | None = None
    file: str = ""
    line: int | None = None
    node: str = field(default="", repr=False, compare=False)  # a layer's name, for want of a module
    site: Site = field(default=NOWHERE, repr=False, compare=False)  # no column
    is_gradient: bool = field(default=False, repr=False)
    side: str = field(default="", repr=False)  # the one that raised: "reference" or "candidate"
    hidden: HiddenError | None = field(default=None, repr=False, compare=False)

    def __getitem__(self, column: str) -> Any:
        """As for a row of the table."""
        return vars(self)[column]

    @property
    def name(self) -> str:
        """What a sentence calls it."""
        return self.module or self.node or self.op

    @property
    def added_error(self) -> float:
        """`new_error`. Two traces have none, so there a new row's whole error stands for it."""
        is_unmeasured = self.status == "new" and math.isnan(self.new_error)
        return self.rel_error if is_unmeasured else self.new_error


COLUMNS = [x.name for x in fields(Row) if x.repr]


@dataclass(frozen=True)
class Unpaired:
    """A module or an output that was not compared."""

    side: str  # "reference" or "candidate"
    name: str  # a module's path, or an output's
    reason: str
    is_output: bool = False


@dataclass(frozen=True)
class Caveat:
    """Something that a comparison did not check. It changes the headline, where a note would not.

    Attributes:
        kind: "compiled", "only outputs" and "other inputs" leave the outputs checked.
        clause: What the headline says of it, such as "only statistics were compared".
        text: Whole sentences that say why, and what to do. Backticks mark names.
    """

    kind: Literal[
        "compiled",
        "only outputs",
        "other inputs",
        "not compiled",
        "nondeterministic",
        "gradients",
        "nan",
        "statistics",
        "unfinished",
        "unpaired",
    ]
    clause: str
    text: str


_OUTPUTS_CHECKED = ("compiled", "other inputs", "only outputs")
_QUALIFIES_DIVERGENCE = ("compiled", "not compiled", "nondeterministic")


@dataclass(frozen=True)
class OtherInputs:
    """What became of the inputs that were made up for an export.

    Attributes:
        clause: What the headline says, such as "also on 3 inputs of other sizes".
        text: A sentence that says which. Backticks mark names.
        arguments: The positional and keyword inputs on which the two differ, if any do.
    """

    clause: str
    text: str
    arguments: Arguments | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ComparisonVerdict:
    """What every view of a comparison leads with.

    Attributes:
        headline: A clause in lower case with no full stop. It may hold the user's names.
        badge: Two or three words, for where the headline does not fit.
        level: "good" only if all outputs were compared and agree.
    """

    headline: str
    badge: str
    level: Literal["good", "warning", "error"]


@dataclass(frozen=True)
class Result:
    """A finished comparison. It holds neither model, and no tensor but `other_inputs`."""

    reference: str
    candidate: str
    rows: tuple[Row, ...]
    outputs: tuple[Row, ...]  # those of the rows that have what the models really return
    unpaired: tuple[Unpaired, ...]
    notes: tuple[str, ...]
    structure: Structure  # the reference's
    nodes: dict[int, str]  # the name of each step's node in it
    error: BaseException | None = None  # of the side that crashed
    caveats: tuple[Caveat, ...] = ()
    other_inputs: OtherInputs | None = None
    is_frozen: bool = False  # `first` is a line whose value an export keeps from its example
    inner: int = 0  # how many tensors were compared, beside the outputs
    gradients: tuple[Row, ...] = ()  # those of the rows that have a parameter's or an input's

    @property
    def first(self) -> Row | None:
        """The first row that adds error, or where harm was measured, the one that does most."""
        found = [row for row in self.rows if row.status in ("new", "raised")]
        if any(x.harm >= 0 for x in found) and all(x.status == "new" for x in found):
            return max(found, key=lambda x: x.harm if x.harm >= 0 else x.added_error)
        return next(iter(found), None)

    def with_first(self, row: Row) -> "Result":
        """The result with this row in the place of `first`."""
        first = self.first
        return replace(self, rows=tuple(row if x is first else x for x in self.rows))

    def worst(self, count: int) -> list[int]:
        """The numbers of the rows that add the most error: by harm, where that was measured."""
        adding = {
            number: (row.harm if row.harm >= 0 else -1.0, row.status == "new", row.added_error)
            for number, row in enumerate(self.rows)
            if row.added_error > 0 and row.status != "absorbed"
        }
        return sorted(adding, key=adding.__getitem__, reverse=True)[:count]

    @property
    def verdict(self) -> ComparisonVerdict:
        tried = f" {self.other_inputs.clause}" if self.other_inputs else ""
        frozen = ": frozen at export" if self.is_frozen else ""
        if (first := self.first) is not None and first.status == "raised":
            is_one = sum(row.status == "raised" for row in self.rows) == 1
            crashed = "one side crashed" if is_one else "both sides crashed"
            return ComparisonVerdict(f"{crashed}{tried}{frozen}", crashed, "error")
        if first is not None:
            backward = ", in the backward pass" if first.is_gradient else ""
            clauses = [x.clause for x in self.caveats if x.kind in _QUALIFIES_DIVERGENCE]
            headline = "; ".join(
                [f"they diverge at {first.name}{backward}{tried}{frozen}", *clauses]
            )
            return ComparisonVerdict(headline, "they diverge", "error")
        but = f", but {listed(x.clause for x in self.caveats)}" if self.caveats else ""
        also = f",{tried}{but}" if tried else but
        is_rounding = any(row.status != "ok" for row in (*self.outputs, *self.gradients))
        if not all(x.kind in _OUTPUTS_CHECKED for x in self.caveats):
            found = "nothing but rounding" if is_rounding else "no difference"
            return ComparisonVerdict(f"{found} was found{also}", "partly checked", "warning")
        if is_rounding:
            return ComparisonVerdict(
                f"only rounding differs{also}", "only rounding differs", "warning"
            )
        return ComparisonVerdict(
            f"they agree{also}", "outputs agree" if but else "they agree", "good"
        )
