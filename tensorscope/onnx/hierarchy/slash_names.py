"""Module paths from node names such as `/h.0/attn/MatMul` and `model/dense/BiasAdd`.

Torch's older exporter writes each module that was called by the *tail* of its path: the last
word and any numbers after it. So `layer1.0.conv1` is `/layer1/layer1.0/conv1`, and a container
that is never called, such as a ModuleDict, is left out. A repeated call adds `_1` to the last
part. The names of the weights that the nodes read settle most of what this leaves open.
"""

import re
from collections.abc import Sequence
from itertools import accumulate

import onnx_ir as ir

from tensorscope.onnx.reader.limits import MAX_NESTED

Parts = tuple[str, ...]

_REPEAT = re.compile(r"(.+)_([1-9]\d{0,8})")
_TENSORFLOW_WRAPPERS = ("StatefulPartitionedCall", "PartitionedCall")
# What onnxruntime puts after the name of a node that it replaces.
_FUSIONS = re.compile(r"(/+[A-Z]\w*Fusion)+/?(_token_\d+)?$")


class SlashNames:
    """Reads module paths from node names, with what all of a file's names show."""

    def __init__(self, nodes: Sequence[ir.Node]) -> None:
        # One name with a slash inside is a chance, where an exporter would have named all so.
        self._has_paths = sum(bool(_parts(node.name or "")) for node in nodes) > 1
        scoped = [(_parts(n.name), n) for n in nodes if n.name and n.name.startswith("/")]
        self._written = {parts for parts, _ in scoped}
        self._outer = {parts[:end] for parts in self._written for end in range(len(parts))}
        self._proven: dict[Parts, str] = {}
        for parts, node in scoped:
            for value in node.inputs:
                if value and value.name and "." in value.name and "/" not in value.name:
                    self._learn(parts, value.name.split(".")[:-1])
        self._callers = {self._first_call(parts) for parts in self._outer}

    def modules(self, name: str) -> tuple[list[str], int] | None:
        """The paths from the outermost module inwards, and which call of the innermost it is."""
        written = _parts(name)
        if not name.startswith("/"):
            kept = (part for part in written if part not in _TENSORFLOW_WRAPPERS)
            return ([*accumulate(kept, _inside)], 0) if written and self._has_paths else None
        parts = self._first_call(written)
        paths: list[str] = []
        for end, part in enumerate(parts, 1):
            paths.append(self._proven.get(parts[:end]) or _inside(paths[-1] if paths else "", part))
        # The calls of a module with children cannot be told apart: their nodes bear no mark.
        repeated = parts != written and parts not in self._callers
        return paths, int(written[-1].rpartition("_")[2]) if repeated else 0

    def _first_call(self, parts: Parts) -> Parts:
        if not parts or parts in self._proven or parts in self._outer:
            return parts
        if not (match := _REPEAT.fullmatch(parts[-1])):
            return parts
        stem, number = match[1], int(match[2])
        before = stem if number == 1 else f"{stem}_{number - 1}"
        outside = parts[:-1]
        if (*outside, stem) in self._written and (*outside, before) in self._written:
            return (*outside, stem)
        return parts

    def _learn(self, parts: Parts, words: list[str]) -> None:
        """Takes `words` for the path of this scope, if its parts are the tails along that path."""
        if parts in self._proven or len(words) > 2 * MAX_NESTED:
            return
        paths = iter([".".join(words[: end + 1]) for end in range(len(words))])
        found = [next((path for path in paths if _tail(path) == part), "") for part in parts]
        if found and all(found):
            for end, path in enumerate(found, 1):
                self._proven.setdefault(parts[:end], path)


def _parts(name: str) -> Parts:
    """In a pattern, a colon ends a module's path."""
    own = name.partition(";")[0]  # TensorFlow Lite joins the names of the ops that it fuses
    own = _FUSIONS.sub("", own) if "Fusion" in own else own
    return tuple(filter(None, own.replace(":", "_").split("/")[:-1]))[:MAX_NESTED]


def _tail(path: str) -> str:
    words = path.split(".")
    last = max((index for index, word in enumerate(words) if not word.isdecimal()), default=0)
    return ".".join(words[last:])


def _inside(parent: str, part: str) -> str:
    if not parent:
        return part
    return f"{parent}.{part.removeprefix(_tail(parent) + '.')}"
