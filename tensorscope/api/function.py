"""A part of a traced model as a function of tensors."""

import contextlib
import os
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from tensorscope.codegen.names import Namespace
from tensorscope.errors import SaveError, UsageError
from tensorscope.extraction.assembly import FunctionParts, assemble, flattened
from tensorscope.extraction.bodies import ModuleCopyBody
from tensorscope.extraction.custom_gradient import GradientRule, call_with_gradient
from tensorscope.extraction.regions import cluster_region, region_between
from tensorscope.extraction.signature import (
    Signature,
    TensorSpec,
    argument_findings,
    binding_findings,
    shape_of,
)
from tensorscope.record.findings import Finding
from tensorscope.record.notation import counted
from tensorscope.record.paths import file_to_write
from tensorscope.session.run import Run
from tensorscope.views.function_view import function_html
from tensorscope.views.report import Report, findings_text
from tensorscope.views.tables.trace_tables import findings_table

if TYPE_CHECKING:
    import onnx

# While `add_to` exports a function, the names of the local functions that it is to call.
_LOCAL_NAMES: ContextVar[dict["Function", str]] = ContextVar("local_names")


class ArgumentError(UsageError):
    """A function was called with the wrong arguments. `findings` has a row for each fault."""

    def __init__(self, name: str, findings: Sequence[Finding]) -> None:
        self._found = [replace(found, op=name) for found in findings]
        self.findings = findings_table(self._found)
        super().__init__(name, findings)

    def __str__(self) -> str:
        headline = f"{self.args[0]} cannot take these arguments."
        return "\n\n".join([headline, *findings_text(self._found)])


