"""Puts a comparison's errors on the reference's graph."""

import math
from dataclasses import replace

from tensorscope.comparison.result import Result
from tensorscope.record.graph import Mark, Structure
from tensorscope.record.notation import number_text


def error_graph(result: Result) -> tuple[Structure, list[Mark]]:
    """The graph with each node's relative error, and a mark where the two first diverge."""
    errors: dict[str, float] = {}
    for row in result.rows:
        if row.step is not None and row.status not in ("raised", "absorbed"):
            name = result.nodes[row.step]
            error = math.inf if math.isnan(row.rel_error) else row.rel_error
            errors[name] = max(errors.get(name, 0.0), error)
    structure = result.structure
    nodes = tuple(replace(x, error=errors.get(x.name)) for x in structure.nodes)
    marks = []
    if (first := result.first) is not None:
        clusters = {x.module: x.name for x in reversed(structure.clusters)}
        name = clusters.get(first.module, "") if first.step is None else result.nodes[first.step]
        size = f"The two diverge here, with a relative error of {number_text(first.rel_error)}. "
        marks.append(Mark(name, "error", f"{size * (first.status == 'new')}{first.cause}".strip()))
    return replace(structure, nodes=nodes), marks
