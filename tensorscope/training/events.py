"""What happens in a training loop, as the metrics and the detectors are told of it.

Parameters are known by id wherever an event outlives its iteration, so that a watch does not hold
a model that the loop has dropped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tensorscope.record.steps import Record, Site
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.module_names import Names
from tensorscope.tracing.tracer import Tracer


@dataclass(slots=True, eq=False)
class Call:
    """A call that the loop makes of a module, with no other round it.

    Attributes:
        arguments: Emptied once the call has returned.
        trains: Whether autograd records it.
        steps: Its steps in the audit that has it, if one does.
    """

    module: nn.Module
    arguments: Arguments
    site: Site
    trains: bool
    steps: range = range(0)


@dataclass(slots=True, eq=False)
class Backward:
    """One backward pass.

    Attributes:
        reading: Its loss as one number, unscaled and still on its device.
        losses: What is differentiated. This and `nodes` are emptied once the pass has run.
        nodes: Its autograd graph, from the losses outwards.
        leaves: What the graph accumulates into. Once the pass has run, those that have a gradient.
            Emptied as its iteration ends. A reentrant checkpoint hides its own.
        parameter_ids: Of the leaves that are parameters or, if none is, of all.
        for_input: Whether a leaf that is no parameter has got a gradient too.
        held: What the call log keeps for a replay.
        loss: The value of `reading`, once an update has fetched it.
        is_read: Whether the loop's own code has looked at a `.grad` since.
        cleared_at: Where the last of its gradients were cleared, if no update had applied them.
        clearing: The same number for the passes that were cleared together.
    """

    site: Site
    reading: torch.Tensor
    losses: Sequence[torch.Tensor]
    nodes: Sequence[Any]
    leaves: Sequence[torch.Tensor]
    is_scaled: bool = False
    parameter_ids: frozenset[int] = frozenset()
    for_input: bool = False
    held: Any = None
    loss: float = math.nan
    is_read: bool = False
    cleared_at: Site | None = None
    clearing: int = 0
    cleared_ids: set[int] = field(default_factory=set)


@dataclass(slots=True, eq=False)
class Clip:
    """A call that clips gradients, before it runs."""

    op: str
    parameters: Sequence[torch.Tensor]
    limit: float
    site: Site


@dataclass(slots=True, eq=False)
class Update:
    """An optimizer's step, or the loop's own writes to weights that have gradients.

    Attributes:
        optimizer: None for an update by hand.
        parameters: Those of the optimizer. By hand, all with a gradient and, once it has ended,
            those that were written to.
        passes: The backward passes that it follows. Those of another optimizer's, if it `shares`.
        unchecked: The passes since the update before it.
        norms: Of each gradient as it is applied, by the parameter's id. It also has the other
            leaves of the passes.
        rates: The learning rate of each parameter group; NaN where it is no number.
        scale: What a GradScaler's `step` found the gradients still multiplied by.
        shares: Whether an earlier update has ended the same iteration.
        repeats: Whether that had the same parameters, as when a closure is evaluated again.
        retracts: Whether the updates by hand before it have turned out to be parts of it.
        skipped: Whether a GradScaler keeps it from the weights.
    """

    site: Site
    optimizer: Optimizer | None
    parameters: Sequence[torch.Tensor]
    iteration: int = 0
    passes: Sequence[Backward] = ()
    unchecked: Sequence[Backward] = ()
    norms: dict[int, float] = field(default_factory=dict)
    rates: Sequence[float] = ()
    scale: float = 1.0
    shares: bool = False
    repeats: bool = False
    retracts: bool = False
    skipped: bool = False


@dataclass(frozen=True)
class ShardedStep:
    """What an optimizer that keeps the gradients to itself tells of its step.

    Attributes:
        norm: Of all gradients, unscaled and before clipping to `limit`, unless that is 0.
        scale: Of the next loss.
        skipped: Whether it has found a NaN or inf, and leaves the weights alone.
    """

    groups: Sequence[dict[str, Any]]
    norm: float | torch.Tensor | None
    limit: float
    scale: float
    skipped: bool


@dataclass(eq=False)
class Audit:
    """A stretch of the loop that the full tracer records, with statistics, as it runs.

    It has the ops between the module calls too, and each `backward` is a step. The statistics of
    tensors on an accelerator arrive as it ends.

    Attributes:
        calls: The outermost ones.
        update: The one that ended it, if any did.
        is_whole: Whether it saw every differentiated op from one update to the next. A graph can
            still be older, as a GAN's generator runs before the discriminator's step.
    """

    iteration: int
    is_whole: bool
    tracer: Tracer = field(init=False)
    calls: list[Call] = field(default_factory=list)
    passes: list[Backward] = field(default_factory=list)
    update: Update | None = None

    @property
    def record(self) -> Record:
        return self.tracer.record

    @property
    def names(self) -> Names:
        return self.tracer.names
