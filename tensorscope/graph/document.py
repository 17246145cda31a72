"""A graph as strict JSON, and back.

Each record is an object with its fields, less those that have their defaults. A number that JSON
lacks is `{"float": "nan"}`, and a tensor among the attributes is `{"tensor": {...}}`.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorscope.errors import LoadError
from tensorscope.record.graph import Attachment, Attribute, Cluster, Mark, Node, Port, Structure
from tensorscope.record.notation import shortened
from tensorscope.record.steps import Statistics

FORMAT, VERSION = "tensorscope-graph", 1
_FieldReader = Callable[[Any], Any]


def to_document(structure: Structure, marks: Sequence[Mark]) -> dict[str, Any]:
    graph, marked = _plain(structure), _plain(tuple(marks))
    return {"format": FORMAT, "version": VERSION, "graph": graph, "marks": marked}


def to_json(structure: Structure, marks: Sequence[Mark]) -> str:
    return json.dumps(to_document(structure, marks), allow_nan=False, separators=(",", ":"))


def from_json(text: str | bytes) -> tuple[Structure, tuple[Mark, ...]]:
    remedy = "Pass the text that graph.to_json() returned."
    try:
        document = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise LoadError(f"This is not JSON text ({error}). {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise LoadError(f"This JSON is not a Tensorscope graph. {remedy}")
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise LoadError(
            f"This graph has format version {version}, and this Tensorscope reads up to "
            f"{VERSION}. Upgrade Tensorscope."
        )
    try:
        _require(version == VERSION, "a format version", version)
        structure = _record(Structure, document.get("graph"))
        _check_names(structure)
        return structure, _each(_of(Mark))(document.get("marks", []))
    except (ValueError, OverflowError, RecursionError) as error:
        raise LoadError(f"This graph's JSON is damaged: {error}. {remedy}") from None


def _plain(item: Any, tagged: bool = False) -> Any:
    if item is None or isinstance(item, str | int):
        return item
    if isinstance(item, float):
        return item if math.isfinite(item) else {"float": str(item)}
    if isinstance(item, Statistics):
        return dict(zip(item._fields, map(_plain, item), strict=True))
    if isinstance(item, tuple | list):
        return [_plain(x, tagged) for x in item]
    if isinstance(item, Mapping):
        return {key: _plain(x, tagged) for key, x in item.items()}
    fields = {
        name: _plain(value, tagged=name == "attributes")
        for name, default in _defaults(type(item)).items()  # type: ignore[arg-type]
        if (value := getattr(item, name)) != default
    }
    return {"tensor": fields} if tagged else fields


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {
        x.name: x.default if x.default_factory is dataclasses.MISSING else x.default_factory()
        for x in dataclasses.fields(kind)
    }


def _require(holds: bool, wanted: str, found: object) -> None:
    if not holds:
        raise ValueError(f"expected {wanted}, found {shortened(repr(found), 60)}")


def _exactly(wanted: str, kind: type) -> _FieldReader:
    def read(item: Any) -> Any:
        _require(type(item) is kind, wanted, item)
        return item

    return read


_text = _exactly("text", str)
_object, _list = _exactly("an object", dict), _exactly("a list", list)


def _integer(item: Any) -> Any:
    _require(type(item) is int and 0 <= item < 2**63, "a count", item)
    return item


def _size(item: Any) -> Any:
    return item if isinstance(item, str | None) else _integer(item)


def _number(item: Any) -> Any:
    if isinstance(item, dict) and item.get("float") in ("nan", "inf", "-inf"):
        return float(item["float"])
    _require(type(item) in (int, float), "a number", item)
    return float(item)


def _attribute(item: Any) -> Attribute:
    if isinstance(item, dict):
        item = _record(Attachment, item["tensor"]) if "tensor" in item else _number(item)
    return tuple(map(_attribute, item)) if isinstance(item, list) else item


def _optional(read: _FieldReader) -> _FieldReader:
    return lambda item: None if item is None else read(item)


def _each(read: _FieldReader) -> _FieldReader:
    return lambda item: tuple(map(read, _list(item)))


def _by_name(read: _FieldReader) -> _FieldReader:
    return lambda item: {key: read(x) for key, x in _object(item).items()}


def _of(kind: type) -> _FieldReader:
    return lambda item: _record(kind, item)


def _record(kind: type, item: Any) -> Any:
    """Fields that a later release added without a new version are passed over."""
    readers, fields = _FIELDS[kind], {}
    for name, value in _object(item).items():
        if name in readers:
            try:
                fields[name] = readers[name](value)
            except ValueError as error:
                raise ValueError(f"in {name}, {error}") from None
    try:
        return kind(**fields)
    except TypeError:
        raise ValueError(f"a {kind.__name__.lower()} has only {sorted(fields)}") from None


def _check_names(structure: Structure) -> None:
    nodes: set[str] = set()
    clusters = {""}
    for level in structure.with_subgraphs():
        own = {""}
        for cluster in level.clusters:
            _require(cluster.name not in own, "a new name for a cluster", cluster.name)
            _require(cluster.parent in clusters, "an earlier cluster as a parent", cluster.parent)
            own.add(cluster.name)
            clusters.add(cluster.name)
        for node in level.nodes:
            _require(node.name not in nodes, "a new name for a node", node.name)
            _require(node.cluster in clusters, "the name of a cluster", node.cluster)
            nodes.add(node.name)


_shape = _optional(_each(_size))
_names, _step, _stats = _each(_text), _optional(_integer), _optional(_of(Statistics))
_FIELDS: dict[type, dict[str, _FieldReader]] = {
    Statistics: dict.fromkeys(("min", "max", "mean", "std"), _number)
    | {"nan": _integer, "inf": _integer},
    Port: {"name": _text, "shape": _shape, "dtype": _text},
    Attachment: dict.fromkeys(("name", "category", "dtype", "location", "values"), _text)
    | {"shape": _shape, "bytes": _integer, "summary": _stats},
    Cluster: dict.fromkeys(("name", "module", "kind", "parent"), _text)
    | {"step": _step, "inputs": _names},
    Mark: {"name": _text, "role": _text, "text": _text, "finding": _integer},
    Node: {
        **dict.fromkeys(("name", "op", "cluster"), _text),
        "inputs": _names,
        "outputs": _each(_of(Port)),
        "attributes": _by_name(_attribute),
        "tensors": _each(_of(Attachment)),
        "subgraphs": _by_name(_of(Structure)),
        "metadata": _by_name(_text),
        "step": _step,
        "seconds": _optional(_number),
        "stats": _stats,
        "error": _optional(_number),
        "memory": _optional(_integer),
        "costs": _by_name(_number),
    },
    Structure: {
        "name": _text,
        "nodes": _each(_of(Node)),
        "clusters": _each(_of(Cluster)),
        "inputs": _each(_of(Port)),
        "outputs": _names,
        "parameters": _each(_of(Attachment)),
        "metadata": _by_name(_text),
    },
}
