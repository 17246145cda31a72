"""A loaded model as HTML: where it is, what it is made of and what is hooked."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from tensorscope.hooks.runner import Hook
from tensorscope.loading.placement import state_of
from tensorscope.loading.sources import Loaded
from tensorscope.record.graph import Structure
from tensorscope.record.notation import bytes_text, counted, dtype_text, listed, shape_text
from tensorscope.tracing.module_names import joined
from tensorscope.views.markup import Html, grid, heading, page, tag

_MAX_ROWS = 300


def scope_facts(loaded: Loaded) -> list[str]:
    if loaded.onnx is not None:
        return _file_facts(loaded, loaded.onnx.structure)
    if loaded.root is None:
        return ["function", *([f"inputs on {loaded.device}"] if loaded.device else [])]
    state = [tensor for tensor in state_of(loaded.root) if not is_lazy(tensor)]
    dtypes = sorted({dtype_text(x.dtype) for x in state if x.is_floating_point()})
    facts = [
        counted(_count(loaded.root.parameters()), "parameter"),
        bytes_text(sum(x.numel() * x.element_size() for x in state)),
        listed(dtypes),
        listed(sorted({str(x.device) for x in state})),
        "train mode" if getattr(loaded.root, "training", False) else "eval mode",
        "a copy" if loaded.is_copy else "",
    ]
    return [fact for fact in facts if fact]


def scope_html(loaded: Loaded, hooks: Sequence[Hook]) -> str:
    if loaded.onnx is not None:
        columns, every_row = ["", "name", "dtype", "shape"], _ports(loaded.onnx.structure)
    else:
        root = nn.Module() if loaded.root is None else loaded.root
        columns = ["module", "type", "parameters.num"]
        every_row = _outline(root, "", _count(root.parameters()))
    rows = list(itertools.islice(every_row, _MAX_ROWS + 1))
    if len(rows) > _MAX_ROWS:
        rest = f"The rest are in scope.{'graph' if loaded.onnx else 'model'}."
        rows[-1] = tag("tr", tag("td.muted", rest, colspan=len(columns)))
    return page(
        heading(loaded.name, *scope_facts(loaded)),
        tag("div.scroll.tall.snug", grid("rows", columns, rows), tabindex=0) if rows else None,
        (hook_line(hook) for hook in hooks),
    )


def hook_summary(hook: Hook) -> str:
    names = [name or "the model" for name in hook.target.names]
    action = "keeps" if hook.callback is None else "calls back with"
    action = action if hook.expectation is None else "checks"
    what = {"output": "output", "input": "input", "grad": "gradient"}[hook.on]
    matches = listed(names, most=4 if len(names) == 4 else 3)  # a name is as short as "1 more"
    return f"{action} the {what} of {matches or 'whatever it matches in a run'}"


def hook_line(hook: Hook) -> Html:
    return tag("div", "Hook ", tag("code", str(hook.target.selector)), " ", hook_summary(hook), ".")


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


def _ports(structure: Structure) -> Iterator[Html]:
    made = (port for node in structure.nodes for port in node.outputs)
    ports = {port.name: port for port in (*structure.inputs, *made)}
    sides = {"input": structure.inputs, "output": [ports[name] for name in structure.outputs]}
    for side, port in ((side, port) for side, several in sides.items() for port in several):
        sizes = ["?" if size is None else size for size in port.shape or ()]
        shape = "" if port.shape is None else shape_text(sizes)
        yield tag(
            "tr", tag("td.muted", side), (tag("td", x) for x in (port.name, port.dtype, shape))
        )


def _outline(module: nn.Module, path: str, total: int) -> Iterator[Html]:
    """A row per submodule. A run of numbered ones that look alike is folded, under a glob."""
    for _, alike in itertools.groupby(module.named_children(), key=_structure):
        (name, child), *others = alike
        last = "*" if others else name
        shown = joined(path, last)
        kind = getattr(child, "original_name", type(child).__name__)
        repeats = (
            f" \N{MULTIPLICATION SIGN} {len(others) + 1} ({name} to {others[-1][0]})"
            if others
            else ""
        )
        count = _count(child.parameters())
        yield tag(
            "tr",
            tag("td", tag("span.muted", f"{path}.") if path else None, last, title=shown),
            tag("td", kind, tag("span.muted", repeats)),
            tag("td.num.share", f"{count:,}", style=f"--share:{count / total:.1%}")
            if count
            else tag("td"),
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
