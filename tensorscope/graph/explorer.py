"""Answers the graph explorer's questions, each with a small message."""

import fnmatch
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorscope.errors import MissingKeyError, UsageError
from tensorscope.graph.answers import (
    BoxDetails,
    BoxMatch,
    BoxMatches,
    BoxPath,
    DrawnBox,
    FindingPlace,
    Levels,
    Overview,
)
from tensorscope.graph.boxes import Box
from tensorscope.graph.captions import identity, name_of
from tensorscope.graph.details import details, unmeasured
from tensorscope.graph.document import to_document
from tensorscope.graph.drawing import Drawing
from tensorscope.graph.levels import heading, level
from tensorscope.record.collector import collector_paused
from tensorscope.record.graph import Mark, Structure
from tensorscope.record.notation import shortened

_MAX_MATCHES = 50
_MAX_FINDINGS = 50
_MAX_MESSAGE = 400_000  # characters; one level more still leaves a message under 1 MB
_MAX_OPEN_BOXES = 30  # boxes
_MIN_WRAPPER_SHARE = 0.75
_ONNX_NODE = re.compile(r"^node (.+?)(?:, line \d+)?$")  # the source of a step of an ONNX file


class Explorer:
    """Answers the front end's questions about one graph. It does no work until it is asked."""

    def __init__(self, structure: Structure, marks: Sequence[Mark] = ()) -> None:
        self._structure = structure
        self._marks = marks
        self._served: dict[str, Box] = {}

    @functools.cached_property
    def drawing(self) -> Drawing:
        return Drawing(self._structure, self._marks)

    def to_document(self) -> dict[str, Any]:
        """Its graph as plain data, in which NaN equals NaN."""
        return to_document(self._structure, self._marks)

    def answer(self, method: str, params: Mapping[str, Any] | None = None) -> Any:
        """Call one of `QUESTIONS` by its name."""
        try:
            question = {x.__name__: x for x in QUESTIONS}[method]
            call = inspect.signature(question).bind(self, **params or {})
        except (KeyError, TypeError):
            raise UsageError(
                f"The graph explorer cannot answer {method!r} with {params!r}."
            ) from None
        return question(*call.args, **call.kwargs)

    def details(self, id: str) -> BoxDetails:
        """All that is known of one box."""
        return details(self.drawing, self._required(id))

    def unmeasured(self, id: str) -> list[str]:
        """The names of a box's weights that have no statistics."""
        return unmeasured(self.drawing, self._required(id))

    @collector_paused()
    def everything(self) -> dict[str, Any]:
        """All that a page with no kernel needs to give the same answers."""
        drawing = self.drawing
        boxes = {identity(box): box for box in drawing.root.walk()}
        return {
            "overview": self.overview(),
            "levels": {key: level(drawing, box) for key, box in boxes.items() if box.children},
            "details": {key: details(drawing, box) for key, box in boxes.items() if key},
            "terms": {key: _terms(box) for key, box in boxes.items() if name_of(box)},
        }

    def opening(self) -> list[Box]:
        """The boxes to show open at first: each wrapper that holds most of the graph."""
        drawing, opened = self.drawing, []
        box, count = drawing.root, 0
        while box.kind == "cluster" and box.children:
            count += sum(not drawing.is_all_arithmetic(x) for x in box.children)
            if count > _MAX_OPEN_BOXES:
                break
            opened.append(box)
            box = max(box.children, key=lambda x: x.size)
            if box.size < _MIN_WRAPPER_SHARE * len(drawing.flat.nodes):
                break
        return opened[1:]

    def overview(self) -> Overview:
        """The graph's size, its measures and its findings."""
        drawing = self.drawing
        causes = {x.finding: x for x in self._marks if x.role == "cause"}
        findings = [x for x in self._marks if x.role in ("error", "warning")]
        return {
            "name": shortened(self._structure.name, 200),
            "nodes": len(drawing.flat.nodes),
            "arithmetic": sum(drawing.is_arithmetic),
            "measures": [*drawing.measures(drawing.root)],
            "open": [identity(box) for box in self.opening()],
            "findings": [
                {
                    "effect": self._place(x),
                    "cause": self._place(causes[x.finding]) if x.finding in causes else None,
                }
                for x in findings[:_MAX_FINDINGS]
            ],
        }

    def levels(self, ids: Sequence[str]) -> Levels:
        """As many as fit in a message. The view asks again for the rest."""
        levels: dict[str, list[DrawnBox]] = {}
        size = 0
        for key in ids:
            box = self._box(key)
            levels[key] = level(self.drawing, box) if box else []
            self._served.update((identity(x), x) for x in (box.children if box else ()))
            if (size := size + len(json.dumps(levels[key]))) > _MAX_MESSAGE:
                break
        return {"levels": levels}

    def _place(self, mark: Mark) -> FindingPlace:
        box = self.drawing.named.get(mark.name)
        key = identity(box) if box else None
        return {"id": key, "role": mark.role, "text": shortened(mark.text, 500)}

    def _required(self, key: str) -> Box:
        if (box := self._box(key)) is None:
            raise MissingKeyError(f"This graph has no {shortened(key, 80)!r}.")
        return box

    def _box(self, key: str) -> Box | None:
        if not key:
            return self.drawing.root
        return self._served.get(key) or self._by_identity.get(key)

    @functools.cached_property
    def _by_identity(self) -> dict[str, Box]:
        return {identity(box): box for box in self.drawing.root.walk()}

    @functools.cached_property
    def _by_step(self) -> dict[int | None, Box]:
        return {x.node.step: x for x in self.drawing.leaves if x.node and x.node.step is not None}

    def locate(
        self, id: str | None = None, node: str | None = None, step: int | None = None
    ) -> BoxPath:
        """The way to a box, by its id, or else by its node's name, or else by its step."""
        if id is not None:
            return {"path": _path(self._box(id))}
        named = None if node is None else self.drawing.named.get(node)
        return {"path": _path(named or self._by_step.get(step))}

    def search(self, text: str) -> BoxMatches:
        """Case is ignored. Without `*` or `?`, any part of a name, an op or a class will do."""
        text = text.strip().lower()
        glob = text if re.search(r"[*?]", text) else f"*{text}*"
        fits = re.compile(fnmatch.translate(glob.replace("[", "[[]"))).match
        found = [
            box
            for box in self.drawing.root.walk()
            if text and name_of(box) and any(map(fits, _terms(box)))
        ]
        found.sort(key=lambda box: text not in _terms(box))
        matches: list[BoxMatch] = [
            {**heading(self.drawing, box), "name": shortened(name_of(box), 500)}
            for box in found[:_MAX_MATCHES]
        ]
        return {"matches": matches, "total": len(found)}


QUESTIONS: tuple[Callable[..., object], ...] = (
    Explorer.overview,
    Explorer.levels,
    Explorer.details,
    Explorer.locate,
    Explorer.search,
)


def _terms(box: Box) -> list[str]:
    terms = [box.cluster.name, box.cluster.kind] if box.cluster else []
    if (node := box.node) and box.kind == "output":
        terms += node.inputs
    elif node:
        terms += [node.name, node.op, *(x.name for x in node.tensors)]
        terms += [x.name for x in node.outputs if node.step is None]  # a run's are made up
        terms += _ONNX_NODE.findall(node.metadata.get("source", ""))
    return [term.lower() for term in terms if term]


def _path(box: Box | None) -> list[str]:
    """The boxes around it, outermost first, and itself."""
    return [identity(x) for x in (*box.ancestors(), box)] if box and box.parent else []
