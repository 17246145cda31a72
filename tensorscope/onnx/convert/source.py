"""A finished conversion as the text of model.py and the tensors that it loads."""

import ast
from collections.abc import Iterator

import torch

from tensorscope.codegen.compiling import formatted
from tensorscope.codegen.lines import docstring, method, module_class, source_file
from tensorscope.codegen.output_folder import GeneratedFiles
from tensorscope.onnx.convert.conversion import RETURN, Conversion
from tensorscope.onnx.convert.module_tree import ConvertedModule, Method, ModuleClass, method_name
from tensorscope.onnx.convert.state_tensors import content
from tensorscope.onnx.lowering.printer import body_lines
from tensorscope.onnx.lowering.program import walk
from tensorscope.onnx.lowering.symbols import with_names


def files_of(conversion: Conversion, title: str) -> GeneratedFiles:
    above = conversion.preamble
    source = source_file(
        [docstring(f"Converted from {title}."), "", *above.imports.values()],
        [*above.definitions.values()],
        *map(_class_lines, conversion.classes),
    )
    return GeneratedFiles(formatted(source), _state_dict(conversion.root))


def _state_dict(root: ConvertedModule) -> dict[str, torch.Tensor]:
    return {
        member.module.key + member.name: tensor.T.contiguous() if member.transposed else tensor
        for member in root.all_tensors()
        if member.is_saved and member.source and (tensor := content(member.source)) is not None
    }


def _class_lines(each: ModuleClass) -> list[str]:
    methods = [
        method(method_name(index), (x.names[value.number] for value in x.parameters), _body(x))
        for index, x in enumerate(each.methods)
    ]
    if each.init != ["super().__init__()"]:
        methods.insert(0, method("__init__", each.parameters, each.init))
    return module_class(each.name, *methods, base=each.base)


def _body(each: Method) -> Iterator[str]:
    for line, statement in zip(body_lines(each.body), walk(each.body), strict=True):
        code = line.lstrip()
        indent, code = line.removesuffix(code), with_names(code, each.names)
        target, _, value = code.partition(" = ")
        if target != value:  # `x = x` starts a loop
            yield indent + "return " * (statement.origin is RETURN) + _without_extra_brackets(code)


def _without_extra_brackets(line: str) -> str:
    """A line of Python without the brackets that inlining added and that are not needed."""
    if line.endswith(":"):
        return line
    (statement,) = ast.parse(line).body
    text = ast.unparse(statement)
    if (
        isinstance(statement, ast.Expr | ast.Assign)
        and len(getattr(statement.value, "elts", ())) > 1
    ):
        value = ast.unparse(statement.value)
        if isinstance(statement.value, ast.Tuple):
            return text.removesuffix(value) + value[1:-1]
    return text
