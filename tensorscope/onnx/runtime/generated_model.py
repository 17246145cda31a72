"""An ONNX model as a PyTorch module with its source."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import nn

from tensorscope.codegen.compiling import executed
from tensorscope.onnx.lowering.lower import lower
from tensorscope.onnx.lowering.printer import ModelListing, print_program
from tensorscope.onnx.ops.catalog import load_operators
from tensorscope.onnx.reader.weights import to_torch


@dataclass(frozen=True)
class Generated:
    """Compiled source. No weight is read until `module` or `state` is used."""

    listing: ModelListing
    filename: str
    """What tracebacks and steps give as the file."""
    model_class: type[nn.Module]

    @property
    def source(self) -> str:
        return self.listing.source

    @functools.cached_property
    def module(self) -> nn.Module:
        """The model with the file's weights, on the CPU."""
        return self.instantiate(self.state())

    def state(self) -> dict[str, torch.Tensor]:
        """Read the weights, by their key in the state dict."""
        weights = self.listing.weights.items()
        return {key: to_torch(value.tensor) for key, value in weights if value.tensor is not None}

    def instantiate(self, state: Mapping[str, torch.Tensor]) -> nn.Module:
        """A new model that holds these very tensors, on whichever device they are."""
        module = self.model_class()
        # Fields bring their own state.
        module.load_state_dict({**module.state_dict(), **state}, assign=True)
        return module.eval()


def build(model: ir.Model) -> Generated:
    """Write and compile a model that `read_model` returned. Tracebacks can show its source."""
    load_operators()
    listing = print_program(lower(model))
    namespace, filename = executed(listing.source, "onnx model")
    return Generated(listing, filename, namespace["Model"])
