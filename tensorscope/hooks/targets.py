"""Checks a pattern against a model before the run, and says afterwards why it never fired."""

from collections.abc import Collection, Iterable

import torch
from torch import nn

from tensorscope.errors import UsageError
from tensorscope.hooks.nodes import node_points
from tensorscope.hooks.patterns import Pattern, Selector, near_names
from tensorscope.hooks.taps import possible_taps
from tensorscope.record.notation import listed
from tensorscope.record.steps import Record


class PatternTarget:
    """The modules, ops, taps and nodes that some patterns select in one model."""

    def __init__(
        self,
        patterns: str | Iterable[str],
        exclude: str | Iterable[str] | None,
        root: nn.Module | None,
        seen: Collection[str] = (),
    ) -> None:
        """`seen` are names that earlier runs met, such as those of modules outside the root."""
        modules = dict(root.named_modules(remove_duplicate=False)) if root is not None else {}
        self.selector = Selector(patterns, exclude, modules)
        # A shared module runs under its first name, but the user may know it by another.
        self._aliases: dict[str, str] = {}
        first_names: dict[int, str] = {}
        for name, module in modules.items():
            first = first_names.setdefault(id(module), name)
            if self.selector.matches("module", name):
                self._aliases.setdefault(first, name)
        self.names = dict.fromkeys(self._aliases.values())
        self._matched: dict[tuple[str, str], str | None] = {}
        nodes = node_points(root)
        self.nodes = [name for name in nodes if self.name_for("node", name) is not None]
        if root is not None:
            self._verify(modules, nodes, seen)

    def name_for(self, kind: str, name: str) -> str | None:
        """What to call this point, or None if it is not selected."""
        key = (kind, name)
        if key not in self._matched:
            shown = self._aliases.get(name) if kind == "module" else None
            if shown is None and self.selector.matches(kind, name):
                shown = name
            self._matched[key] = shown
            if shown is not None:
                self.names[shown] = None
        return self._matched[key]

    def selects_inside(self, path: str, module: nn.Module) -> bool:
        inside = (name for name, child in module.named_modules(prefix=path) if child is not module)
        return any(self.name_for("module", name) is not None for name in inside)

    def why_silent(self, record: Record, taps: Iterable[str]) -> str:
        """The end of a sentence that begins with the pattern."""
        if self._aliases:
            return (
                f"matches {listed(map(repr, self._aliases.values()), most=3)}, which did not run "
                "or gave no tensor. A ModuleList is never called: match its members."
            )
        if self.nodes:
            return f"matches the node {self.nodes[0]!r}, which did not run or gave no tensor."
        pattern = self.selector.patterns[0]
        names = [*taps]
        if pattern.reaches_ops:
            names += {f"{step.module}:{step.op}": None for step in record.steps}
        else:
            names += {call.path: None for call in record.calls}
        return f"matched nothing in this run.{near_names(pattern, names)}"

    def _verify(
        self, modules: dict[str, nn.Module], nodes: Collection[str], seen: Collection[str]
    ) -> None:
        later = False
        for pattern in self.selector.patterns:
            if any(map(pattern.fits, modules)) or any(pattern.matches("node", x) for x in nodes):
                continue
            if not (pattern.reaches_ops or _may_match_later(pattern, modules.values(), seen)):
                near = near_names(pattern, [*modules, *(x.partition(":")[2] for x in nodes)])
                raise UsageError(
                    f"No module {'or node ' if nodes else ''}matches {pattern.text!r}.{near} "
                    f"For an op or a tap, write '*:{pattern.text.rpartition('.')[2]}'."
                )
            later = True
        if later or self.nodes:
            return
        if not self._aliases:
            raise UsageError(f"Everything that matches {str(self.selector)!r} is excluded.")
        scripted = torch.jit.ScriptModule
        parents = (modules[name.rpartition(".")[0]] if name else None for name in self._aliases)
        if all(isinstance(parent, scripted) for parent in parents):
            raise UsageError(
                f"{str(self.selector)!r} matches only modules inside TorchScript, whose calls "
                "cannot be seen. Hook its aten ops instead, as in '*:addmm'."
            )


def _may_match_later(pattern: Pattern, modules: Iterable[nn.Module], seen: Collection[str]) -> bool:
    if any(pattern.matches("tap" if ":" in name else "module", name) for name in seen):
        return True
    # A piece of an f-string, such as the `q_` of f"q_{layer}", ends in punctuation.
    return any(
        pattern.fits(text)
        or (text[-1] in "_.-/" and len(text) > 1 and pattern.text.startswith(text))
        for text in possible_taps(modules)
    )
