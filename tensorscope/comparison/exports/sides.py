"""A model and its export, as the experiments on them need them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorscope.comparison.exports.call_inputs import CallInputs
from tensorscope.comparison.exports.other_sizes import FreeAxes
from tensorscope.comparison.exports.output_match import OutputMatch, Outputs
from tensorscope.comparison.exports.python_reads import LoggedRun, Read, ReadLogger
from tensorscope.comparison.result import Result
from tensorscope.torch_compat.nesting import Arguments


class RefusedInputError(Exception):
    """An export says that it is not made for an input, so it has no wrong result for it."""


@dataclass(frozen=True)
class Export:
    """A graph: an ONNX file, TorchScript or an exported program.

    Attributes:
        run: Gives its outputs, or None if it crashes. It may raise `RefusedInputError`.
        free_axes: Those of the inputs that it lets vary.
        declares_axes: Else it takes any size, and only the model can say which are valid.
        is_traced: It holds a constant wherever the model reads a value into Python.
        has_control_flow: It has branches or loops of its own, which may be the model's.
    """

    run: Callable[[Arguments], Outputs | None]
    free_axes: FreeAxes
    declares_axes: bool
    is_traced: bool
    has_control_flow: bool


@dataclass(frozen=True)
class Sides:
    """An export, and what it was made from.

    Attributes:
        source: The Python model; or the reference, if both sides are graphs.
        role: Whether the source is the "reference" or the "candidate".
        compare: The whole comparison, on any arguments.
    """

    source: ReadLogger | Export
    export: Export
    role: str
    inputs: CallInputs
    match: OutputMatch
    compare: Callable[[Arguments], Result]

    def first_run(self) -> LoggedRun:
        """The source's, on the given inputs."""
        if isinstance(self.source, ReadLogger):
            return self.source.first_run(self.inputs.arguments)
        return self.run_source(self.inputs.arguments)

    def run_source(
        self, arguments: Arguments, watched: Sequence[Read] = (), by_line: bool = False
    ) -> LoggedRun:
        if isinstance(self.source, ReadLogger):
            return self.source.run(arguments, watched=watched, by_line=by_line)
        try:
            return LoggedRun(outputs=self.source.run(arguments))
        except RefusedInputError:
            return LoggedRun()

    def reproduces(self, run: LoggedRun, exported: Outputs | None) -> bool:
        """Whether a run of the source ended as the export did."""
        if exported is None or run.outputs is None:
            return exported is None and run.raised
        return self.match.agree(run.outputs, exported)
