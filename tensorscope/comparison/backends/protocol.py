"""What a comparison asks of whatever runs one of its sides."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from tensorscope.comparison.backends.deviation import Deviation
from tensorscope.comparison.outline import Activation, Crash, RunOutline

Visit = Callable[[Activation, torch.Tensor], None]


@dataclass(frozen=True)
class UntracedOutputs:
    """What a side returns when nothing looks inside it.

    Attributes:
        tensors: On the CPU, under the labels of the outline's outputs.
        ran_compiled: Dynamo ran some of the call compiled.
        other_rng: The call drew other random numbers than it does op by op.
        deviations: Inside compiled code, which `visit` applies. None if they could not be had.
        is_stale: The same code gives other outputs when it is compiled anew.
        unsaturated: Runs it again with slower int8 kernels, whose sums cannot overflow.
    """

    tensors: Mapping[str, torch.Tensor]
    ran_compiled: bool = False
    other_rng: bool = False
    deviations: Mapping[Activation, Deviation] | None = None
    is_stale: bool = False
    unsaturated: "Callable[[], UntracedOutputs | Crash] | None" = None


class Backend(Protocol):
    """Runs one side on its inputs. Every run starts from the same state and changes nothing."""

    def outline(self) -> RunOutline:
        """Run op by op, keeping no tensor."""

    def visit(self, activations: Collection[Activation], visit: Visit) -> None:
        """Run again, and show each of these as it is made. What `visit` writes to it goes on."""

    def run_untraced(self, in_callers_modes: bool) -> UntracedOutputs | Crash:
        """Run as the user's own call would: compiled, fused or optimised.

        It runs without gradients, unless `in_callers_modes`.
        """
