"""Which function writes the code for which operator, and for which of its versions."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx.defs

OLDEST = 7
REVIEWED = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}
"""The opsets that the functions in ops/ were checked against. Later versions are refused."""

_Writer = TypeVar("_Writer", bound=Callable[..., Any])


@dataclass(frozen=True)
class Operator:
    """A registered function and the opsets that it is right for."""

    write: Callable[..., Any]
    since: int
    until: int | None

    def covers(self, domain: str, op_type: str, opset: int) -> bool:
        """Whether the operator means at `opset` what it means somewhere in this range."""
        schema = find_schema(domain, op_type, opset)
        if self.until is not None and (schema.since_version if schema else opset) > self.until:
            return False
        oldest = find_schema(domain, op_type, self.since)
        return opset >= (oldest.since_version if oldest else self.since)


_operators: dict[tuple[str, str], list[Operator]] = {}


def operator(
    *op_types: str, domain: str = "", since: int | None = None, until: int | None = None
) -> Callable[[_Writer], _Writer]:
    """Register a function that writes an operator. `ts.operator` has the contract."""
    domain = canonical(domain)
    first = since or (1 if domain else OLDEST)

    def register(write: _Writer) -> _Writer:
        for op_type in op_types:
            entry = Operator(write, first, until or REVIEWED.get(domain))
            entries = _operators.setdefault((domain, op_type), [])
            entries.insert(0, entry)
            entries.sort(key=lambda x: _is_builtin(x.write))
        return write

    return register


def registered() -> dict[tuple[str, str], list[Operator]]:
    """The functions for each (domain, operator), the user's first and the latest first."""
    return _operators


def find_operator(domain: str, op_type: str, opset: int) -> Operator | None:
    """The latest function that is right for this version."""
    candidates = registered().get((domain, op_type), [])
    return next((x for x in candidates if x.covers(domain, op_type, opset)), None)


def is_standard(domain: str, op_type: str, opset: int) -> bool:
    """Whether the operator means what the standard says, which a user's function need not."""
    found = None if domain else find_operator(domain, op_type, opset)
    return found is not None and _is_builtin(found.write)


def _is_builtin(write: Callable[..., Any]) -> bool:
    return write.__module__.startswith("tensorscope.onnx.ops.")


def canonical(domain: str) -> str:
    """The standard domain has two names."""
    return "" if domain == "ai.onnx" else domain


def opset_of(domain: str, imports: Mapping[str, int]) -> int:
    """The version of a canonical domain, under whichever name it was imported."""
    return imports.get(domain) or imports.get(domain or "ai.onnx", 1)


@functools.lru_cache(maxsize=4096)
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    """The standard's definition that is in force at `opset`, if there is one."""
    if not onnx.defs.has(op_type, opset, domain):
        return None
    return onnx.defs.get_schema(op_type, opset, domain)
