"""How the result of a line is written, for one call and for many."""

import ast
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tensorscope.record.notation import dtype_text, shape_text, shortened
from tensorscope.record.steps import Opaque, Returned, Value

_MAX_MEMBERS, _MAX_ALTERNATIVES = 4, 3


def values_in(result: Returned | None, name: str = "") -> Iterator[tuple[str, Value]]:
    """Each tensor, with its path such as `[1][0]` or `logits`."""
    if isinstance(result, Value):
        yield name, result
    elif isinstance(result, tuple):
        for position, member in enumerate(result):
            yield from values_in(member, f"{name}[{position}]")
    elif isinstance(result, dict):
        for key, member in result.items():
            yield from values_in(member, f"{name}.{key}" if name else key)


def named(result: Returned | None, target: ast.AST | None) -> Returned | None:
    """The result of `a, (b, c) = ...` by the names of its variables."""
    items = target.elts if isinstance(target, ast.Tuple | ast.List) else []
    if not isinstance(result, tuple) or len(result) != len(items):
        return result
    if any(isinstance(x, ast.Starred) for x in items):
        return result
    members: dict[str, Returned] = {}
    for item, member in zip(items, result, strict=True):
        inner = named(member, item)
        if isinstance(inner, dict) and inner is not member:
            members |= inner
        elif (name := item.id if isinstance(item, ast.Name) else label_of(item)) != "_":
            members[name] = member
    return members


def label_of(node: ast.AST) -> str:
    return shortened(ast.unparse(node), 24)


def kind_of(result: Returned | None) -> Hashable:
    """Equal for results that are written alike."""
    if isinstance(result, Value):
        return result.shape, result.dtype
    if isinstance(result, tuple):
        return tuple(map(kind_of, result))
    if isinstance(result, dict):
        return (*result, *map(kind_of, result.values()))
    return result


def results_text(results: Sequence[Returned | None]) -> str:
    """`(2, 8) float32`. Results that differ are listed, or given as `(1, 5…12, 64) float32`."""
    if len(results) > _MAX_ALTERNATIVES - 1 and (merged := _merged(results)):
        return merged
    texts = [_merged([x]) for x in results]
    if len(texts) > _MAX_ALTERNATIVES:
        texts[1:-1] = [f"{len(texts) - 2:,} others"]
    return " | ".join(texts)


def _merged(results: Sequence[Returned | None], is_inner: bool = False) -> str:
    """Empty if they differ in more than sizes."""
    first = results[0]
    if any(type(x) is not type(first) for x in results):
        return ""
    if isinstance(first, Value):
        return _tensor_text([x for x in results if isinstance(x, Value)])
    if first is None or isinstance(first, Opaque):
        return (first.kind if first else "?") * all(x == first for x in results)
    members = [dict(enumerate(x)) if isinstance(x, tuple) else x for x in results]
    keyed: list[dict[Any, Returned]] = [x for x in members if isinstance(x, dict)]
    if any(list(x) != list(keyed[0]) for x in keyed):
        return ""
    texts = {key: _merged([x[key] for x in keyed], is_inner=True) for key in keyed[0]}
    if not all(texts.values()):
        return ""
    if isinstance(first, tuple):
        return _sequence_text(list(texts.values()))
    alike = itertools.groupby(texts, texts.__getitem__)
    text = _some([f"{_some(list(map(str, keys)))}: {x}" for x, keys in alike])
    return f"{{{text}}}" if is_inner else text


def _tensor_text(values: Sequence[Value]) -> str:
    first = values[0]
    if any(x.dtype != first.dtype or _rank(x) != _rank(first) for x in values):
        return ""
    axes = zip(*(x.shape or () for x in values), strict=True)
    sizes = [f"{min(x)}…{max(x)}" if len(set(x)) > 1 else x[0] for x in axes]
    return f"{shape_text(None if first.shape is None else sizes)} {dtype_text(first.dtype)}"


def _sequence_text(texts: list[str]) -> str:
    if len(texts) > 1 and len(set(texts)) == 1:
        return f"[{len(texts):,} × {texts[0]}]"  # noqa: RUF001
    return f"[{_some(texts)}]"


def _some(texts: list[str]) -> str:
    if len(texts) > _MAX_MEMBERS:
        texts = [*texts[: _MAX_MEMBERS - 1], f"{len(texts) - _MAX_MEMBERS + 1:,} more"]
    return ", ".join(texts)


def _rank(value: Value) -> int | None:
    return None if value.shape is None else len(value.shape)
