"""Says why two replicas' weights differ, where the ranks' samples show it."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensorscope.checks.catalog import define
from tensorscope.record.notation import counted, listed, number_text
from tensorscope.training.distributed.replica_samples import Line, Sample

OUT_OF_SYNC = define(
    "ranks-out-of-sync", "The replicas of a model have different weights on two ranks.", "warning"
)


@dataclass(frozen=True)
class Drift:
    """A finding as text, so that the rank that has made it can give it to the others.

    Attributes:
        may_be_meant: Local SGD looks the same, until it averages the weights.
    """

    details: str
    module: str
    iteration: int
    line: Line
    cause: str = ""
    hint: str = ""
    may_be_meant: bool = False


def explained(
    first: Sample, second: Sample, names: Sequence[str], at_start: Collection[str], start: int
) -> Drift:
    """Of the parameters `names`, those `at_start` differed in the iteration `start` already."""
    pair = f"ranks {first.rank} and {second.rank}"
    shown = listed((f"`{x}`" for x in names), most=3)
    verb = "differs" if len(names) == 1 else "differ"
    details = f"{shown} {verb} between {pair}, so each rank is training a model of its own."
    owners = [x.rpartition(".")[0].replace(".", "/") for x in names]
    module = posixpath.commonpath(owners).replace("/", ".")
    latest = max(first.iteration, second.iteration, 1) - 1
    unreduced = next((x for x in (first, second) if x.unreduced), None)
    is_local = unreduced is not None and (
        unreduced.unreduced == "no_sync" or unreduced.was_wrapper_called
    )

    def drift(cause: str, hint: str, iteration: int = latest, line: Line = first.line) -> Drift:
        return Drift(details, module, iteration, line, cause, hint, is_local)

    if set(names) <= {*first.added, *second.added}:
        return drift(
            "DistributedDataParallel neither broadcasts nor reduces a parameter that is added "
            "to the model after wrapping.",
            "Finish building the model before you wrap it.",
        )
    if unreduced is not None:
        cause, hint = _UNREDUCED[unreduced.unreduced]
        return drift(cause, hint, unreduced.unreduced_iteration, unreduced.unreduced_line)
    if at_start:
        return drift(
            "The difference was there before the first update, and equal gradients keep it.",
            "Set the weights first, and then wrap the model with `init_sync=True` or broadcast "
            "them from one rank. Load a checkpoint on every rank.",
            start,
        )
    if first.steps != second.steps:
        more, fewer = sorted((first, second), key=lambda x: -x.steps)
        return drift(
            f"Rank {more.rank} has made {counted(more.steps, 'update')}, and rank {fewer.rank} "
            f"{fewer.steps or 'none'}.",
            "Every rank must take, or skip, the same steps.",
            line=more.step_line,
        )
    if first.unfrozen > 0:
        return drift(
            f"{counted(first.unfrozen, 'parameter')} needed no gradient when "
            "DistributedDataParallel wrapped the model, and it reduces only those that did.",
            "Wrap the model again after unfreezing.",
        )
    rates = [listed(map(number_text, dict.fromkeys(x.rates))) for x in (first, second)]
    if rates[0] != rates[1]:
        return drift(
            f"The learning rate is {rates[0]} on rank {first.rank} and {rates[1]} on rank "
            f"{second.rank}.",
            "Step the scheduler on every rank, and give it the same metric on each.",
            line=first.step_line,
        )
    return drift(
        "",
        "Look for what one rank alone does to the gradients or the weights, and for random "
        "numbers or saved state in the optimizer that the ranks do not share.",
    )


_UNREDUCED = {
    "bypass": (
        "This call goes round the DistributedDataParallel wrapper, so no gradient is reduced.",
        "Call the wrapper, and not the module inside it.",
    ),
    "no_sync": (
        "The last forward pass before a step ran under `no_sync`, so its gradients were not "
        "reduced, and the weights have not been averaged since.",
        "Run the last forward and backward pass of each step outside `no_sync`.",
    ),
}
