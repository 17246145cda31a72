"""The run's attentions, and the heads of the selected one."""

from typing import TypedDict

from tensorscope.api.trace import run_of
from tensorscope.inspection.attention_steps import attention_at, attention_steps
from tensorscope.jupyter.panels.tensor import MAX_CELLS, MAX_NAMES, Heat, Spans, heat_json
from tensorscope.jupyter.viewer import Viewer
from tensorscope.session.rerun import maps_of
from tensorscope.views.reports.attention import full_shade, reduced, thumbnails
from tensorscope.views.tensor_summary import Plane, heat_map


class Heads(TypedDict):
    """A small PNG of each head of one sample, and the `heat` of one head."""

    name: str
    samples: int
    is_rebuilt: bool
    pictures: list[str]
    heat: Heat


def modules(viewer: Viewer) -> list[tuple[str, int]]:
    """Each module that has an attention, with the step of its last call."""
    run = run_of(viewer.require_trace())
    found = attention_steps(run.record) if run.replayer else ()
    return list({x.name: x.step.index for x in found}.items())[:MAX_NAMES]


def heads(
    viewer: Viewer, sample: int = 0, head: int = 0, spans: Spans | None = None
) -> Heads | None:
    """None unless the selected step computes attention. An index past the end means the last."""
    run, index = run_of(viewer.require_trace()), viewer.selection.step
    if index is None or run.replayer is None:
        return None
    if (found := attention_at(run.record.steps[index], run.record)) is None:
        return None
    maps = viewer.cached("attention", index, lambda: maps_of(run, found))
    if not (weights := maps.weights).numel():
        return None
    samples, count, queries, keys = weights.shape
    sample, head = min(sample, samples - 1), min(head, count - 1)
    spans = spans or ((0, queries), (0, keys))
    heat = heat_map(weights, Plane((2, 3), spans, (sample, head, 0, 0)), MAX_CELLS)
    rows, columns = (
        x[sample][start:stop:block]
        for x, (start, stop), block in zip(
            (maps.queries, maps.keys), spans, heat.block, strict=True
        )
    )
    answer = heat_json(heat, (rows, columns))
    answer["scale"] = full_shade(reduced(weights[sample, head, None], max(MAX_CELLS))[0][0])[0]
    return {
        "name": maps.name,
        "samples": samples,
        "is_rebuilt": maps.is_rebuilt,
        "pictures": viewer.cached("heads", (index, sample), lambda: thumbnails(weights[sample])),
        "heat": answer,
    }


REQUESTS = (modules, heads)
