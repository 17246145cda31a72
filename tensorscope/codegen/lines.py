"""Lines of Python source: imports, comments, blocks and module classes."""

import ast
from collections.abc import Container, Iterable, Sequence

from tensorscope.record.notation import shortened

IMPORTS = {
    "itertools": "import itertools",
    "math": "import math",
    "torch": "import torch",
    "F": "import torch.nn.functional as F",
    "nn": "from torch import nn",
}
"""What any generated expression may use, by the name that each import defines."""

_INDENT = "    "


def names_in(code: str) -> set[str]:
    """Every plain name in some code."""
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def import_lines(names: Container[str], others: Iterable[str] = ()) -> list[str]:
    """Those of `IMPORTS` that define one of the names, and the other lines, sorted."""
    lines = {*others, *(line for name, line in IMPORTS.items() if name in names)}
    return sorted(lines, key=lambda line: (line.startswith("from"), line))


def comment(text: str, max_length: int = 200) -> str:
    """The user's text cannot end the line, and so cannot become code."""
    return "# " + "".join(x if x.isprintable() else "?" for x in shortened(text, max_length))


def docstring(text: str) -> str:
    """The user's text cannot end the string, and so cannot become code."""
    escaped = text.encode("unicode_escape").decode().replace('"', r"\"")
    return f'"""{escaped}"""'


def block(header: str, body: Iterable[str]) -> list[str]:
    """A compound statement. `header` has no colon."""
    return [f"{header}:", *(line and _INDENT + line for line in body)]


def method(name: str, parameters: Iterable[str], body: Iterable[str]) -> list[str]:
    return block(f"def {name}({', '.join(['self', *parameters])})", body)


def module_class(
    name: str, *methods: Sequence[str], base: str = "nn.Module", init: Sequence[str] = ()
) -> list[str]:
    """`init` has what `__init__` does after the base's. With none, the class has no `__init__`."""
    if init:
        methods = (method("__init__", [], ["super().__init__()", *init]), *methods)
    return block(f"class {name}({base})", [x for lines in methods for x in ("", *lines)][1:])


def source_file(*sections: Sequence[str]) -> str:
    """The sections that have lines, with two empty lines between them."""
    return "\n\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"
