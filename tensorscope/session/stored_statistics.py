"""Reads the weights that a graph describes without their statistics."""

from collections.abc import Callable, Sequence

import torch

from tensorscope.errors import LoadError
from tensorscope.graph.stored import summary_of
from tensorscope.record.notation import statistics_text
from tensorscope.session.run import Run
from tensorscope.session.setup import Setup
from tensorscope.torch_compat.internals import no_torch_function


def of_file(setup: Setup, names: Sequence[str]) -> list[str]:
    """The statistics of an ONNX file's tensors, as text. No other is read."""
    from tensorscope.onnx.hierarchy.stored_tensors import tensor_reader  # it loads ONNX

    assert setup.loaded.onnx is not None
    read = tensor_reader(setup.loaded.onnx.contents_with_data())
    return [_text(read, name) for name in names]


def of_run(run: Run, names: Sequence[str]) -> list[str]:
    """The same of a run's parameters. Raises `ReplayError` if they have changed since."""
    replayer = run.require_replayer()
    replayer.require_same_weights(replayer.tape.segments)
    parameters = dict(replayer.names.parameters())
    return [_text(parameters.get, name) for name in names]


def _text(read: Callable[[str], torch.Tensor | None], name: str) -> str:
    try:
        with no_torch_function():
            summary = None if (tensor := read(name)) is None else summary_of(tensor)
    except LoadError as error:
        return str(error)
    return "Its elements cannot be read." if summary is None else statistics_text(summary)
