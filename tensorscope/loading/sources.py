"""Decides what kind of thing `ts.load` was given."""

import functools
import importlib.util
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from tensorscope.errors import LoadError, warn
from tensorscope.loading.arrays import arrays_in, is_floating, with_dtype
from tensorscope.loading.attempts import CONVERTED_FOR_STEPS, NO_OP, Plan, isolated_attempt
from tensorscope.loading.exported import as_module, copied_program
from tensorscope.loading.files import UntrustedFileError, is_onnx, open_file, state_dict_error
from tensorscope.loading.hub import hub_name, is_hub_source
from tensorscope.loading.onnx_objects import OnnxObject, is_onnx_object
from tensorscope.loading.placement import (
    device_of,
    is_placed,
    moved_inputs,
    parse_device,
    parse_dtype,
    placed,
    placed_inputs,
    state_of,
    with_float64,
)
from tensorscope.loading.tokenizers import tokenizer_on_disk
from tensorscope.record.findings import Finding
from tensorscope.record.steps import Gap, Record
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.module_names import root_module

if TYPE_CHECKING:
    from tensorscope.loading.media import Kind
    from tensorscope.loading.onnx_files import OnnxFile
    from tensorscope.loading.processors import Processor

Source = Callable[..., Any] | str | os.PathLike[str] | torch.export.ExportedProgram | OnnxObject

_GRAPHS = (torch.jit.ScriptModule, torch.jit.ScriptFunction, torch.export.UnflattenedModule)


@dataclass(eq=False, repr=False)
class Loaded:
    """A model from any source, as a callable."""

    model: Callable[..., Any]
    name: str
    device: torch.device | None = None  # these two as they were asked for
    dtype: torch.dtype | None = None
    is_copy: bool = False

    @property
    def root(self) -> nn.Module | None:
        return root_module(self.model)

    @property
    def onnx(self) -> "OnnxFile | None":
        """For an ONNX file, `model` and `root` write its code and read its weights."""
        return None

    def current_device(self) -> torch.device | None:
        """Where the model is now: the user may have moved it since it was loaded."""
        return (device_of(self.root) if self.root is not None else None) or self.device

    @property
    def takes_only_tensors(self) -> bool:
        """Whether the model is a fixed graph, in which no NumPy code can run."""
        return isinstance(self.model, _GRAPHS)

    def moved(self, inputs: Arguments) -> Any:
        """The inputs with their tensors on the model's device, and their arrays still arrays."""
        return moved_inputs(with_dtype(inputs, self.dtype), self.current_device(), self.dtype)

    def converted(self, inputs: Arguments) -> Any:
        """The inputs with their arrays as tensors, and all on the model's device."""
        return placed_inputs(inputs, self.current_device(), self.dtype)

    def plan(self, inputs: Arguments) -> Plan | None:
        """How to try the inputs' arrays. None if there is no choice to make."""
        if self.takes_only_tensors or not (arrays := arrays_in(inputs)):
            return None
        off_cpu = (device := self.current_device()) is not None and device.type != "cpu"
        lacks_dtype = self.dtype is torch.bfloat16 and any(map(is_floating, arrays))
        return Plan(lacks_dtype or (off_cpu and self.device is not None), off_cpu)

    def arguments(self, inputs: Arguments, tensors: bool) -> Any:
        """`converted` or `moved`."""
        return self.converted(inputs) if tensors else self.moved(inputs)

    def prepare(self, inputs: Arguments) -> Any:
        """The inputs as the model takes them."""
        return self.prepare_with_note(inputs)[0]

    def prepare_with_note(self, inputs: Arguments) -> tuple[Any, str | Gap]:
        """Also says what became of their arrays, which isolated runs decide; "" if nothing."""
        if (plan := self.plan(inputs)) is None:
            return self.arguments(inputs, self.takes_only_tensors), ""
        given = self.arguments(inputs, plan.tensors_first)
        first = isolated_attempt(self.model, given)
        if first is not None and plan.needs_second(first):
            other = self.arguments(inputs, not plan.tensors_first)
            second = isolated_attempt(self.model, other)
            if second is None or plan.accepts_second(second):
                return other, plan.second_note(first)
        elif first is not None and first.ran_no_op and not plan.tensors_first:
            second = isolated_attempt(self.model, other := self.converted(inputs))
            if second is not None and second.reproduces(first):
                return other, CONVERTED_FOR_STEPS
            return given, NO_OP
        return given, plan.first_note

    def encoded(self, inputs: Arguments) -> tuple[Arguments, str]:
        """The inputs with tensors for their texts, images and sounds, and a note on that."""
        return inputs, ""

    @property
    def media(self) -> Sequence["Kind"]:
        """The kinds that `encoded` takes."""
        return ()

    def tokenizer(self) -> Any:
        """The model's own, or None if it is not known."""
        return tokenizer_on_disk(self.root)

    def taking(self, keywords: Collection[str]) -> "Loaded":
        """The variant of the model that takes these keywords. Only ONNX files have any."""
        return self

    def explained(self, crash: list[Finding], record: Record) -> list[Finding]:
        """The findings, with what only the model's source can tell."""
        return crash

    def inspected(self, record: Record) -> list[Finding]:
        """What is wrong with a run by the rules of the model's format, whatever torch allows."""
        return []


