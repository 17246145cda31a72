"""What a comparison found, as plain data."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from tensorscope.record.graph import Structure
from tensorscope.record.steps import NOWHERE, Site


@dataclass(frozen=True)
class Row:
    """One tensor on both sides. Names, the step and the shape are the reference's."""

    module: str
    op: str  # "output" in the row of a module that hands on another row's tensor
    status: str  # "ok", "new", "inherited", "absorbed" or "raised"
    abs_error: float = math.nan
    rel_error: float = math.nan
    new_error: float = math.nan  # `rel_error` when the candidate is given the reference's inputs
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
    site: Site = field(default=NOWHERE, repr=False, compare=False)  # no column

    def __getitem__(self, column: str) -> Any:
        """As for a row of the table."""
        return vars(self)[column]


COLUMNS = [x.name for x in fields(Row) if x.repr]


@dataclass(frozen=True)
class Unpaired:
    side: str  # "reference" or "candidate"
    name: str  # a module's path, or an output's
    reason: str
    is_output: bool = False


@dataclass(frozen=True)
class Result:
    reference: str
    candidate: str
    rows: tuple[Row, ...]
    outputs: tuple[Row, ...]  # those of the rows that are the models' own results
    unpaired: tuple[Unpaired, ...]
    notes: tuple[str, ...]
    structure: Structure  # the reference's
    nodes: dict[int, str]  # the name of each step's node in it
    error: BaseException | None = None  # of the side that crashed

    @property
    def first(self) -> Row | None:
        return next((row for row in self.rows if row.status in ("new", "raised")), None)
