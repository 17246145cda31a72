"""A part of a traced model as a function of tensors."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import nn

from tensorscope.errors import UsageError
from tensorscope.extraction.assembly import FunctionParts
from tensorscope.extraction.custom_gradient import GradientRule
from tensorscope.extraction.extracted import (
    ExtractedModule,
    call_function,
    examples_of,
    signature_of,
    summary_of,
)
from tensorscope.extraction.signature import (
    Signature,
)
from tensorscope.record.findings import Finding
from tensorscope.session.extraction import function_parts
from tensorscope.session.run import Run
from tensorscope.views.reports.findings import FindingList
from tensorscope.views.reports.function import function_report
from tensorscope.views.reports.parts import PlainText
from tensorscope.views.tables.findings_table import findings_table

if TYPE_CHECKING:
    import onnx


class ArgumentError(UsageError):
    """A function was called with the wrong arguments. `findings` has a row for each fault."""

    def __init__(self, name: str, findings: Sequence[Finding]) -> None:
        self._found = [replace(found, op=name) for found in findings]
        self.findings = findings_table(self._found)
        super().__init__(name, findings)

    def __str__(self) -> str:
        headline = f"{self.args[0]} cannot take these arguments."
        return "\n\n".join([headline, FindingList(self._found).text()])


class Function(ExtractedModule):
    """A part of a traced model that can be called, trained and exported. `trace.extract` makes it.

    It is an `nn.Module` with its own copy of every weight that it uses.

    Attributes:
        name: The name that you gave, else the cluster's or the range of steps.
        attributes: Its module, first and last step, mode, and the module's plain settings.
        source: The traced ops as one module class.

    >>> block = trace.extract("transformer.h.3")
    >>> block(*block.example_inputs)
    """

    gradient: GradientRule | None
    """If set, `gradient(inputs, outputs, output_gradients)` gives the gradients of the inputs."""

    def __init__(self, parts: FunctionParts) -> None:
        super().__init__(parts)
        self.source: str = PlainText(parts.listing.source)

    @property
    def example_inputs(self) -> tuple[torch.Tensor, ...]:
        """The tensors that it got in the traced run."""
        return examples_of(self).inputs

    @property
    def signature(self) -> Signature:
        """The name, shape and dtype of each of its `inputs` and `outputs`."""
        return signature_of(self)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes its inputs by position or by name, and gives a tensor or a tuple of them.

        Args:
            *args: Tensors, in the order of `signature.inputs`.
            **kwargs: Tensors, by their names there.

        Returns:
            The only output, or a tuple in the order of `signature.outputs`.

        Raises:
            UsageError: If the arguments do not fit. Its `findings` has a row for each fault.
        """
        return call_function(self, args, kwargs, ArgumentError)

    def to_onnx(self, path: str | os.PathLike[str]) -> Path:
        """Write an ONNX model with this signature, and return its path.

        Args:
            path: The file, which is replaced if it exists. Missing folders are made.

        Returns:
            The file's path.

        Raises:
            UsageError: If torch cannot export one of its ops.
            SaveError: If the file cannot be written. An earlier one is then as it was.

        >>> block.to_onnx("block.onnx")
        """
        from tensorscope.extraction.onnx_export import write_onnx

        return write_onnx(self, path)

    def add_to(
        self,
        model: "onnx.ModelProto",
        inputs: Sequence[str] | None = None,
        outputs: Sequence[str] | None = None,
    ) -> "onnx.FunctionProto":
        """Define it as a local function of an ONNX model, unless it is one already, and return the
        definition. Given the names of values, also add a node that calls it.

        Args:
            model: The model to change, as `onnx.load` gives it.
            inputs: For each input, the name of one of the model's values.
            outputs: For each output, a new name.

        Returns:
            The function's definition, in the domain `tensorscope`.

        Raises:
            UsageError: If the names do not fit, or torch cannot export it at the model's opset.
                The model is then as it was.

        >>> block.add_to(model, inputs=["x"], outputs=["y"])
        """
        from tensorscope.extraction.onnx_functions import add_to_model

        return add_to_model(self, model, inputs, outputs)

    def close(self) -> None:
        """Free its weights and examples. It cannot be used after that."""
        self.body, self.examples = nn.Module(), None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        is_closed = self.examples is None
        return f"Function {self.name}, closed" if is_closed else f"Function {self.signature}"

    def _repr_html_(self) -> str | None:
        if self.examples is None:
            return None
        return function_report(
            self.signature, summary_of(self), self.attributes, self.source
        ).html()


def extract(
    run: Run,
    cluster: str | None,
    inputs: Sequence[int] | None,
    outputs: Sequence[int] | None,
    name: str | None,
) -> Function:
    """What `trace.extract` returns for these arguments."""
    return Function(function_parts(run, cluster, inputs, outputs, name))
