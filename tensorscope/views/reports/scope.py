"""The report of a scope: where its model is, what it is made of and what is hooked."""

import itertools
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tensorscope.hooks.runner import Hook
from tensorscope.loading.placement import state_of
from tensorscope.loading.sources import Loaded
from tensorscope.record.graph import Structure
from tensorscope.record.notation import bytes_text, counted, dtype_text, listed, shape_text
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.offloading import offloaded
from tensorscope.tracing.module_names import joined
from tensorscope.views.reports.parts import Table, cell, heading, html_only, row
from tensorscope.views.reports.tree import Element, Report

_MAX_ROWS = 300


def scope_report(setup: Setup) -> Report:
    name, facts = setup.loaded.name, scope_facts(setup.loaded)
    title = heading(f"Scope({', '.join([name, *facts])})", name, *facts)
    return Report(title, html_only(_contents(setup.loaded), map(_hook_line, setup.hooks)))


def hook_report(hook: Hook) -> Report:
    return Report(_hook_line(hook))


def scope_facts(loaded: Loaded) -> list[str]:
    if loaded.onnx is not None:
        return _file_facts(loaded, loaded.onnx.structure)
    if loaded.root is None:
        return ["function", *([f"inputs on {loaded.device}"] if loaded.device else [])]
    state = [tensor for tensor in state_of(loaded.root) if not is_lazy(tensor)]
    dtypes = sorted({dtype_text(x.dtype) for x in state if x.is_floating_point()})
    is_offloaded = bool(offloaded(loaded.root.modules()))
    facts = [
        counted(_count(loaded.root.parameters()), "parameter"),
        bytes_text(sum(x.numel() * x.element_size() for x in state)),
        listed(dtypes),
        listed(
            sorted({"offloaded" if is_offloaded and x.is_meta else str(x.device) for x in state})
        ),
        "train mode" if getattr(loaded.root, "training", False) else "eval mode",
        "a copy" if loaded.is_copy else "",
    ]
    return [fact for fact in facts if fact]


def hook_summary(hook: Hook) -> str:
    names = [name or "the model" for name in hook.target.names]
    action = "keeps" if hook.callback is None else "calls back with"
    action = action if hook.expectation is None else "checks"
    what = {"output": "output", "input": "input", "grad": "gradient"}[hook.on]
    matches = listed(names, most=4 if len(names) == 4 else 3)  # a name is as short as "1 more"
    return f"{action} the {what} of {matches or 'whatever it matches in a run'}"


def _hook_line(hook: Hook) -> Element:
    pattern = Element("code", selector := str(hook.target.selector), text=repr(selector))
    return Element("div", "Hook ", pattern, f" {hook_summary(hook)}.")


def _file_facts(loaded: Loaded, structure: Structure) -> list[str]:
    """From the file alone, which may have no code or weights to give."""
    levels = list(structure.with_subgraphs())
    stored = [tensor for level in levels for tensor in level.parameters]
    facts = [
        counted(sum(len(level.nodes) for level in levels), "node"),
        counted(sum(x.elements for x in stored if x.category == "parameter"), "parameter"),
        bytes_text(sum(x.bytes for x in stored)),
        structure.metadata.get("producer", ""),
        f"as {dtype_text(loaded.dtype)}" if loaded.dtype else "",
        str(loaded.device or "cpu"),
    ]
    return [fact for fact in facts if fact]


def _contents(loaded: Loaded) -> Iterator[Table]:
    if loaded.onnx is not None:
        headings, every_row = ["", "name", "dtype", "shape"], _ports(loaded.onnx.structure)
    else:
        root = nn.Module() if loaded.root is None else loaded.root
        headings = ["module", "type", "parameters.num"]
        every_row = _outline(root, "", _count(root.parameters()))
    rows: list[Element | str] = list(itertools.islice(every_row, _MAX_ROWS + 1))
    if len(rows) > _MAX_ROWS:
        rows[-1] = f"The rest are in scope.{'graph' if loaded.onnx else 'model'}."
    if rows:
        yield Table(headings, rows)


def _ports(structure: Structure) -> Iterator[Element]:
    made = (port for node in structure.nodes for port in node.outputs)
    ports = {port.name: port for port in (*structure.inputs, *made)}
    sides = {"input": structure.inputs, "output": [ports[name] for name in structure.outputs]}
    for side, port in ((side, port) for side, several in sides.items() for port in several):
        sizes = ["?" if size is None else size for size in port.shape or ()]
        shape = "" if port.shape is None else shape_text(sizes)
        yield row(cell(side, "muted"), port.name, port.dtype, shape)


def _outline(module: nn.Module, path: str, total: int) -> Iterator[Element]:
    """A row per submodule. A run of numbered ones that look alike is folded, under a glob."""
    for _, alike in itertools.groupby(module.named_children(), key=_structure):
        (name, child), *others = alike
        last, repeats = name, ""
        if others:
            last = "*"
            repeats = f" \N{MULTIPLICATION SIGN} {len(others) + 1} ({name} to {others[-1][0]})"
        shown, count = joined(path, last), _count(child.parameters())
        kind = getattr(child, "original_name", type(child).__name__)
        share = f"--share:{count / (total or 1):.1%}"
        yield row(
            cell([Element("span.muted", path and f"{path}."), last], title=shown),
            cell([kind, Element("span.muted", repeats)]),
            Element("td.num.share", f"{count:,}" if count else "", style=share),
        )
        yield from _outline(child, shown, total)


def _structure(named: tuple[str, nn.Module]) -> object:
    name, module = named
    if not name.isdigit():
        return name
    shapes = [None if is_lazy(x) else x.shape for x in module.parameters()]
    return [type(child) for child in module.modules()], shapes


def _count(parameters: Iterable[torch.Tensor]) -> int:
    return sum(x.numel() for x in parameters if not is_lazy(x))