@dataclass(eq=False, repr=False)
class _LoadedPretrained(Loaded):
    """An `hf:` model, which takes what its processor takes."""

    processor: "Processor" = field(kw_only=True)
    caveats: list[str] = field(kw_only=True)  # noted in each trace, as the sidebar shows no warning

    def encoded(self, inputs: Arguments) -> tuple[Arguments, str]:
        inputs, note = self.processor.encoded(inputs, self.device == torch.device("meta"))
        return inputs, " ".join([*self.caveats, note]).strip()

    @property
    def media(self) -> Sequence["Kind"]:
        return self.processor.taken

    def tokenizer(self) -> Any:
        try:
            return self.processor.tokenizer
        except LoadError:
            return None


class _LoadedOnnx(Loaded):
    """Asks the file for the model only when it is needed, since the graph needs no weights."""

    def __init__(self, file: "OnnxFile") -> None:
        self._file = file
        self.name, self.device, self.dtype = file.name, file.device, file.dtype

    @property
    def model(self) -> Callable[..., Any]:  # type: ignore[override]
        return self._file.model

    @property
    def onnx(self) -> "OnnxFile":
        return self._file

    @property
    def takes_only_tensors(self) -> bool:
        return True

    def converted(self, inputs: Arguments) -> Any:
        return super().converted(self._file.bind(inputs))

    def taking(self, keywords: Collection[str]) -> Loaded:
        variant = self._file.taking(keywords)
        return self if variant is self._file else _LoadedOnnx(variant)

    def explained(self, crash: list[Finding], record: Record) -> list[Finding]:
        return self._file.explained(crash, record)

    def inspected(self, record: Record) -> list[Finding]:
        return self._file.inspected(record)


def load_untrusted(source: Source) -> Loaded:
    """Load a source with default options, for a function that takes none of `ts.load`'s."""
    try:
        return load_source(source, None, None, trust=False)
    except UntrustedFileError as error:
        raise LoadError(
            f"{error.path} {error.reason}. If you trust its source, use the scope that "
            f"ts.load({str(error.path)!r}, trust=True) returns."
        ) from None


def load_source(
    source: Source,
    device: str | int | torch.device | None,
    dtype: str | torch.dtype | None,
    trust: bool,
) -> Loaded:
    """Turn what `ts.load` was given into a callable. The arguments are those of `ts.load`."""
    where = None if device is None else parse_device(device)
    precision = None if dtype is None else parse_dtype(dtype)
    if isinstance(source, str) and is_hub_source(source):
        return _load_pretrained(hub_name(source), where, precision, trust)
    if isinstance(source, str) and (not source.strip() or re.match(r"\w+://", source)):
        raise LoadError(
            f"{source!r} is not a path. Give a file on this machine, or 'hf:NAME' for Hugging Face."
        )
    if isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source))
        if is_onnx(path):
            from tensorscope.loading.onnx_files import OnnxFile

            return _LoadedOnnx(OnnxFile(path, with_float64(device, where), precision))
        model = open_file(path, where or torch.device("cpu"), precision, trust)
        return Loaded(placed(model, where, precision, owned=True), path.name, where, precision)
    if is_onnx_object(source):
        from tensorscope.loading.onnx_files import OnnxFile
        from tensorscope.onnx.reader.sources import serialized

        return _LoadedOnnx(OnnxFile(serialized(source), with_float64(device, where), precision))
    if isinstance(source, torch.export.ExportedProgram):
        return _load_program(source, where, precision)
    return _load_callable(source, where, precision)


def _load_pretrained(
    name: str, device: torch.device | None, dtype: torch.dtype | None, trust: bool
) -> Loaded:
    if importlib.util.find_spec("transformers") is None:
        raise LoadError("'hf:' models need transformers: pip install transformers")
    from tensorscope.loading.pretrained.models import open_pretrained
    from tensorscope.loading.processors import Processor

    opened = open_pretrained(name, dtype, trust)
    model = placed(opened.model, device, None, owned=True)
    for caveat in opened.caveats:
        warn(caveat)
    processor = Processor(opened.base, opened.repository, trust)
    return _LoadedPretrained(
        model, name, device, dtype, processor=processor, caveats=opened.caveats
    )


def _load_program(
    program: torch.export.ExportedProgram, device: torch.device | None, dtype: torch.dtype | None
) -> Loaded:
    model = as_module(program)
    is_copy = not is_placed(state_of(model), device, dtype)
    if is_copy:
        model = placed(as_module(copied_program(program), device, dtype), device, dtype, owned=True)
    return Loaded(model, _name(model), device, dtype, is_copy)


def _load_callable(
    source: object, device: torch.device | None, dtype: torch.dtype | None
) -> Loaded:
    if isinstance(source, Mapping):
        raise state_dict_error(f"This {type(source).__name__}")
    if isinstance(source, type) and issubclass(source, nn.Module):
        raise LoadError(f"{source.__name__} is a class. Pass an instance: {source.__name__}(...).")
    if not callable(source):
        raise LoadError(
            f"Expected a module, a function, a path or 'hf:NAME', not {type(source).__name__}."
        )
    root = root_module(source)
    if root is None:
        return Loaded(source, _name(source), device, dtype)
    moved = placed(root, device, dtype, owned=False)
    if isinstance(source, MethodType):
        method = source if moved is root else MethodType(source.__func__, moved)
        return Loaded(method, f"{_name(root)}.{_name(source)}", device, dtype, moved is not root)
    return Loaded(moved, _name(root), device, dtype, moved is not root)


def _name(model: object) -> str:
    if isinstance(model, nn.Module):
        return getattr(model, "original_name", type(model).__name__)  # scripted or exported
    function = model.func if isinstance(model, functools.partial) else model
    return getattr(function, "__name__", type(function).__name__)
