"""Writes src/protocol.ts from the kernel's annotations: `python extension/generate_protocol.py`."""

import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NotRequired, get_args, get_origin, get_type_hints

from tensorscope.graph.explorer import QUESTIONS
from tensorscope.jupyter import protocol, staleness

TARGET = Path(__file__).parent / "src/protocol.ts"
_HEADER = "// Written by `python extension/generate_protocol.py`. Change the Python, not this file."
_SCALARS = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    None: "null",
    types.NoneType: "null",
    bytes: "Uint8Array",
    object: "unknown",
}


class Declarations:
    """Spells Python's types in TypeScript, and declares each TypedDict and NamedTuple once."""

    def __init__(self) -> None:
        self.classes: dict[str, type] = {}
        self.texts: dict[str, str] = {}

    def spell(self, hint: Any) -> str:
        origin, arguments = get_origin(hint), get_args(hint)
        if origin is Literal:
            return " | ".join(map(json.dumps, arguments))
        if origin in (typing.Union, types.UnionType):
            return " | ".join(dict.fromkeys(map(self.spell, arguments)))
        if origin in (list, Sequence) or (origin is tuple and arguments[-1] is ...):
            item = self.spell(arguments[0])
            return f"({item})[]" if " | " in item else f"{item}[]"
        if origin is tuple:
            return f"[{', '.join(map(self.spell, arguments))}]"
        if origin in (dict, Mapping):
            record = f"Record<{', '.join(map(self.spell, arguments))}>"
            return f"Partial<{record}>" if get_origin(arguments[0]) is Literal else record
        if hint in _SCALARS:
            return _SCALARS[hint]
        if typing.is_typeddict(hint) or hasattr(hint, "_fields"):
            return self._declare(hint)
        raise TypeError(f"{hint!r} is not JSON of a known form. Use a TypedDict or a NamedTuple.")

    def request(self, function: Callable[..., object]) -> str:
        """Its first parameter is the kernel's own."""
        hints, (_, *parameters) = get_type_hints(function), _parameters(function)
        fields = "; ".join(
            f"{x.name}{'' if x.default is x.empty else '?'}: {self.spell(hints[x.name])}"
            for x in parameters
        )
        params = f"{{ {fields} }}" if fields else "Record<string, never>"
        return f"{{ params: {params}; result: {self.spell(hints['return'])} }}"

    def _declare(self, kind: type) -> str:
        name = kind.__name__
        if name in self.classes:
            if (other := self.classes[name]) is not kind:
                raise TypeError(f"{other.__module__} and {kind.__module__} both have a {name}.")
            return name
        self.classes[name] = kind
        fields = [
            f"{key}?: {self.spell(get_args(x)[0])}"
            if get_origin(x) is NotRequired
            else f"{key}: {self.spell(x)}"
            for key, x in get_type_hints(kind, include_extras=True).items()
        ]
        self.texts[name] = _comment(kind) + (
            _interface(name, fields)
            if typing.is_typeddict(kind)
            else f"export type {name} = [{', '.join(fields)}];"
        )
        return name


def _parameters(function: Callable[..., object]) -> list[inspect.Parameter]:
    return list(inspect.signature(function).parameters.values())


def _interface(name: str, fields: Sequence[str]) -> str:
    return "\n".join([f"export interface {name} {{", *(f"  {x};" for x in fields), "}"])


def _comment(documented: Any, then: str = "\n") -> str:
    text = " ".join((documented.__doc__ or "").split()).replace("*/", "* /")
    return f"/** {text} */{then}" if text else ""


def typescript() -> str:
    """The text of the whole file."""
    known = Declarations()
    state = [
        f"{_comment(x, chr(10) + '  ')}{key}: {known.spell(get_type_hints(x)['return'])}"
        for key, x in protocol.STATE.items()
    ]
    requests = [f'"{name}": {known.request(x)}' for name, x in protocol.REQUESTS.items()]
    questions = [f"{x.__name__}: {known.request(x)}" for x in QUESTIONS]
    absent = known.spell(protocol.Failed | protocol.Frozen)
    others = known.spell(protocol.Started | protocol.Reply)
    parts = [
        _HEADER,
        f"export const PROTOCOL = {protocol.PROTOCOL};",
        f"export const CHECKING = {json.dumps(staleness.CHECKING)};",
        f"export type Message = {{ state: State | {absent} }} | {others};",
        _interface("State", ["protocol: number", *state]),
        _interface("Requests", requests),
        _interface("GraphRequests", questions),
        *(text for _, text in sorted(known.texts.items())),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    TARGET.write_text(typescript(), encoding="utf-8")
