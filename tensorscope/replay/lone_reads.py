"""The values that a `with` body reads between its calls. No replay runs that Python again."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensorscope.record.op_traits import EXPOSING, VALUE_READS
from tensorscope.record.steps import Site, Value
from tensorscope.torch_compat.nesting import main_tensors
from tensorscope.tracing.ops import Op
from tensorscope.tracing.sites import users_site
from tensorscope.tracing.tracer import Tracer


class LoneRead(NamedTuple):
    """One tensor that Python read outside any call.

    Attributes:
        position: How many steps had run.
        number: What Python got, or None unless that was one number from this tensor alone.
    """

    position: int
    value: Value
    number: float | None
    site: Site


def lone_reads(tracer: Tracer, op: Op, args: Sequence[Any], answer: object) -> list[LoneRead]:
    """Those of a torch function that is being called. Most make none."""
    is_read = op.name in EXPOSING or (op.name in VALUE_READS and not op.cast)
    if not is_read or tracer.current or tracer.function or not tracer.record.complete:
        return []
    number = answer if len(args) == 1 and isinstance(answer, int | float) else None
    position, site = len(tracer.record.steps), users_site(sys._getframe())
    return [LoneRead(position, tracer.flow.read(x), number, site) for x in main_tensors(args)]
