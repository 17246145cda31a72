"""Ties a Python 0 that a step divided by to the tensor that it was read from."""

import ast
import linecache
import re
import sys
from collections import deque

from tensorscope.record.steps import Site, Step, Value
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.source import expression

NUMBER_READS = frozenset({"item", "int", "float"})

_MAX_READS = 16  # the latest


class ZeroNumbers:
    """The tensors that a run has turned into a Python 0, as `mask.sum().item()` may."""

    def __init__(self) -> None:
        self._reads: deque[tuple[Site, Value]] = deque(maxlen=_MAX_READS)

    def add(self, value: Value) -> None:
        """Note that the running line has read this value, and got 0."""
        self._reads.append((users_site(sys._getframe(1)), value))

    def divisor_of(self, step: Step) -> Value | None:
        """The one that was read in the divisor, or was assigned to the name that is the divisor."""
        match expression(step.site):
            case (
                ast.BinOp(_, _, divisor) | ast.AugAssign(_, _, divisor) | ast.Call(_, [*_, divisor])
            ):
                assignment = re.compile(rf"\s*{re.escape(ast.unparse(divisor))}\s*\+?=(?!=)")
            case _:
                return None
        for site, value in reversed(self._reads):
            is_inside = site.file == step.site.file and expression(site) in set(ast.walk(divisor))
            if is_inside or assignment.match(linecache.getline(site.file, site.line)):
                return value
        return None
