"""What a bisection found, as plain data."""

import math
from dataclasses import dataclass
from typing import Literal

from tensorscope.comparison.result import ComparisonVerdict
from tensorscope.record.notation import counted

# What the candidate has done to its parts, which decides how its user leaves one out.
Change = Literal["quantised file", "half file", "compiled", "other"]


@dataclass(frozen=True)
class Part:
    """A module or an ONNX layer that can be left as in the reference, under that side's names.

    Attributes:
        op: The module's class, or the node's operator.
        nodes: As the quantiser or converter has to be told them. Empty for a module.
    """

    name: str
    module: str
    op: str
    nodes: tuple[str, ...] = ()


@dataclass(frozen=True)
class PlanRow:
    """A part, and the outputs' relative errors. NaN stands for one that was not measured.

    Attributes:
        harm: With this part as in the candidate, and all the others as in the reference.
        error: With this part and those of the rows before it as in the reference.
    """

    part: Part
    in_plan: bool
    harm: float
    error: float = math.nan


@dataclass(frozen=True)
class Plan:
    """A finished bisection. It holds no tensor and neither model.

    Attributes:
        rows: Those of the plan first, and the more harmful before the less.
    """

    reference: str
    candidate: str
    change: Change
    target: float
    original_error: float
    error: float
    rows: tuple[PlanRow, ...]
    notes: tuple[str, ...]

    @property
    def parts(self) -> list[Part]:
        return [row.part for row in self.rows if row.in_plan]

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(x.module for x in self.parts if x.module))

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(name for x in self.parts for name in x.nodes))

    @property
    def is_reached(self) -> bool:
        return self.error <= self.target

    @property
    def noun(self) -> str:
        return "node" if self.change.endswith("file") else "module"

    @property
    def curve(self) -> list[tuple[int, float]]:
        """The error by the number of parts that are left as in the reference."""
        errors = [self.original_error, *(row.error for row in self.rows)]
        return [(count, x) for count, x in enumerate(errors) if not math.isnan(x)]

    @property
    def verdict(self) -> ComparisonVerdict:
        if not self.is_reached:
            headline = f"no choice of {self.noun}s was found that meets the target"
            return ComparisonVerdict(headline, "target not met", "error")
        if not self.parts:
            return ComparisonVerdict("it meets the target already", "target met", "good")
        how = {"compiled": "uncompiled", "other": "as in the reference"}.get(
            self.change, "in float"
        )
        count = counted(len(self.nodes or self.parts), self.noun)
        return ComparisonVerdict(f"leave {count} {how}", count, "good")
