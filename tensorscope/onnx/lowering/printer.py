"""A `Program` as the text of one flat module."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorscope.codegen.function_source import preamble
from tensorscope.codegen.lines import (
    block,
    import_lines,
    method,
    module_class,
    names_in,
    source_file,
)
from tensorscope.codegen.names import MODULE_ATTRIBUTES, Identifiers
from tensorscope.errors import LoadError
from tensorscope.onnx.lowering.program import CodeBlock, Program, SourceNode, Statement, walk
from tensorscope.onnx.lowering.symbols import WRITER, Symbol, literal, with_names
from tensorscope.onnx.reader.weights import torch_dtype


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
    variables = Identifiers([*mentions, *above.imports, *above.definitions])
    members = Identifiers(MODULE_ATTRIBUTES)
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

    inputs = {name: names[value.number] for name, value in program.inputs.items()}
    init = [with_names(f"{value} = {_declaration(value)}", names) for value in attributes]
    body = [*body_lines(program.body), f"return {literal(tuple(program.outputs))}"]
    forward = method("forward", inputs.values(), (with_names(line, names) for line in body))
    source = source_file(
        import_lines(mentions, above.imports.values()),
        *([text] for text in above.definitions.values()),
        module_class("Model", forward, init=init),
    )
    first_line = source.count("\n") - len(body) + 1
    origins = {line: x.origin for line, x in enumerate(walk(program.body), first_line)}
    weights = {key: value for value, key in keys.items() if value.tensor is not None}
    return ModelListing(source, origins, inputs, weights)


def body_lines(body: Sequence[Statement | CodeBlock]) -> Iterator[str]:
    """A line for each item of `walk(body)`. Its symbols have no names yet."""
    for line in body:
        if isinstance(line, CodeBlock):
            yield from block(line.expression, body_lines(line.body))
        elif line.targets:
            is_single = len(line.targets) == 1 and not line.unpacks
            yield WRITER.assignment(line.targets[0] if is_single else line.targets, line.expression)
        else:
            yield line.expression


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
            names |= names_in(text)
        except (SyntaxError, ValueError):
            message = f"The function for {op_type} wrote {text!r}, which is not a line of Python."
            raise LoadError(message) from None
    return names


def _declaration(value: Symbol) -> str:
    if value.tensor is None:
        return value.constructor
    empty = WRITER.empty_tensor(value.shape, torch_dtype(value.tensor.dtype), device="meta")
    return f"nn.{value.kind.capitalize()}({empty})"
