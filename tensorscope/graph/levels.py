"""One box's children as the explorer draws them. A level never depends on what else is open."""

import bisect
import math
from collections.abc import Sequence

from tensorscope.graph.answers import DrawnBox, Heading, Read
from tensorscope.graph.boxes import Box
from tensorscope.graph.captions import caption, identity, shape_label
from tensorscope.graph.drawing import Drawing, IncomingValue
from tensorscope.record.notation import shortened

MAX_READS = 4000  # in one level, which keeps its message small


def level(drawing: Drawing, box: Box) -> list[DrawnBox]:
    reads = [drawing.reads(child) for child in box.children]
    share = _max_reads_per_child([len(x) for x in reads])
    starts = [child.start for child in box.children]
    return [
        {
            **heading(drawing, child),
            "start": child.start,
            "stop": child.stop,
            "opens": bool(child.children),
            "isArithmetic": drawing.is_all_arithmetic(child),
            "measures": {
                name: "Infinity" if x == math.inf else x
                for name, x in drawing.measures(child).items()
            },
            "reads": [
                Read(
                    x.source,
                    shortened(shape_label(x.port.shape), 40),
                    x.is_arithmetic,
                    x.is_on_cause_path,
                )
                for x in _sampled(own, share, starts)
            ],
            "undrawn": max(len(own) - share, 0),
        }
        for child, own in zip(box.children, reads, strict=True)
    ]


def heading(drawing: Drawing, box: Box) -> Heading:
    title, subtitle = (shortened(text, 60) for text in caption(box))
    return {
        "id": identity(box),
        "kind": box.kind,
        "title": title,
        "subtitle": subtitle,
        "role": drawing.role(box),
    }


def _max_reads_per_child(counts: Sequence[int]) -> int:
    """The most that each may have, if those that need less leave the rest to the others."""
    left = MAX_READS
    for done, count in enumerate(sorted(counts)):
        if count > (share := left // (len(counts) - done)):
            return share
        left -= count
    return MAX_READS


def _sampled(reads: list[IncomingValue], most: int, starts: Sequence[int]) -> list[IncomingValue]:
    """The blamed ones, one from each sibling, and the rest evenly spread."""
    if len(reads) <= most:
        return reads
    by_sibling = {bisect.bisect(starts, read.source): read for read in reads}
    spread = (reads[place * len(reads) // most] for place in range(most))
    chosen = [*(x for x in reads if x.is_on_cause_path), *by_sibling.values(), *spread]
    return list({x.port.name: x for x in chosen}.values())[:most]
