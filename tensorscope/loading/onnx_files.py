"""An ONNX file as a model. Each part is made on first use, so the graph needs no weights."""

import functools
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from tensorscope.checks.onnx_spec.dtypes import Mistyped, mistyped_nodes
from tensorscope.checks.onnx_spec.findings import standard_findings
from tensorscope.checks.rules.reshaping import COUNT
from tensorscope.comparison.backends.onnx_refusal import refusal_note
from tensorscope.loading.placement import placed, placed_inputs
from tensorscope.onnx.hierarchy.structure import structure_of
from tensorscope.onnx.hierarchy.weight_table import WeightRow, weight_rows
from tensorscope.onnx.model_file import check_external_data, read_model
from tensorscope.onnx.reader.data_stamps import DataStamps, file_stamp
from tensorscope.onnx.reader.proto_to_ir import stored_parts
from tensorscope.onnx.reader.sources import OnnxSource, name_of
from tensorscope.onnx.runtime import signature
from tensorscope.onnx.runtime.example_inputs import example_inputs
from tensorscope.onnx.runtime.frozen_sizes import with_frozen_sizes
from tensorscope.onnx.runtime.generated_model import Generated, build
from tensorscope.onnx.runtime.module_builder import assemble
from tensorscope.onnx.runtime.window_lengths import least_lengths
from tensorscope.record.findings import Finding
from tensorscope.record.graph import Structure
from tensorscope.record.steps import Record
from tensorscope.torch_compat.internals import no_torch_function
from tensorscope.torch_compat.nesting import Arguments


class OnnxFile:
    """An ONNX file's graph, weights and generated module."""

    def __init__(
        self,
        source: OnnxSource,
        device: torch.device | None,
        dtype: torch.dtype | None,
        given: frozenset[str] = frozenset(),
    ) -> None:
        """`given` are the inputs whose default, an initializer, is set aside."""
        self.name, self.device, self.dtype = name_of(source), device, dtype
        self.source = source.absolute() if isinstance(source, Path) else source
        self.given = given
        self._stamp = None if isinstance(source, bytes) else file_stamp(source)
        self.contents = read_model(source, given)
        self._stamps = DataStamps(stored_parts(self.contents))
        self._variant: OnnxFile | None = None
        self.inputs = signature.inputs_of(self.contents.graph)

    @functools.cached_property
    def structure(self) -> Structure:
        return replace(structure_of(self.contents), name=self.name)

    @functools.cached_property
    def weights(self) -> list[WeightRow]:
        return weight_rows(self.contents)

    @functools.cached_property
    def generated(self) -> Generated:
        return build(self.contents)

    @property
    def model(self) -> Callable[..., Any]:
        model = self._assembled
        self._stamps.require_unchanged(is_mapped=True)
        return model

    @functools.cached_property
    def _assembled(self) -> Callable[..., Any]:
        generated, contents = self.generated, self.contents_with_data()
        # The weights outlive this call, whatever mode and default device it was made under.
        with torch.inference_mode(False), torch.device("cpu"), no_torch_function():
            module = assemble(contents, generated, self.dtype)
            return placed(module, self.device, None, owned=True)

    def contents_with_data(self) -> ir.Model:
        """`contents`, for a reader of its external data, which must not have changed."""
        check_external_data(self.contents)
        self.require_same_data()
        return self.contents

    def require_same_data(self) -> None:
        """Raise `LoadError` if its external data has been written since the graph was read."""
        self._stamps.require_unchanged(is_mapped=False)

    def examples(self, sizes: Mapping[str, Any]) -> dict[str, Any]:
        """Random inputs by name. `sizes` has the sizes of named axes."""
        inputs = example_inputs(self.inputs.values(), sizes, least_lengths(self.contents))
        return dict(placed_inputs(inputs, self.device, self.dtype))

    def taking(self, keywords: Collection[str]) -> "OnnxFile":
        """The variant that takes these inputs. A default may have shaped the code."""
        given = frozenset(x.name for x in self.inputs.values() if x.has_default) & set(keywords)
        if not given:
            return self
        if self._variant is None or self._variant.given != given:
            self._variant = OnnxFile(self.source, self.device, self.dtype, given)
            self._variant.inputs = self.inputs  # so that positions mean the same
        return self._variant

    def bind(self, inputs: Arguments) -> Arguments:
        """The inputs as the generated module takes them, checked against their declarations."""
        names = self.generated.listing.inputs
        given = signature.bind(self.inputs, *inputs)
        args = tuple(signature.fitted(self.inputs[x], given.get(x), self.dtype) for x in names)
        return args, {}

    def explained(self, crash: list[Finding], record: Record) -> list[Finding]:
        return [
            with_frozen_sizes(found, record.steps[found.step], self.contents)
            if found.check == COUNT.code and found.step is not None
            else found
            for found in crash
        ]

    def violations(self, record: Record) -> list[Finding]:
        """What ran, though the standard forbids it."""
        return standard_findings(record, self.generated, self._mistyped)

    def inspected(self, record: Record) -> list[Finding]:
        """Its `violations`. A run that nothing is wrong with gets a note if onnxruntime objects."""
        found = self.violations(record)
        if not (found or any(step.failed for step in record.steps)) and self._refusal:
            record.note(self._refusal)
        return found

    @functools.cached_property
    def _refusal(self) -> str:
        if isinstance(self.source, Path) and file_stamp(self.source) != self._stamp:
            return ""  # it is another model by now
        return refusal_note(self.source, sum(row.bytes for row in self.weights))

    @functools.cached_property
    def _mistyped(self) -> list[Mistyped]:
        return mistyped_nodes(self.contents)
