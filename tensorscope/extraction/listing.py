"""The source of an extracted function: one module class that needs torch alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tensorscope.codegen.expressions import Code
from tensorscope.codegen.lines import (
    IMPORTS,
    block,
    comment,
    import_lines,
    method,
    module_class,
    names_in,
    source_file,
)
from tensorscope.codegen.names import MODULE_ATTRIBUTES, Identifiers, camel_case
from tensorscope.extraction.lines import (
    LineInContext,
    VariableNames,
    contexts,
    in_blocks,
    location_text,
)
from tensorscope.extraction.statements import Guard, OpStatement, Variable, outside
from tensorscope.extraction.torch_calls import TorchCallWriter
from tensorscope.record.op_traits import FACTORIES
from tensorscope.record.steps import Step
from tensorscope.torch_compat.nesting import mapped
from tensorscope.tracing.source import place

_REQUIRE = method(
    "require",
    ["condition", "line"],
    block(
        "if not condition.all()",
        ['raise ValueError(f"These ops are not right for the value that Python reads at {line}.")'],
    ),
)


@dataclass(frozen=True)
class FunctionListing:
    """A function's source, and what its names stand for."""

    source: str
    class_name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    state: dict[str, Variable]  # by the attribute that holds it
    objects: dict[str, Any]  # likewise, arguments that have no literal
    steps: dict[int, Step]  # by the number of their line


def write_listing(
    name: str,
    path: str,
    statements: Sequence[OpStatement],
    inputs: Sequence[Variable],
    outputs: Sequence[Variable],
) -> FunctionListing:
    """`path` is that of the cluster, which the names of its weights need not repeat."""
    names, members = VariableNames("device"), Identifiers([*MODULE_ATTRIBUTES, "require"])
    captured = [x for x in outside(statements, outputs) if x not in inputs]
    state = {members.claim(x.hint.removeprefix(f"{path}.")): x for x in captured}
    names.update({variable: f"self.{key}" for key, variable in state.items()})
    parameters = tuple(names[variable] for variable in inputs)
    results = [names.claim(f"output_{n}" if outputs[1:] else "output") for n in range(len(outputs))]
    for variable, result in zip(outputs, results, strict=True):
        names.setdefault(variable, result)
    objects: dict[str, Any] = {}

    def attribute(item: Any) -> str:
        key = next((key for key, known in objects.items() if known is item), None)
        key = key or members.claim(getattr(item, "__name__", type(item).__name__.lower()))
        objects[key] = item
        return f"self.{key}"

    writer = TorchCallWriter(names.__getitem__, attribute)
    anchor = next(iter([*inputs, *captured]), None)
    written: list[tuple[str, Step]] = []
    body = list(_forward(statements, inputs, anchor, writer, written))
    body.append(f"return {', '.join(names[variable] for variable in outputs)}")
    setup = [f"self.{key} = {_declaration(variable, writer)}" for key, variable in state.items()]
    setup += [f"self.{key} = None  {comment(repr(x), 60)}" for key, x in objects.items()]

    class_name = Identifiers(IMPORTS).claim(camel_case(name))
    require = [_REQUIRE] if any(isinstance(x, Guard) for x in statements) else []
    lines = module_class(class_name, method("forward", parameters, body), *require, init=setup)
    source = source_file(import_lines(names_in("\n".join(lines))), lines)
    numbered = enumerate(map(str.strip, source.splitlines()), 1)
    steps = {next(n for n, line in numbered if line == text): step for text, step in written}
    return FunctionListing(source, class_name, parameters, (*results,), state, objects, steps)


def _forward(
    statements: Sequence[OpStatement],
    inputs: Sequence[Variable],
    anchor: Variable | None,
    writer: TorchCallWriter,
    written: list[tuple[str, Step]],
) -> Iterator[str]:
    """What ops made on the anchor's device follows the anchor. `written` gets each op's line."""
    changed = {variable for statement in statements for variable in statement.writes}
    for name in (writer.name(variable) for variable in inputs if variable in changed):
        yield f"{name} = {name}.clone()  # it is written to"
    placed = [_placed(x, anchor.value.device) for x in statements] if anchor else statements
    if anchor and any(new is not old for new, old in zip(placed, statements, strict=True)):
        yield f"device = {writer.name(anchor)}.device"
    grad, lines, last = any(x.modes.grad for x in statements), [], ""
    for statement in placed:
        opened = contexts(statement.modes, grad)
        if last != (last := statement.step.module or location_text(statement.step)) and last:
            lines.append(LineInContext(comment(location_text(statement.step)), opened))
        lines.append(LineInContext(_line(statement, writer), opened))
        written.append((lines[-1].text, statement.step))
    yield from in_blocks(lines)


def _line(statement: OpStatement, writer: TorchCallWriter) -> str:
    if not isinstance(statement, Guard):
        return writer.statement(statement)
    condition = statement.condition.format(*map(writer.literal, statement.arguments[0]))
    return writer.call("self.require", Code(condition), place(statement.step.site))


def _placed(statement: OpStatement, device: torch.device) -> OpStatement:
    def follow(item: torch.device | str) -> object:
        return Code("device") if str(item) in (str(device), device.type) else item

    kinds = (torch.device, str)
    args, kwargs = arguments = mapped(statement.arguments, kinds, follow, objects=False)
    is_factory = statement.step.op in FACTORIES and not statement.reads
    is_on_device = all(variable.value.device == device for variable in statement.makes)
    if is_factory and is_on_device and kwargs.get("device") is None:
        arguments = args, kwargs | {"device": Code("device")}
    return (
        statement if arguments is statement.arguments else replace(statement, arguments=arguments)
    )


def _declaration(variable: Variable, writer: TorchCallWriter) -> str:
    empty = writer.empty_tensor(variable.value.shape or (), variable.value.dtype)
    if variable.captured and variable.captured.origin == "parameter":
        frozen = "" if variable.captured.requires_grad else ", requires_grad=False"
        return f"nn.Parameter({empty}{frozen})"
    return f"nn.Buffer({empty})"
