"""The steps and edits of a pass so far, which a replay has to reproduce."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import torch

from tensorscope.hooks.edits import Edit
from tensorscope.record.notation import listed
from tensorscope.record.steps import Step, Value
from tensorscope.replay.verifier import difference, live_operands, statistics_difference
from tensorscope.replay.weights import WeightsChecksum
from tensorscope.torch_compat.nesting import Arguments
from tensorscope.tracing.ops import identify


class OutsideOperands:
    """The inputs and parameters that one step read, to tell later whether they have changed.

    Without statistics nothing else would show that. Each step has its own checksum, so that a
    change to a weight which the pass has yet to read is no divergence.
    """

    def __init__(self, operands: Sequence[tuple[Value, torch.Tensor]]) -> None:
        self.names = [value.name for value, _ in operands]
        self.checksum = WeightsChecksum([tensor for _, tensor in operands])
        self.checksum.parameters = ()  # an offloader frees each weight after its use

    @classmethod
    def of(cls, step: Step, arguments: Arguments) -> Self | None:
        """None if the step has none. Buffers are expected to change, and so are left out."""
        operands = [
            (value, tensor)
            for value, tensor in live_operands(step, arguments)
            if value.step is None and value.origin in ("input", "parameter")
        ]
        return cls(operands) if operands else None

    def written_since(self, earlier: Self) -> str:
        """The end of a sentence that names what has changed; empty if nothing has."""
        # A parameter that was replaced during a pass has no name in that pass.
        pairs = zip(self.names, earlier.names, strict=False)
        names = [new or old or "a parameter" for new, old in pairs]
        versions = zip(names, self.checksum.versions, earlier.checksum.versions, strict=False)
        for name in (name for name, new, old in versions if new != old):
            return f"{name}, which has been written to since"
        if self.checksum.matches(earlier.checksum):
            return ""
        return (
            f"{listed(names)}, {'one of which' if names[1:] else 'which'} has been written to "
            "since, as by a fused optimizer or through `.data`"
        )


@dataclass
class PassHistory:
    """What earlier passes of one debugger did, by moment, which is the number of an event."""

    last_moment: int = 0  # the furthest that any pass has come
    steps: list[tuple[int, Step]] = field(default_factory=list)  # each with its moment
    user_edits: dict[int, list[Edit]] = field(default_factory=dict)  # by moment
    # By the moment before, the point's name and its side.
    hook_edits: dict[tuple[int, str, str], list[Edit]] = field(default_factory=dict)
    operands: dict[int, OutsideOperands] = field(default_factory=dict)  # by step
    opened: set[tuple[int, str]] = field(default_factory=set)  # composites that were stepped into
    fires_callbacks_again: bool = False

    def moment_of(self, step: int) -> int:
        return self.steps[step][0]

    def position_at(self, moment: int) -> int:
        return bisect.bisect_right(self.steps, moment, key=lambda entry: entry[0]) - 1

    def was_measured(self, step: int) -> bool:
        return step < len(self.steps) and any(x.stats for x in self.steps[step][1].outputs)

    def has_edits_until(self, moment: int) -> bool:
        """Whether the values that were put in up to there all fitted in the budget."""
        made = [*self.user_edits.items(), *((key[0] + 1, x) for key, x in self.hook_edits.items())]
        return all(x.tensor is not None for at, edits in made if at <= moment for x in edits)

    def forget_after(self, moment: int) -> None:
        """Drop what came later, since from here on the pass will go differently."""
        self.last_moment = min(self.last_moment, moment)
        while self.steps and self.steps[-1][0] > moment:
            self.operands.pop(self.steps.pop()[1].index, None)
        self.user_edits = {at: edits for at, edits in self.user_edits.items() if at <= moment}
        self.hook_edits = {key: edits for key, edits in self.hook_edits.items() if key[0] < moment}

    def missing_step(self, moment: int, step: int) -> str:
        """For a replay's moment that is no op: how that diverges, if an op came here before."""
        if step < len(self.steps) and self.moment_of(step) == moment:
            return f"step {step} ({self.steps[step][1].op}) did not run"
        return ""

    def divergence(self, moment: int, step: Step, operands: OutsideOperands | None) -> str:
        """How a step of a replay diverges from what happened before; empty if it does not."""
        if step.index >= len(self.steps):
            return f"{step.op} ran as step {step.index}, which was not there before"
        at, original = self.steps[step.index]
        if how := difference(original, step):
            return how
        if at != moment:
            return f"other modules ran before step {step.index}"
        if original.call and step.call and original.call.training != step.call.training:
            return f"step {step.index} ran in {'train' if step.call.training else 'eval'} mode"
        # Other calls of the model move its counters. If that matters, a later step will show it.
        if identify(step.func).in_place and step.operands and step.operands[0].origin == "buffer":
            return ""
        earlier = self.operands.get(step.index)
        if earlier and operands and (written := operands.written_since(earlier)):
            return f"step {step.index} ({step.op}) read {written}"
        for before, now in zip(original.outputs, step.outputs, strict=True):
            if how := statistics_difference(f"step {step.index} ({step.op})", before, now.stats):
                return how
        return ""
