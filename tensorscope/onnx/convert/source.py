"""Runs the passes, and writes the text of model.py."""

import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir
import torch
from ruff import find_ruff_bin  # type: ignore[import-untyped]

from tensorscope.codegen.function_source import IMPORTS, preamble
from tensorscope.codegen.names import Namespace
from tensorscope.onnx.convert.module_tree import ConvertedModule, ModuleMember
from tensorscope.onnx.convert.node_code import NodeCode, split_by_node
from tensorscope.onnx.convert.passes import devices, scope_moves
from tensorscope.onnx.convert.passes.classes import ModuleClass, classes_of
from tensorscope.onnx.convert.passes.inliner import inline, without_extra_brackets
from tensorscope.onnx.convert.passes.methods import method_name, outline
from tensorscope.onnx.convert.passes.module_placement import house
from tensorscope.onnx.convert.passes.name_hints import meanings_of
from tensorscope.onnx.convert.passes.unused_removal import prune
from tensorscope.onnx.convert.passes.variable_names import NamingContext
from tensorscope.onnx.convert.patterns.rewriter import rewrite
from tensorscope.onnx.convert.state_tensors import content
from tensorscope.onnx.lowering.printer import INDENT, body_lines, compiled, free_names
from tensorscope.onnx.lowering.program import CodeBlock, Program, SourceNode, Statement
from tensorscope.onnx.lowering.symbols import arguments, literal, with_names

WEIGHTS = "weights.safetensors"

_LOADING = {
    "Path": "from pathlib import Path",
    "load_model": "from safetensors.torch import load_model",
}
_RETURN = SourceNode("", (), "", "", 0, (), {})


@dataclass(frozen=True)
class Converted:
    source: str
    state: Mapping[str, torch.Tensor]
    """By their keys. Of tied weights only the first is here."""


def convert_model(model: ir.Model, title: str) -> Converted:
    """The code and the weights for a model that `read_model` returned."""
    program, anchor = rewrite(model)
    program = prune(devices.spare_sizes(program, anchor))
    free = free_names(program) | {*IMPORTS, *_LOADING, "Model"}
    values, inputs = dict(program.values), list(program.inputs.values())
    nodes = split_by_node(program)
    hints = meanings_of(nodes, program.inputs)
    scope_moves.sink_quantizers(nodes)
    scope_moves.hoist_shared(nodes)
    scope_moves.sink_sizes(nodes)
    scope_moves.settle_leaves(nodes, values)
    nodes = scope_moves.defer_sources(nodes)
    devices.spare_anchor(nodes, inputs, anchor)
    nodes.append(_returning(program))
    root = house(nodes, values)
    outline(root, nodes, inputs, values)

    above = preamble(free, program.functions)
    free |= {*above.imports, *above.definitions}
    classes = classes_of(root, Namespace(free))
    members = [member for module in root.walk() for member in module.tensors.values()]
    classes[-1].init += _finish(root, members)
    variables = NamingContext(free, hints, values, program.inputs)
    texts = [_class_text(each, variables) for each in classes]
    escaped = title.encode("unicode_escape").decode().replace('"', r"\"")
    docstring = f'"""Converted from {escaped}."""'
    imports = (IMPORTS | above.imports | _LOADING).values()
    source = "\n".join([docstring, "", *imports, *above.definitions.values(), *texts, ""])
    return Converted(_formatted(source), _state(members))


def _returning(program: Program) -> NodeCode:
    outputs = dict.fromkeys(program.outputs)
    reads = [value for value in outputs if value.kind == "variable"]
    attributes = [value for value in outputs if value.kind != "variable"]
    return NodeCode(
        [Statement((), literal(tuple(program.outputs)), _RETURN)], (), reads, [], attributes
    )


def _finish(root: ConvertedModule, members: Sequence[ModuleMember]) -> Iterator[str]:
    """The last lines of `Model.__init__`."""
    for member in members:
        if member.tied_to:
            yield f"{member.expression_in(root)} = {member.tied_to.expression_in(root)}"
    if any(map(_is_saved, members)):
        # What a registered operator builds as a field has its own state.
        has_fields = any(member.kind == "field" and member.source for member in members)
        options = ", strict=False" * has_fields
        yield f"load_model(self, Path(__file__).with_name({WEIGHTS!r}){options})"
    yield "self.eval()"


def _is_saved(member: ModuleMember) -> bool:
    return member.kind != "field" and not member.is_literal and not member.tied_to


def _state(members: Sequence[ModuleMember]) -> dict[str, torch.Tensor]:
    return {
        member.module.key + member.name: tensor.T.contiguous() if member.transposed else tensor
        for member in filter(_is_saved, members)
        if member.source and (tensor := content(member.source)) is not None
    }


def _class_text(each: ModuleClass, variables: NamingContext) -> str:
    lines = [f"class {each.name}({each.base}):"]
    if each.init != ["super().__init__()"]:
        lines.append(f"{INDENT}def __init__({', '.join(['self', *each.parameters])}):")
        lines += [INDENT * 2 + line for line in each.init]
    for index, method in enumerate(each.example.methods.values()):
        body = list(method.body)
        if method.results:
            body.append(Statement((), arguments(*method.results), _RETURN))
        body = inline(body, variables.hints, variables.values)
        names = variables.names(method.parameters, body, is_root=each.example.parent is None)
        parameters = ", ".join(["self", *(names[value.number] for value in method.parameters)])
        lines.append(f"{INDENT}def {method_name(index)}({parameters}):")
        lines += _statements(body, names)
    return "\n".join(lines)


def _statements(body: Sequence[Statement | CodeBlock], names: Mapping[int, str]) -> Iterator[str]:
    for line, origin in body_lines(body, 2):
        code = line.lstrip()
        indent, code = line.removesuffix(code), with_names(code, names)
        target, _, value = code.partition(" = ")
        if target != value:  # `x = x` starts a loop
            yield indent + "return " * (origin is _RETURN) + without_extra_brackets(code)


def _formatted(source: str) -> str:
    """Ruff also drops the imports that are not needed, and sorts the rest."""
    compiled(source, "model.py")
    for task in ["check", "--select=F401,I", "--fix-only"], ["format"]:
        command = [find_ruff_bin(), *task, "--isolated", "--no-cache", "--quiet", "-"]
        source = subprocess.check_output(command, input=source, encoding="utf-8")
    return source
