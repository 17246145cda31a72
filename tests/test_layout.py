"""Rules of the source's layout that neither ruff nor import-linter can state."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest
import torch

SOURCE = Path(__file__).parents[1] / "tensorscope"


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


_MODULE = torch.nn.Linear(1, 1)
_PRIVATE_MEMBERS = {
    name
    for owner in (torch.Tensor, _MODULE, torch.optim.SGD(_MODULE.parameters()))
    for name in dir(owner)
    if is_private(name)
}


def import_cycle(graph):
    """The modules of one cycle, each importing the next, or an empty list."""
    importers = {name: graph.find_modules_that_directly_import(name) for name in graph.modules}
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def private_torch_uses(source):
    """The line and the name of each private import, attribute path or member named in a string.

    Ruff's SLF001 finds the rest, which are attributes of objects, such as `tensor._version`.
    """
    nodes, imported, uses = list(ast.walk(ast.parse(source))), {}, set()
    for node in (x for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            imported[alias.asname or alias.name.partition(".")[0]] = prefix + alias.name
            uses.add((node.lineno, prefix + alias.name))
    for node in (x for x in nodes if isinstance(x, ast.Attribute) and is_private(x.attr)):
        root, _, rest = ast.unparse(node).partition(".")
        uses.add((node.lineno, f"{imported.get(root, '')}.{rest}"))
    paths = {x for x in uses if x[1].startswith("torch.") and any(map(is_private, x[1].split(".")))}
    strings = {(x.lineno, x.value) for x in nodes if isinstance(x, ast.Constant)}
    return sorted(paths | {x for x in strings if x[1] in _PRIVATE_MEMBERS})


def test_no_files_import_each_other_in_a_cycle():
    """Imports inside functions and under `TYPE_CHECKING` count."""
    graph = grimp.build_graph("tensorscope", cache_dir=None)
    assert import_cycle(graph) == []
    graph.add_import(importer="tensorscope.api.live", imported="tensorscope.jupyter.widget")
    assert "tensorscope.api.live" in import_cycle(graph)


def test_private_torch_apis_are_used_only_in_torch_compat():
    uses = [
        f"{file.relative_to(SOURCE)}:{line}: {name}"
        for file in SOURCE.rglob("*.py")
        if not file.is_relative_to(SOURCE / "torch_compat")
        for line, name in private_torch_uses(file.read_text(encoding="utf-8"))
    ]
    assert uses == []


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("import torch._dynamo", ["torch._dynamo"]),
        ("from torch.utils import _pytree as tree", ["torch.utils._pytree"]),
        ("from torch._C import Graph", ["torch._C.Graph"]),
        ("import torch\ntorch._C.Graph", ["torch._C"]),
        ("from torch import autograd as a\na._sequence()", ["torch.autograd._sequence"]),
        ("getattr(x, '_version')", ["_version"]),
        ("vars(module)['_buffers']", ["_buffers"]),
        ("import torch, sys\ntorch.__version__, sys._getframe(), self._buffers", []),
    ],
)
def test_what_counts_as_a_private_torch_api(source, names):
    assert [name for _, name in private_torch_uses(source)] == names
