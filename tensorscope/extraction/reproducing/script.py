"""A scene as the text of a script."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from tensorscope.extraction.lines import (
    IMPORTS,
    Line,
    Names,
    assignment,
    comment,
    contexts,
    in_blocks,
    kind_text,
    whereabouts,
)
from tensorscope.extraction.reproducing.data_file import Data
from tensorscope.extraction.reproducing.failure_cases import Scene
from tensorscope.extraction.reproducing.stubs import is_importable, layer_code, stand_in
from tensorscope.extraction.statements import Variable
from tensorscope.extraction.torch_calls import Speller
from tensorscope.record.findings import Finding
from tensorscope.tracing.source import place

DATA_FILE = "repro.safetensors"
_MAX_NAMED = 10  # further tensors from the file are loaded where they are used


@dataclass(frozen=True)
class Script:
    text: str
    tensors: dict[str, torch.Tensor]


def write_script(scene: Scene, found: Finding) -> Script:
    writer = _Writer(scene)
    body = list(in_blocks([*writer.statements(), *writer.ending(found)]))
    code = "\n".join([*writer.classes, *writer.definitions, *body])
    imports = [line for key, line in IMPORTS.items() if re.search(rf"(?<![\w.]){key}\.", code)]
    where = " ".join(filter(None, [found.op, found.module and f"in {found.module}"]))
    # The first two lines are ours, since Python reads a file's encoding from those.
    lines = [
        f"# Written by Tensorscope with torch {torch.__version__}. It is meant to fail.",
        "#",
        comment(f"{where} ({place(found.site)}): {found.description}"),
        *(comment(text) for text in (found.details, found.cause.text) if text),
        *sorted(writer.imports),
        "from pathlib import Path",
        "",
        *imports,
        "from safetensors.torch import load_file",
        "",
        *writer.classes,
        f"data = load_file(Path(__file__).with_name({DATA_FILE!r}))",
        *writer.definitions,
        "",
        *body,
    ]
    return Script("\n".join(lines) + "\n", writer.data.tensors)


class _Writer:
    """Whatever a line mentions is defined above it, on first mention."""

    def __init__(self, scene: Scene) -> None:
        self.data = Data()
        self.imports: set[str] = set()
        self.classes: list[str] = []
        self.definitions: list[str] = []
        self._scene = scene
        # Autograd raises errors of its own and picks kernels, but has no part in a forward NaN.
        self._autograd = scene.nonfinite is None
        self._names = Names("data", "Path", "load_file", "nan", "inf", "gradients", "leaves")
        self._speller = Speller(self._name, self._other)
        self._written = {x for statement in scene.statements for x in statement.writes}
        self._leaves: list[str] = []

    def statements(self) -> Iterator[Line]:
        statements, scene = self._scene.statements, self._scene
        for earlier, statement in zip([None, *statements], statements, strict=False):
            step, opened = statement.step, contexts(statement.modes, self._autograd)
            follows = any(x.held is None or x in self._written for x in statement.reads)
            if earlier and not follows and earlier.step.index < step.index - 1 and statement.reads:
                yield Line(
                    comment(f"Steps {earlier.step.index + 1} to {step.index - 1} are left out.")
                )
            for device, before in () if step.failed else statement.drawn.items():
                state = self.data.tensor("rng_state", before)
                on_gpu = f"torch.cuda.set_rng_state({state}, {device!r})"
                yield Line(f"torch.set_rng_state({state})" if device == "cpu" else on_gpu, opened)
            result = kind_text(step.outputs[0]) if step.outputs else "fails"
            note = comment(f"{result} {whereabouts(step)}")
            yield Line(f"{assignment(statement, self._speller)}  {note}", opened)
        opened = contexts(scene.modes, self._autograd) if scene.modes else ()
        if scene.line:
            yield from (Line(text, opened) for text in scene.line.lines(self._speller))
        if scene.call:
            yield Line(self._speller.call(*scene.call), opened)

    def ending(self, found: Finding) -> Iterator[Line]:
        scene = self._scene
        if scene.nonfinite:
            result = self._name(scene.nonfinite[0])
            yield from _assertion(f"{result}.is{{}}().sum()", scene.statements[-1].step.op)
        if scene.cotangents:
            outputs = _one_or_list([self._name(variable) for variable in scene.cotangents])
            arriving = [self.data.tensor("arriving_gradient", x) for x in scene.cotangents.values()]
            arguments = f"{outputs}, [{', '.join(self._leaves)}], {_one_or_list(arriving)}"
            yield Line(f"gradients = torch.autograd.grad({arguments}, materialize_grads=True)")
            subject = f"the backward of {scene.statements[0].step.op}"
            yield from _assertion("sum(x.is{}().sum() for x in gradients)", subject)

    def _name(self, variable: Variable) -> str:
        held = variable.held
        if variable in self._names or held is None:
            return self._names[variable]
        code = self.data.tensor(variable.hint, held.tensor)
        is_written, statements = variable in self._written, self._scene.statements
        left_inference = held.is_inference and not any(x.modes.inference for x in statements)
        if self._autograd and left_inference and not self._scene.cotangents:
            code = f"torch.inference_mode()(torch.clone)({code})"
        elif self._autograd and held.requires_grad:
            code += ".requires_grad_()"
            if self._scene.cotangents:
                code = self._define(variable.hint, code, kind_text(variable.value))
                self._leaves.append(code)
                if not is_written:
                    return self._names.setdefault(variable, code)
            code += ".clone()" if is_written and (self._leaves or not held.is_leaf) else ""
        if is_written or len(self.definitions) < _MAX_NAMED:
            code = self._define(variable.hint, code, kind_text(variable.value))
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
        if isinstance(item, nn.Module) and (code := layer_code(item, self._speller)):
            return self._define(type(item).__name__.lower(), code, "its weights play no part")
        lines, code = stand_in(item, self._speller)
        if lines and lines[0] not in self.classes:
            self.classes += [*filter(str.strip, lines), ""]
        return code

    def _define(self, hint: str, code: str, note: str) -> str:
        name = self._names.claim(hint)
        self.definitions.append(f"{name} = {code}  {comment(note)}")
        return name


def _assertion(count: str, subject: str) -> Iterator[Line]:
    yield Line(f"nan, inf = int({count.format('nan')}), int({count.format('inf')})")
    yield Line(f"assert not (nan or inf), f{subject + ' gave {nan} NaN and {inf} inf'!r}")


def _one_or_list(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"[{', '.join(items)}]"
