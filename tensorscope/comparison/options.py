"""The settings of a comparison, checked."""

import math
import numbers
from dataclasses import dataclass
from typing import Self

from tensorscope.comparison.matching.name_mapping import NameLink, NameMap, parse_mapping
from tensorscope.errors import UsageError


@dataclass(frozen=True)
class ComparisonOptions:
    """What the user said of names and tolerances. A tolerance of None stands for the default."""

    links: list[NameLink]
    rtol: float | None
    atol: float | None
    other_inputs: bool = True
    gradients: bool = False

    @classmethod
    def parse(
        cls,
        mapping: NameMap | None,
        rtol: object,
        atol: object,
        other_inputs: object = True,
        gradients: object = False,
    ) -> Self:
        tolerances = _tolerance("rtol", rtol), _tolerance("atol", atol)
        switches = _switch("other_inputs", other_inputs), _switch("gradients", gradients)
        return cls(parse_mapping(mapping), *tolerances, *switches)


def _switch(name: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise UsageError(f"`{name}` is True or False, not a {type(given).__name__}.")
    return given


def _tolerance(name: str, given: object) -> float | None:
    if given is None:
        return None
    if not (isinstance(given, numbers.Real) and 0 <= float(given) < math.inf):
        raise UsageError(f"`{name}` is a number from 0 up, not {given!r}.")
    return float(given)
