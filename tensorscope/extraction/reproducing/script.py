"""A failure case as the text of a script."""

from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from tensorscope.codegen.lines import (
    comment,
    import_lines,
    names_in,
)
from tensorscope.codegen.output_folder import GeneratedFiles
from tensorscope.extraction.lines import (
    LineInContext,
    VariableNames,
    contexts,
    in_blocks,
    location_text,
    type_text,
)
from tensorscope.extraction.reproducing.data_file import DataFile
from tensorscope.extraction.reproducing.failure_cases import FailureCase
from tensorscope.extraction.reproducing.stubs import is_importable, layer_code, stub
from tensorscope.extraction.statements import Variable
from tensorscope.extraction.torch_calls import TorchCallWriter
from tensorscope.record.findings import Finding
from tensorscope.tracing.source import place

SCRIPT_FILE, DATA_FILE = "repro.py", "repro.safetensors"
_LOADING = ("from pathlib import Path", "from safetensors.torch import load_file")
_MAX_NAMED = 10  # further tensors from the file are loaded where they are used


def write_script(case: FailureCase, found: Finding) -> GeneratedFiles:
    writer = _ScriptWriter(case)
    body = list(in_blocks([*writer.statements(), *writer.ending(found)]))
    code = "\n".join([*writer.classes, *writer.definitions, *body])
    imports = import_lines(names_in(code), [*writer.imports, *_LOADING])
    where = " ".join(filter(None, [found.op, found.module and f"in {found.module}"]))
    # The first two lines are ours, since Python reads a file's encoding from those.
    lines = [
        f"# Written by Tensorscope with torch {torch.__version__}. It is meant to fail.",
        "#",
        comment(f"{where} ({place(found.site)}): {found.description}"),
        *(comment(text) for text in (found.details, found.cause.text) if text),
        *imports,
        "",
        *writer.classes,
        f"data = load_file(Path(__file__).with_name({DATA_FILE!r}))",
        *writer.definitions,
        "",
        *body,
    ]
    return GeneratedFiles("\n".join(lines) + "\n", writer.data.tensors)


class _ScriptWriter:
    """Whatever a line mentions is defined above it, on first mention."""

    def __init__(self, case: FailureCase) -> None:
        self.data = DataFile()
        self.imports: set[str] = set()
        self.classes: list[str] = []
        self.definitions: list[str] = []
        self._case = case
        # Autograd raises errors of its own and picks kernels, but has no part in a forward NaN.
        self._autograd = case.nonfinite is None
        self._names = VariableNames(
            "data", "Path", "load_file", "nan", "inf", "gradients", "leaves"
        )
        self._calls = TorchCallWriter(self._name, self._other)
        self._written = {x for statement in case.statements for x in statement.writes}
        self._leaves: list[str] = []

    def statements(self) -> Iterator[LineInContext]:
        statements, case = self._case.statements, self._case
        for earlier, statement in zip([None, *statements], statements, strict=False):
            step, opened = statement.step, contexts(statement.modes, self._autograd)
            follows = any(x.captured is None or x in self._written for x in statement.reads)
            if earlier and not follows and earlier.step.index < step.index - 1 and statement.reads:
                yield LineInContext(
                    comment(f"Steps {earlier.step.index + 1} to {step.index - 1} are left out.")
                )
            for device, before in () if step.failed else statement.drawn.items():
                state = self.data.tensor("rng_state", before)
                on_gpu = f"torch.cuda.set_rng_state({state}, {device!r})"
                yield LineInContext(
                    f"torch.set_rng_state({state})" if device == "cpu" else on_gpu, opened
                )
            result = type_text(step.outputs[0]) if step.outputs else "fails"
            note = comment(f"{result} {location_text(step)}")
            yield LineInContext(f"{self._calls.statement(statement)}  {note}", opened)
        opened = contexts(case.modes, self._autograd) if case.modes else ()
        if case.line:
            yield from (LineInContext(text, opened) for text in case.line.lines(self._calls))
        if case.call:
            yield LineInContext(self._calls.torch_call(*case.call), opened)

    def ending(self, found: Finding) -> Iterator[LineInContext]:
        case = self._case
        if case.nonfinite:
            result = self._name(case.nonfinite[0])
            yield from _assertion(f"{result}.is{{}}().sum()", case.statements[-1].step.op)
        if case.cotangents:
            outputs = _one_or_list([self._name(variable) for variable in case.cotangents])
            arriving = [self.data.tensor("arriving_gradient", x) for x in case.cotangents.values()]
            arguments = f"{outputs}, [{', '.join(self._leaves)}], {_one_or_list(arriving)}"
            yield LineInContext(
                f"gradients = torch.autograd.grad({arguments}, materialize_grads=True)"
            )
            subject = f"the backward of {case.statements[0].step.op}"
            yield from _assertion("sum(x.is{}().sum() for x in gradients)", subject)

    def _name(self, variable: Variable) -> str:
        captured = variable.captured
        if variable in self._names or captured is None:
            return self._names[variable]
        code = self.data.tensor(variable.hint, captured.tensor)
        is_written, statements = variable in self._written, self._case.statements
        left_inference = captured.is_inference and not any(x.modes.inference for x in statements)
        if self._autograd and left_inference and not self._case.cotangents:
            code = f"torch.inference_mode()(torch.clone)({code})"
        elif self._autograd and captured.requires_grad:
            code += ".requires_grad_()"
            if self._case.cotangents:
                code = self._define(variable.hint, code, type_text(variable.value))
                self._leaves.append(code)
                if not is_written:
                    return self._names.setdefault(variable, code)
            code += ".clone()" if is_written and (self._leaves or not captured.is_leaf) else ""
        if is_written or len(self.definitions) < _MAX_NAMED:
            code = self._define(variable.hint, code, type_text(variable.value))
        return self._names.setdefault(variable, code)

    def _other(self, item: Any) -> str:
        if isinstance(item, np.ndarray):
            return self.data.array(item)
        if isinstance(item, torch.Generator):
            state = self.data.tensor("generator", item.get_state())
            return f"torch.Generator({str(item.device)!r}).set_state({state})"
        if isinstance(item, ModuleType) and is_importable(item):
            if item.__name__.partition(".")[0] != "torch":
                self.imports.add(f"import {item.__name__}")
            return {"torch.nn.functional": "F", "torch.nn": "nn"}.get(item.__name__, item.__name__)
        if isinstance(item, nn.Module) and (code := layer_code(item, self._calls)):
            return self._define(type(item).__name__.lower(), code, "its weights play no part")
        lines, code = stub(item, self._calls)
        if lines and lines[0] not in self.classes:
            self.classes += [*filter(str.strip, lines), ""]
        return code

    def _define(self, hint: str, code: str, note: str) -> str:
        name = self._names.claim(hint)
        self.definitions.append(f"{name} = {code}  {comment(note)}")
        return name


def _assertion(count: str, subject: str) -> Iterator[LineInContext]:
    message = subject.replace("{", "{{").replace("}", "}}") + " gave {nan} NaN and {inf} inf"
    yield LineInContext(f"nan, inf = int({count.format('nan')}), int({count.format('inf')})")
    yield LineInContext(f"assert not (nan or inf), f{message!r}")


def _one_or_list(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"
