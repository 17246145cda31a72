"""Prints the list of checks: python docs/generate_checks.py > docs/checks.md"""

import importlib
import inspect
import itertools
import pkgutil
import re
import textwrap
from collections.abc import Iterable, Iterator

from tensorscope import checks, training
from tensorscope.checks.catalog import CHECKS, Check
from tensorscope.checks.registry import EVERY_OP, RULES

INTRODUCTION = """\
# Checks

Each row of `trace.findings` or `watch.findings` has one of these codes in its `check` column.
A warning can be switched off with `scope.ignore(code, pattern)`; an error cannot.

`python docs/generate_checks.py > docs/checks.md` writes this page from the registry.
"""

# By the modules that define them. A module that is not listed is a family of its own.
FAMILIES = {
    "Any op": "catalog conditions placement in_place out_argument promotion sizes fitting",
    "Arithmetic and conversion": "arithmetic elementwise activations conversion filling reductions",
    "Shapes": "axes reshaping expanding splitting joining",
    "Matrix products": "matmul linear einsum distances",
    "Linear algebra": "linalg linalg_values",
    "Indexing": "indexing indices subscripts gathering index_rows masked_selection embedding"
    " sampling",
    "Layers": "layer_conditions convolution pooling padding resampling normalization recurrent"
    " folding",
    "Attention": "attention multi_head_attention",
    "Losses": "losses class_losses ctc",
    "NaN, inf and gradients": "numerics gradients failed_backward recomputation",
    "Silent bugs": "silent probing",
    "Training loops": "training",
    "ONNX files": "onnx_spec",
    "Memory, CUDA and checks in Python code": "crashes device_asserts",
}


def homes() -> dict[Check, str]:
    """The module that defines each check, as opposed to those that import it."""
    found = {}
    packages = (pkgutil.walk_packages(x.__path__, f"{x.__name__}.") for x in (checks, training))
    for entry in itertools.chain(*packages):
        source = inspect.getsource(importlib.import_module(entry.name))
        for code in re.findall(r'define\(\s*"([\w-]+)"', source):
            found[CHECKS[code]] = entry.name.removeprefix("tensorscope.").removeprefix("checks.")
    assert len(found) == len(CHECKS), "Some check's code is not a literal."
    return found


def families() -> dict[str, list[Check]]:
    titles = {name: title for title, names in FAMILIES.items() for name in names.split()}
    grouped: dict[str, list[Check]] = {title: [] for title in FAMILIES}
    home = homes()
    for check in sorted(home, key=lambda check: check.code):
        name = home[check].removeprefix("rules.").partition(".")[0]
        grouped.setdefault(titles.get(name, name.capitalize()), []).append(check)
    return grouped


def names(items: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{item}`" for item in sorted(items)) + ".", 100) + "\n"


def lines() -> Iterator[str]:
    yield INTRODUCTION
    for title, members in families().items():
        yield f"## {title}\n\n| Code | Severity | Description |\n| --- | --- | --- |"
        yield from (f"| `{x.code}` | {x.severity} | {x.description} |" for x in members)
        yield ""
    yield "## Ops that have rules\n\n`ts.check` takes these, and their in-place forms.\n"
    yield names(op for op in RULES if isinstance(op, str) and op != EVERY_OP)
    yield "In a trace, the argument checks of these `torch.nn` modules are explained too.\n"
    yield names(kind.__name__ for kind in RULES if isinstance(kind, type))


if __name__ == "__main__":
    print("\n".join(lines()), end="")
