"""Calls an ONNX file with the arguments that were written for the other side of a comparison."""

from typing import Any

from tensorscope.loading.placement import placed_inputs
from tensorscope.loading.sources import Loaded
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.module_names import argument_names


def named_arguments(arguments: Arguments, other: Loaded) -> list[tuple[str, Any]]:
    """For an ONNX file: each with the name that the `other` side has for it, if it has one."""
    args, kwargs = placed_inputs(arguments, None, None)
    names = [""] * len(args) if other.onnx else argument_names(other.model, len(args))
    return [*zip(names, args, strict=True), *kwargs.items()]


def runs_in_onnxruntime(loaded: Loaded) -> bool:
    """With a dtype or a device, a file runs as its translation, as it does in its scope."""
    is_on_cpu = loaded.device is None or loaded.device.type == "cpu"
    return loaded.onnx is not None and loaded.dtype is None and is_on_cpu


def translation_call(file: Loaded, other: Loaded, arguments: Arguments) -> tuple[Loaded, Arguments]:
    """The translation of an ONNX file, and the arguments as it takes them."""
    from tensorscope.comparison.backends.onnx_inputs import feeds

    assert file.onnx is not None
    inputs, _ = feeds(file.onnx.contents.graph, named_arguments(arguments, other), file.dtype)
    loaded = file.taking(inputs)
    return loaded, loaded.prepare(((), inputs))
