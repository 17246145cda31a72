"""Finds a latent that is sampled without the reparameterisation that would train its encoder."""

from collections.abc import Sequence, Set

from tensorscope.checks.silent.producers import has_weights, upstream
from tensorscope.record.steps import Record, Step, Value


def fixed_sample(connected: Set[Value], record: Record, losses: Sequence[Value]) -> Step | None:
    """The first normal draw, if it goes on into other layers with no gradient back to its mean.

    The encoder still has a gradient, from the KL term, so no parameter shows the fault. A policy
    gradient takes the draw's log-probability instead, and an autoregressive model gives the draw to
    the layers that it came from.
    """
    draw = next((x for x in record.steps if x.op == "normal" and x.operands and x.outputs), None)
    if draw is None:
        return None
    trained = connected & upstream(losses, record, connected.__contains__).keys()
    before = upstream(draw.operands, record)
    if not any(x.step is not None and x in trained for x in before):
        return None
    carriers: set[Value] = set(draw.outputs)
    weights: set[Value] = set()
    for step in record.steps[draw.index :]:
        if carriers.isdisjoint(step.operands):
            continue
        if step.op == "sub" and not trained.isdisjoint(step.operands):
            return None
        if has_weights(step):
            weights.update(x for x in step.operands if x.origin == "parameter")
        else:
            carriers.update(step.outputs)
    return draw if not trained.isdisjoint(weights) and weights.isdisjoint(before) else None
