"""Cuts the program into the methods of its modules."""

import collections
from collections.abc import Sequence

from tensorscope.onnx.convert.module_tree import Member, Method, Module
from tensorscope.onnx.convert.node_code import Unit, split
from tensorscope.onnx.convert.passes.loops import roll
from tensorscope.onnx.convert.patterns.sizes import Size
from tensorscope.onnx.hierarchy.scheduling import runs
from tensorscope.onnx.lowering.printer import body_lines
from tensorscope.onnx.lowering.program import Block, Statement, respell, rewritten
from tensorscope.onnx.lowering.symbols import Value, arguments, mentioned, spell


def method_name(index: int) -> str:
    """A module whose calls differ has a method for each."""
    return f"forward_{index + 1}" if index else "forward"


def outline(
    root: Module,
    units: Sequence[Unit],
    inputs: Sequence[Value],
    values: dict[int, Value],
) -> None:
    """Give every module that is called its methods. The last unit is the root's `return`."""
    _Outliner(root, units, values).method(root, units, 0, inputs)


class _Outliner:
    def __init__(self, root: Module, units: Sequence[Unit], values: dict[int, Value]) -> None:
        self._root, self._values = root, values
        self._readers = collections.Counter(value for unit in units for value in unit.reads)

    def method(
        self,
        module: Module,
        units: Sequence[Unit],
        depth: int,
        inputs: Sequence[Value] | None = None,
    ) -> tuple[str, Method]:
        body: list[Statement | Block] = []
        makers = {value: unit for unit in units for value in unit.writes}
        calls = (unit.scope[depth] if len(unit.scope) > depth else unit for unit in units)
        needs = ([makers[value] for value in unit.reads if value in makers] for unit in units)
        for run in runs(units, calls, needs):
            body += self._call(run, depth) if len(run[0].scope) > depth else run[0].body
        reads = collections.Counter(value for unit in units for value in unit.reads)
        results = [value for value in makers if reads[value] < self._readers[value]]
        if inputs is None:
            members = dict.fromkeys(x for unit in units for x in unit.attributes)
            foreign = [x for x in members if isinstance(x, Member) and not x.seen_from(module)]
            given = [value for value in reads if value not in makers]
            inputs = sorted([*given, *foreign], key=lambda value: isinstance(value, Size))
        body, is_chain = roll(module, body, inputs, results, self._values)
        method = Method(inputs, self._spelled(body, module), results, is_chain)
        text = _text(method)
        module.methods.setdefault(text, method)
        return method_name(list(module.methods).index(text)), method

    def _call(self, run: Sequence[Unit], depth: int) -> list[Statement]:
        child = self._root.at(split(run[0].scope[depth].module))
        name, method = self.method(child, run, depth + 1)
        member = Member(child.name, "field", module=child)
        self._values[member.number] = member
        callee = member if name == "forward" else f"{member}.{name}"
        expression = f"{callee}({arguments(*method.parameters)})"
        return [Statement(tuple(method.results), expression, run[0].body[0].origin)]

    def _spelled(self, body: list[Statement | Block], module: Module) -> list[Statement | Block]:
        """With the members inside `module` as `self.…`, so that only variables remain."""

        def change(text: str) -> str:
            members = (x for n in mentioned(text) if isinstance(x := self._values[n], Member))
            return respell(text, {x.number: x.seen_from(module) or str(x) for x in members})

        return rewritten(body, change)


def _text(method: Method) -> str:
    """Equal for two methods that differ only in their variables."""
    lines = (line for line, _ in body_lines(method.body, 0))
    text = "\n".join([arguments(*method.parameters), *lines, arguments(*method.results)])
    return spell(text, {n: f"\0{i}\0" for i, n in enumerate(dict.fromkeys(mentioned(text)))})
