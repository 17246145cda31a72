"""What a box is called."""

import hashlib
import re

from tensorscope.graph.boxes import Box
from tensorscope.record.graph import Shape
from tensorscope.record.notation import counted, shape_text, shortened

TIMES = "\N{MULTIPLICATION SIGN}"
_DASH = "\N{EN DASH}"
_MAX_ID_LENGTH = 200


def name_of(box: Box) -> str:
    """That of its cluster or node; empty for a group."""
    return box.cluster.name if box.cluster else box.node.name if box.node else ""


def identity(box: Box) -> str:
    """Short, and the same for the same box in the graph of a later run."""
    if box.parent is None:
        return ""
    text = f"{box.kind}:{name_of(box) if box.cluster or box.node else identity(box.children[0])}"
    if len(text) <= _MAX_ID_LENGTH:
        return text
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def caption(box: Box) -> tuple[str, str]:
    """A title, and a second line that may be empty."""
    if box.cluster is not None:
        inside = box.node.op if box.node else counted(box.size, "node")
        return local_name(box), box.cluster.kind or inside
    if box.node is not None:
        if box.kind == "node":
            return box.node.op, ""
        # A result of a run has only the name of the step that made it.
        return ("output" if box.kind == "output" and ":" in box.node.name else box.node.name), ""
    if box.kind == "repeat":
        return f"{box.times:,} {TIMES} {sort_of(box)}", _span(box)
    if box.kind == "unit":
        return sort_of(box), f"repetition {box.first + 1:,}"
    return counted(box.size, "node"), _span(box)


def local_name(box: Box) -> str:
    """A cluster's path from the cluster around it: `attn` in `h.0`, and `h.0` in `transformer`."""
    assert box.cluster is not None
    outer = box.parent
    while outer is not None and outer.cluster is None:
        outer = outer.parent
    name = box.cluster.name
    for prefix in (outer.cluster.name, outer.cluster.module) if outer and outer.cluster else ():
        if prefix and name.startswith(prefix) and name[len(prefix) :][:1] in (".", "/"):
            return name[len(prefix) + 1 :]
    return name


def shape_label(shape: Shape) -> str:
    if shape is None:
        return "?"
    return shortened(shape_text(["?" if size is None else size for size in shape]), 80)


def sort_of(box: Box) -> str:
    """The class, the op, or the few of them that a repetition has."""
    while box.kind in ("repeat", "part"):
        box = box.children[0]
    if box.kind == "unit":
        sorts = [sort_of(x) for x in box.children[:4]]
        if len(sorts) > 3 or box.children[0].kind == "part":
            return f"block of {box.size:,} nodes"
        return " + ".join(sorts)
    if box.cluster is not None:
        return box.cluster.kind or re.sub(r"[._/]?\d+$", "", local_name(box)) or "block"
    return box.node.op if box.node else ""


def _span(box: Box) -> str:
    first = last = box
    while not (first.cluster or first.node):
        first = first.children[0]
    while not (last.cluster or last.node):
        last = last.children[-1]
    if first.cluster and last.cluster:
        return f"{local_name(first)} {_DASH} {local_name(last)}"
    if first.node and last.node and first.node.step is not None and last.node.step is not None:
        return f"steps {first.node.step:,} {_DASH} {last.node.step:,}"
    return f"{caption(first)[0]} {_DASH} {caption(last)[0]}"
