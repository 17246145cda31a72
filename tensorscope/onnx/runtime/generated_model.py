"""An ONNX model as a PyTorch module with its source."""

import functools
import hashlib
import linecache
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir
import torch
from torch import nn

from tensorscope.onnx.lowering.lower import lower
from tensorscope.onnx.lowering.printer import ModelListing, compiled, print_program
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
    listing = print_program(lower(model))
    source = listing.source
    filename = f"<onnx model {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    # With no time of change, `linecache.checkcache` leaves the entry alone.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, object] = {"__name__": "onnx_model"}
    exec(compiled(source, filename), namespace)
    model_class = namespace["Model"]
    assert isinstance(model_class, type)
    return Generated(listing, filename, model_class)
