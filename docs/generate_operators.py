"""Prints the table of ONNX operators: python docs/generate_operators.py > docs/operators.md"""

import itertools
from collections.abc import Iterator
from typing import Any

import onnx.defs

from tensorscope.onnx.lowering.registry import OLDEST, REVIEWED, find_schema, registered
from tensorscope.onnx.ops.catalog import load_operators

INTRODUCTION = f"""\
# ONNX operators

These are the operators that `ts.load` and `ts.convert` write as PyTorch, from opset {OLDEST} to
{REVIEWED[""]}. An *expanded* one is written as the operators by which the standard defines it.

A model with anything else is refused when it is first run, with one error that lists each operator
and its nodes. So is a rare variant of a supported operator. Its graph can still be drawn.

- PyTorch has no tensors of strings and no maps, so no operator takes them.
- A sequence is a Python list, and an optional is its element or `None`.
- Integers of under 8 bits are held in `int8` or `uint8`, and such floats in `float32`.
- Random operators ignore their `seed` attribute. Use `torch.manual_seed`.

`python docs/generate_operators.py > docs/operators.md` writes this page from the registry.
"""


def support(domain: str, name: str, opset: int) -> str | None:
    """What to say after an opset's number, or None if the operator is refused at it."""
    schema: Any = find_schema(domain, name, opset)
    if schema is None and onnx.defs.has(name, domain):
        return None
    if any(entry.covers(domain, name, opset) for entry in registered().get((domain, name), ())):
        return ""
    is_function = schema and (schema.has_function or schema.has_context_dependent_function)
    return " (expanded)" if is_function else None


def opsets(domain: str, name: str) -> str:
    every = range(1 if domain else OLDEST, REVIEWED.get(domain, 1) + 1)
    spans = []
    for note, run in itertools.groupby(every, lambda opset: support(domain, name, opset)):
        first, *later = run
        if note is not None:
            spans.append(f"{first} to {later[-1]}{note}" if later else f"{first}{note}")
    return ", ".join(spans)


def lines() -> Iterator[str]:
    load_operators()
    yield INTRODUCTION
    standard = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    known = {(domain, name) for domain, name in standard if domain in REVIEWED} | {*registered()}
    for domain, members in itertools.groupby(sorted(known), lambda key: key[0]):
        table = {name: opsets(domain, name) for _, name in members}
        yield f"## {domain or 'ai.onnx'}\n\n| Operator | Opsets |\n| --- | --- |"
        yield from (f"| `{name}` | {spans} |" for name, spans in table.items() if spans)
        if missing := [f"`{name}`" for name, spans in table.items() if not spans]:
            yield f"\nNot supported: {', '.join(missing)}."
        yield ""


if __name__ == "__main__":
    print("\n".join(lines()), end="")
