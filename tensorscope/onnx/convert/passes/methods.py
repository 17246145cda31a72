"""Splits the program into the methods of its modules."""

import collections
from collections.abc import Sequence

from tensorscope.onnx.convert.conversion import Conversion
from tensorscope.onnx.convert.loops import roll_loops
from tensorscope.onnx.convert.module_tree import ConvertedModule, Method, ModuleMember, method_name
from tensorscope.onnx.convert.node_code import NodeCode, split
from tensorscope.onnx.convert.patterns.sizes import SizeVariable
from tensorscope.onnx.hierarchy.scheduling import runs
from tensorscope.onnx.lowering.printer import body_lines
from tensorscope.onnx.lowering.program import CodeBlock, Statement, replace_symbols, rewritten
from tensorscope.onnx.lowering.symbols import Symbol, arguments, mentioned, with_names


def split_into_methods(conversion: Conversion) -> None:
    """Give every module that is called its methods. The last node is the root's `return`."""
    root, nodes, inputs = conversion.root, conversion.nodes, conversion.program.inputs.values()
    _MethodBuilder(root, nodes, conversion.values).method(root, nodes, 0, list(inputs))


class _MethodBuilder:
    def __init__(
        self, root: ConvertedModule, nodes: Sequence[NodeCode], values: dict[int, Symbol]
    ) -> None:
        self._root, self._values = root, values
        self._readers = collections.Counter(value for node in nodes for value in node.reads)

    def method(
        self,
        module: ConvertedModule,
        nodes: Sequence[NodeCode],
        depth: int,
        inputs: Sequence[Symbol] | None = None,
    ) -> tuple[str, Method]:
        body: list[Statement | CodeBlock] = []
        makers = {value: node for node in nodes for value in node.writes}
        calls = (node.scope[depth] if len(node.scope) > depth else node for node in nodes)
        needs = ([makers[value] for value in node.reads if value in makers] for node in nodes)
        for run in runs(nodes, calls, needs):
            body += self._call(run, depth) if len(run[0].scope) > depth else run[0].body
        reads = collections.Counter(value for node in nodes for value in node.reads)
        results = [value for value in makers if reads[value] < self._readers[value]]
        if inputs is None:
            members = dict.fromkeys(x for node in nodes for x in node.attributes)
            foreign = [
                x for x in members if isinstance(x, ModuleMember) and not x.expression_in(module)
            ]
            given = [value for value in reads if value not in makers]
            inputs = sorted([*given, *foreign], key=lambda value: isinstance(value, SizeVariable))
        body, is_chain = roll_loops(module, body, inputs, results, self._values)
        method = Method(inputs, self._with_self(body, module), results, is_chain)
        text = _text(method)
        module.methods.setdefault(text, method)
        return method_name(list(module.methods).index(text)), method

    def _call(self, run: Sequence[NodeCode], depth: int) -> list[Statement]:
        child = self._root.at(split(run[0].scope[depth].module))
        name, method = self.method(child, run, depth + 1)
        member = ModuleMember(child.name, "field", module=child)
        self._values[member.number] = member
        callee = member if name == "forward" else f"{member}.{name}"
        expression = f"{callee}({arguments(*method.parameters)})"
        return [Statement(tuple(method.results), expression, run[0].body[0].origin)]

    def _with_self(
        self, body: list[Statement | CodeBlock], module: ConvertedModule
    ) -> list[Statement | CodeBlock]:
        """With the members inside `module` as `self.…`, so that only variables remain."""

        def change(text: str) -> str:
            members = (x for n in mentioned(text) if isinstance(x := self._values[n], ModuleMember))
            return replace_symbols(
                text, {x.number: x.expression_in(module) or str(x) for x in members}
            )

        return rewritten(body, change)


def _text(method: Method) -> str:
    """Equal for two methods that differ only in their variables."""
    lines = body_lines(method.body)
    text = "\n".join([arguments(*method.parameters), *lines, arguments(*method.results)])
    return with_names(text, {n: f"\0{i}\0" for i, n in enumerate(dict.fromkeys(mentioned(text)))})
