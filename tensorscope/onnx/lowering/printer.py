"""A `Program` as the text of one flat module."""

import ast
import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType

from torch import nn

from tensorscope.codegen.function_source import names_in, preamble
from tensorscope.codegen.names import Namespace
from tensorscope.errors import LoadError
from tensorscope.onnx.lowering.program import CodeBlock, Program, SourceNode, Statement, walk
from tensorscope.onnx.lowering.symbols import Symbol, arguments, literal, with_names
from tensorscope.onnx.reader.weights import torch_dtype

INDENT = "    "


@dataclass(frozen=True)
class ModelListing:
    """Generated source, and what its lines and names stand for."""

    source: str
    origins: Mapping[int, SourceNode]
    """By line number, from 1."""
    inputs: Mapping[str, str]
    """The parameter of `forward` for each input's name in the file."""
    weights: Mapping[str, Symbol]
    """By their key in the state dict."""


def print_program(program: Program) -> ModelListing:
    """Write `class Model`. Its weights are on the meta device, to be assigned."""
    attributes = program.attributes()
    mentions = free_names(program) | {"torch", "nn"}
    above = preamble(mentions, program.functions)
    variables = Namespace([*mentions, *above.imports, *above.definitions])
    members = Namespace([*dir(nn.Module()), "forward"])
    keys = {value: members.claim(value.hint) for value in attributes}
    names = {value.number: f"self.{key}" for value, key in keys.items()}
    locals_ = list(program.inputs.values())
    for statement in walk(program.body):
        locals_ += (
            statement.targets if isinstance(statement, Statement) else program.reads(statement)
        )
    for value in locals_:
        if value.number not in names:
            names[value.number] = variables.claim(value.hint)

    imports = sorted(above.imports.values(), key=lambda line: (line.startswith("from"), line))
    head = "\n\n\n".join(
        ["\n".join(imports), *above.definitions.values(), "class Model(nn.Module):"]
    )
    lines = head.split("\n")
    if attributes:
        lines += [*(INDENT + with_names(line, names) for line in _constructor(attributes)), ""]
    parameters = ", ".join(["self", *(names[v.number] for v in program.inputs.values())])
    lines.append(f"{INDENT}def forward({parameters}):")
    origins = {}
    for line, origin in body_lines(program.body, 2):
        lines.append(with_names(line, names))
        origins[len(lines)] = origin
    lines.append(with_names(f"{INDENT * 2}return {literal(tuple(program.outputs))}\n", names))
    inputs = {name: names[value.number] for name, value in program.inputs.items()}
    weights = {key: value for value, key in keys.items() if value.tensor is not None}
    return ModelListing("\n".join(lines), origins, inputs, weights)


def body_lines(
    body: Sequence[Statement | CodeBlock], depth: int
) -> Iterator[tuple[str, SourceNode]]:
    """Each line with its origin, indented, its values not yet spelled."""
    for statement in body:
        if isinstance(statement, CodeBlock):
            yield f"{INDENT * depth}{statement.expression}:", statement.origin
            yield from body_lines(statement.body, depth + 1)
            continue
        targets = arguments(*statement.targets)
        if statement.unpacks and len(statement.targets) == 1:
            targets = literal(statement.targets)
        line = f"{targets} = {statement.expression}" if targets else statement.expression
        yield INDENT * depth + line, statement.origin


def free_names(program: Program) -> set[str]:
    """The names that expressions use besides values. No variable may hide one."""
    any_name: dict[int, str] = collections.defaultdict(lambda: "self")
    texts = {
        with_names(
            s.expression + (": pass" if isinstance(s, CodeBlock) else ""), any_name
        ): s.origin.op_type
        for s in walk(program.body)
        if s.expression != "else"
    }
    texts |= {value.constructor: value.hint for value in program.attributes() if value.constructor}
    names = set()
    for text, op_type in texts.items():
        try:
            if "\n" in text or "\r" in text:
                raise SyntaxError
            names |= names_in(ast.parse(text))
        except (SyntaxError, ValueError):
            message = f"The function for {op_type} wrote {text!r}, which is not a line of Python."
            raise LoadError(message) from None
    return names


def compiled(source: str, filename: str) -> CodeType:
    try:
        return compile(source, filename, "exec")
    except SyntaxError as error:  # such as more than 20 loops inside each other
        raise LoadError(f"Python cannot compile this model: {error.msg}.") from error


def _constructor(attributes: Sequence[Symbol]) -> Iterator[str]:
    yield "def __init__(self):"
    yield f"{INDENT}super().__init__()"
    for value in attributes:
        if value.tensor is None:
            yield f"{INDENT}{value} = {value.constructor}"
            continue
        dtype = torch_dtype(value.tensor.dtype)
        empty = f"torch.empty({arguments(value.shape, dtype=dtype, device='meta')})"
        yield f"{INDENT}{value} = nn.{value.kind.capitalize()}({empty})"
