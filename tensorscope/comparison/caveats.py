"""Words what a comparison did not check, for its headline."""

from collections.abc import Iterator, Sequence

from tensorscope.comparison.matching.pairing import Pairing
from tensorscope.comparison.outline import Activation
from tensorscope.comparison.result import Caveat, Unpaired
from tensorscope.record.notation import counted, listed

_ENDINGS = {"interrupted": "was interrupted", "stopped": "was stopped", "truncated": "is truncated"}


def pairing_caveats(pairing: Pairing, unpaired: Sequence[Unpaired]) -> Iterator[Caveat]:
    """Those that any comparison can have, of models or of traces."""
    runs, outputs = pairing.sides.items(), [x for x in pairing.pairs if x.is_output]
    for side, run in runs:
        if run.gap is not None:
            clause = f"the {side} trace {_ENDINGS[run.gap.kind]}"
            yield Caveat("unfinished", clause, f"{run.gap.text} What came later was not compared.")
    left_out = [x for x in unpaired if x.is_output]
    if not pairing.ends_early and (left_out or not outputs):
        yield _unpaired_outputs(left_out)
    statistics = [(x.reference.stats, x.candidate.stats) for x in outputs]
    if any(ours and theirs and ours.nan and theirs.nan for ours, theirs in statistics):
        text = "Both sides give NaN, which can hide a difference. `ts.trace` finds the first NaN."
        yield Caveat("nan", "both sides give NaN", text)
    elif any(_is_all_inf(x.reference) and _is_all_inf(x.candidate) for x in outputs):
        text = "An output is infinite throughout on both sides, which can hide a difference."
        yield Caveat("nan", "both sides give only inf", text)
    has_insides = any(x.consumers for _, run in runs for op in run.operations for x in op.outputs)
    if has_insides and outputs and len(outputs) == len(pairing.pairs):
        text = "Only the outputs could be paired. Say what else belongs together with `mapping`."
        yield Caveat("only outputs", "only the outputs could be paired", text)


def compiled(sides: Sequence[str]) -> Caveat:
    return Caveat(
        "compiled",
        "only the outputs of compiled code were compared",
        f"The compiled code of the {listed(sides, 'and the')} gives other outputs when it is "
        "compiled anew to show the tensors inside it. So those rows come from running it eagerly, "
        "and only the `compiled output` rows have the values that it really computes.",
    )


def ran_eagerly(side: str, in_trace: bool) -> Caveat:
    why = (
        f"The {side} trace has eager values for its compiled code. Compare the models themselves "
        "to see what that code computes when compiled."
        if in_trace
        else f"Dynamo ran none of the {side} compiled. Its stance may forbid that, or the code may "
        "be past its recompile limit, which `torch.compiler.reset()` undoes."
    )
    return Caveat("not compiled", f"the {side}'s compiled code ran eagerly", why)


def nondeterministic(side: str) -> Caveat:
    return Caveat(
        "nondeterministic",
        f"the {side} is not deterministic",
        f"The {side} gave other outputs in two calls from the same inputs and random state, so a "
        "difference may be chance, and so may agreement. Look for an unseeded generator, or for "
        "state that is kept outside its modules.",
    )


def other_random_numbers(side: str) -> Caveat:
    return Caveat(
        "not compiled",
        f"the {side}'s compiled code could not be checked",
        f"The {side} draws other random numbers when compiled, so its real outputs cannot be "
        "compared, and all rows come from running it eagerly. Call `eval()`, or set "
        "`torch._inductor.config.fallback_random = True` before it is compiled.",
    )


def statistics_only(estimated: int, exact: int) -> Caveat:
    some = f"{counted(estimated, 'tensor')} of {estimated + exact:,} had only statistics"
    return Caveat(
        "statistics",
        some if exact else "only statistics were compared",
        "Tensors that hooks did not keep in both traces were compared only by their statistics. "
        "Those give the least that the error can be, and miss elements that have changed places.",
    )


def unpaired_gradients(names: Sequence[str]) -> Caveat:
    if not (quoted := dict.fromkeys(f"`{x}`" for x in names)):
        text = "No output requires a gradient, or none reaches a parameter or an input."
        return Caveat("gradients", "no gradient was compared", text)
    return Caveat(
        "gradients",
        f"{counted(len(quoted), 'gradient was', 'gradients were')} not compared",
        f"The other side has no parameter with the values of {listed(quoted, most=4)}.",
    )


def eager_gradients(side: str) -> Caveat:
    return Caveat(
        "gradients",
        f"the {side}'s compiled backward pass was not checked",
        f"The {side}'s gradients are those of its eager code. Compiled, it drew other random "
        "numbers, raised an error or did not run.",
    )


def nan_gradients() -> Caveat:
    text = (
        "Both sides give NaN gradients, which can hide a difference. `trace.backward()` finds the "
        "first NaN."
    )
    return Caveat("nan", "both sides give NaN gradients", text)


def gradient_statistics() -> Caveat:
    text = (
        "A trace keeps only the statistics of gradients, which miss elements that changed places."
    )
    return Caveat("statistics", "gradients had only statistics", text)


def _is_all_inf(activation: Activation) -> bool:
    return activation.stats is not None and activation.stats.inf == activation.numel > 0


def _unpaired_outputs(left_out: Sequence[Unpaired]) -> Caveat:
    if not left_out:
        return Caveat("unpaired", "no output was compared", "Neither side returns a tensor.")
    names = dict.fromkeys(x.name for x in left_out)
    clause = f"{counted(len(names), 'output was', 'outputs were')} not compared"
    groups: dict[tuple[str, str], list[str]] = {}
    for x in left_out:
        groups.setdefault((x.side, x.reason), []).append(f"`{x.name}`")
    texts = (f"In the {x}, {why}: {listed(each, most=2)}." for (x, why), each in groups.items())
    return Caveat("unpaired", clause, " ".join(texts))