class Function(nn.Module):
    """What `trace.extract` returns. It has its own copy of every weight that it uses.

    >>> block = trace.extract("transformer.h.3")
    >>> block(*block.example_inputs)
    """

    gradient: GradientRule | None
    """If set, `gradient(inputs, outputs, output_gradients)` gives the gradients of the inputs."""

    def __init__(self, parts: FunctionParts) -> None:
        super().__init__()
        self.name, self.attributes = parts.name, parts.attributes
        self.source: str = Report(parts.listing.source)
        self.body, self.training, self.gradient = parts.body, parts.body.training, None
        self._input_names = parts.listing.inputs
        self._output_shapes = {
            name: None if value.shape is None else tuple(value.shape)
            for name, value in zip(parts.listing.outputs, parts.outputs, strict=True)
        }
        # As buffers, the examples and the outputs' dtypes follow `to`, `half` and the like.
        self._examples = nn.Module()
        tensors = (
            *parts.examples,
            *(torch.empty(0, dtype=x.dtype, device=x.device) for x in parts.outputs),
        )
        for index, tensor in enumerate(tensors):
            self._examples.register_buffer(str(index), tensor, persistent=False)
        self._closed = False

    @property
    def example_inputs(self) -> tuple[torch.Tensor, ...]:
        """The tensors that it got in the traced run."""
        return self._tensors()[: len(self._input_names)]

    @property
    def signature(self) -> Signature:
        """The name, shape and dtype of each of its `inputs` and `outputs`."""
        tensors, count = self._tensors(), len(self._input_names)
        inputs = zip(self._input_names, tensors, strict=False)
        outputs = zip(self._output_shapes.items(), tensors[count:], strict=True)
        return Signature(
            self.name,
            tuple(TensorSpec(name, shape_of(x), x.dtype) for name, x in inputs),
            tuple(TensorSpec(name, shape, x.dtype) for (name, shape), x in outputs),
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes its inputs by position or by name, and gives a tensor or a tuple of them."""
        if wrong := list(binding_findings(self._input_names, args, kwargs)):
            raise ArgumentError(self.name, wrong)
        inputs = (*args, *(kwargs[name] for name in self._input_names[len(args) :]))
        any_size = isinstance(self.body, ModuleCopyBody)
        if wrong := self._faults(inputs, any_size):
            raise ArgumentError(self.name, wrong)
        is_local = self in _LOCAL_NAMES.get({}) and torch.compiler.is_exporting()
        if is_local and not self._faults(inputs, any_size=False):
            from tensorscope.extraction.onnx_export import call_of

            return call_of(_LOCAL_NAMES.get()[self], self.signature, inputs)
        try:
            if self.gradient is None or not any(x.requires_grad for x in inputs):
                return self.body(*inputs)
            return call_with_gradient(self.body, inputs, self.gradient)
        except Exception as error:
            if wrong := self._faults(inputs, any_size=False):
                raise ArgumentError(self.name, wrong) from error
            raise

    def to_onnx(self, path: str | os.PathLike[str]) -> Path:
        """Write an ONNX model with this signature, and return its path.

        >>> block.to_onnx("block.onnx")
        """
        from tensorscope.extraction import onnx_export

        target = file_to_write(path, f"{self.name}.onnx")
        if os.path.isdir(target):
            raise UsageError(f"{target} is a folder. Name a file, such as {self.name}.onnx.")
        program = self._export(None)
        try:
            onnx_export.save(program, target.resolve())
        except OSError as error:
            raise SaveError(f"{target} could not be written: {error.strerror}.") from error
        return target

    def add_to(
        self,
        model: "onnx.ModelProto",
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> "onnx.FunctionProto":
        """Define it as a local function of an ONNX model, unless it is one already, and return the
        definition. Given the names of values, also add a node that calls it.

        >>> block.add_to(model, inputs=["x"], outputs=["y"])
        """
        import onnx

        from tensorscope.extraction import onnx_export

        if not isinstance(model, onnx.ModelProto):
            raise UsageError(
                f"Expected an onnx.ModelProto, as onnx.load gives; got a {type(model).__name__}."
            )
        wiring = [[x] if isinstance(x, str) else list(x or ()) for x in (inputs, outputs)]
        is_called = inputs is not None or outputs is not None
        if is_called:
            onnx_export.check_wiring(model.graph, self.signature, *wiring)
        known = list(model.functions)
        function = self._define(onnx_export.opset_of(model), known)
        onnx_export.install(model, function, known)
        if is_called:
            onnx_export.add_call(model.graph, function.name, *wiring)
        return function

    def close(self) -> None:
        """Free its weights and examples. It cannot be used after that."""
        self.body, self._examples, self._closed = nn.Module(), nn.Module(), True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Function {self.name}, closed" if self._closed else f"Function {self.signature}"

    def _repr_html_(self) -> str | None:
        if self._closed:
            return None
        facts = [
            counted(sum(x.numel() for x in self.parameters()), "parameter"),
            str(self._tensors()[0].device),
            "train mode" if self.training else "eval mode",
            "runs a copy of the module" if isinstance(self.body, ModuleCopyBody) else "fixed sizes",
        ]
        return function_html(self.signature, facts, self.attributes, self.source)

    def _tensors(self) -> tuple[torch.Tensor, ...]:
        if self._closed:
            raise UsageError(f"{self.name} has been closed. Extract it again.")
        return tuple(self._examples.buffers())

    def _faults(self, inputs: Sequence[Any], any_size: bool) -> list[Finding]:
        triples = zip(self._input_names, inputs, self.example_inputs, strict=True)
        return [
            found
            for name, given, example in triples
            for found in argument_findings(name, given, example, any_size)
        ]

    def _export(self, opset: int | None) -> Any:
        from tensorscope.extraction.onnx_export import export

        signature, examples = self.signature, self.example_inputs
        if isinstance(self.body, ModuleCopyBody):
            # The exporter cannot follow a module that reads values, even if those are only sizes.
            with contextlib.suppress(UsageError):
                return export(self.body, signature, examples, opset)
            return export(flattened(self.body, examples, self.name), signature, examples, opset)
        return export(self.body, signature, examples, opset)

    def _define(self, opset: int | None, known: list["onnx.FunctionProto"]) -> "onnx.FunctionProto":
        from tensorscope.extraction import onnx_export

        inner = [x for x in self.body.modules() if isinstance(x, Function)]
        token = _LOCAL_NAMES.set({x: x._define(opset, known).name for x in inner})
        try:
            program = self._export(opset)
        finally:
            _LOCAL_NAMES.reset(token)
        exported = program.model_proto
        if opset not in (None, written := onnx_export.opset_of(exported)):
            raise UsageError(
                f"The model has opset {opset}, and torch can only write {self.name} in {written}. "
                "Convert the model first, with onnx.version_converter."
            )
        known += [x for x in exported.functions if x not in known]
        return onnx_export.as_function(exported, self.name, known)


def extract(
    run: Run,
    cluster: str | None,
    inputs: Sequence[int] | None,
    outputs: Sequence[int] | None,
    name: str | None,
) -> Function:
    replayer, record = run.require_replayer(), run.record
    if not record.suspended:
        run.require_finished("extract")
    if name is not None and not (isinstance(name, str) and name.isidentifier()):
        raise UsageError(f"`name` must be a name in Python, such as 'block_3'; got {name!r}.")
    if inputs is None and outputs is None:
        region = cluster_region(record, "" if cluster is None else cluster, run.name)
    elif cluster is None:
        region = region_between(record, inputs, outputs)
    else:
        raise UsageError("Give either a cluster, or steps as `inputs` and `outputs`, not both.")
    title = f"module_{region.title}" if region.title[:1].isdigit() else region.title
    return Function(assemble(replayer, region, name or Namespace().claim(title)))
