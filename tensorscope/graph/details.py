"""What the explorer's details pane says about one box."""

import glob
import itertools
from collections.abc import Iterable, Iterator

from tensorscope.graph.answers import BoxDetails, DetailSection, GraphTarget
from tensorscope.graph.boxes import Box
from tensorscope.graph.captions import identity, name_of, shape_label
from tensorscope.graph.drawing import Drawing
from tensorscope.graph.inlining import ARGUMENTS
from tensorscope.record.graph import Attachment, Attribute, Port
from tensorscope.record.notation import (
    bytes_text,
    flops_text,
    nonfinite_text,
    number_text,
    seconds_text,
    shortened,
    statistics_text,
)

_MAX_ROWS = 30
_MAX_ITEMS = 16  # of a list among the attributes
_DetailRow = tuple[str, ...]


def details(drawing: Drawing, box: Box) -> BoxDetails:
    node = box.node
    inputs = (_port_row(x.port, drawing.leaves[x.source]) for x in drawing.reads(box))
    sections = {
        "": _facts(drawing, box),
        "Origin": node.metadata.items() if node else (),
        "Attributes": ((key, _attribute_text(x)) for key, x in node.attributes.items())
        if node
        else (),
        "Inputs": inputs,
        "Outputs": (_port_row(port, None) for port in drawing.results(box)),
        "Stored tensors": map(_tensor_row, drawing.stored(box)),
    }
    marks = drawing.marks.get(box, [])[:_MAX_ROWS]
    return {
        "name": shortened(name_of(box), 500),
        "target": _target(box),
        "hasUnmeasured": bool(unmeasured(drawing, box)),
        "marks": [{"role": x.role, "text": shortened(x.text, 1000)} for x in marks if x.text],
        "sections": [x for x in itertools.starmap(_section, sections.items()) if x["rows"]],
    }


def unmeasured(drawing: Drawing, box: Box) -> list[str]:
    """The weights in a box that show neither statistics nor values."""
    stored: dict[str, Attachment] = {}
    for node in drawing.nodes[box.start : box.stop]:
        # The buffers of a run may have changed since, and nothing would tell.
        stored |= {
            x.name: x for x in node.tensors if node.step is None or x.category == "parameter"
        }
        value = node.attributes.get("value") if node.op == "Constant" and node.outputs else None
        if isinstance(value, Attachment) and "float" in value.dtype:
            stored[node.outputs[0].name] = value
    return [name for name, x in stored.items() if not (x.summary or x.values)]


def _target(box: Box) -> GraphTarget | None:
    """Groups and the graph's ends cannot be selected, hooked or inspected."""
    node, cluster = box.node, box.cluster
    if cluster is not None and (cluster.module or node is None):
        own = node.step if node else None
        step = cluster.step if own is None else own
        pattern = glob.escape(cluster.module)
        return {"node": cluster.name, "step": step, "pattern": pattern, "isCluster": True}
    if node is None or box.kind in ("input", "output") or node.op == ARGUMENTS:
        return None
    point = node.name
    if node.step is not None:
        parent = next((x.cluster for x in reversed(box.ancestors()) if x.cluster), None)
        point = f"{parent.module if parent else ''}:{node.op}"
    return {"node": node.name, "step": node.step, "pattern": glob.escape(point), "isCluster": False}


def _facts(drawing: Drawing, box: Box) -> Iterator[_DetailRow]:
    node, measures = box.node, drawing.measures(box)
    if node is None:
        yield "nodes", f"{box.size:,}"
    elif box.cluster and node.name != box.cluster.name:
        yield "op", node.op
    if node and node.step is not None:
        yield "step", str(node.step)
    if "error" in measures:
        yield "relative error", number_text(measures["error"])
    if node and node.stats:
        yield "range", f"{number_text(node.stats.min)} to {number_text(node.stats.max)}"
        yield "mean ± std", f"{number_text(node.stats.mean)} ± {number_text(node.stats.std)}"
        if text := nonfinite_text(node.stats):
            yield "non-finite", text
    elif "magnitude" in measures:
        yield "magnitude", number_text(measures["magnitude"])
    if node is None and measures.get("nonfinite"):
        yield "non-finite", f"{measures['nonfinite']:,}"
    if node and node.dynamic:
        yield "shape", "dynamic"
    if "seconds" in measures:
        yield "time", seconds_text(measures["seconds"])
    if measures.get("backward_seconds"):
        yield "backward time", seconds_text(measures["backward_seconds"])
    if measures.get("flops"):
        yield "FLOPs", flops_text(measures["flops"], "")
    if measures.get("saved_bytes"):
        yield "saved for backward", bytes_text(measures["saved_bytes"])
    if "memory" in measures:
        yield "memory", bytes_text(measures["memory"])
    if measures.get("parameters"):
        yield "parameters", f"{measures['parameters']:,}"


def _section(title: str, rows: Iterable[_DetailRow]) -> DetailSection:
    remaining = iter(rows)
    shown = [
        [*(shortened(text, 240) for text in row[:3]), *row[3:]]
        for row in itertools.islice(remaining, _MAX_ROWS)
    ]
    return {"title": title, "rows": shown, "more": sum(1 for _ in remaining)}


def _port_row(port: Port, producer: Box | None) -> _DetailRow:
    row = (port.name, f"{shape_label(port.shape)} {port.dtype}")
    return row if producer is None else (*row, "", identity(producer))


def _tensor_row(tensor: Attachment) -> _DetailRow:
    facts = [tensor.category, bytes_text(tensor.bytes), tensor.location]
    facts.append(statistics_text(tensor.summary) if tensor.summary else "")
    return tensor.name, _attribute_text(tensor), " · ".join(filter(None, facts))


def _attribute_text(value: Attribute) -> str:
    if isinstance(value, Attachment):
        kind = f"{shape_label(value.shape)} {value.dtype}"
        return f"{kind} = {value.values}" if value.values else kind
    if isinstance(value, tuple):
        more = [f"… {len(value) - _MAX_ITEMS:,} more"] * (len(value) > _MAX_ITEMS)
        return f"[{', '.join([*map(_attribute_text, value[:_MAX_ITEMS]), *more])}]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)
