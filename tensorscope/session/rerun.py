"""What a trace does by running its model again: a step's value, an attention's weights, and a
backward pass."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from tensorscope.checks.gradients import gradients_of
from tensorscope.errors import UsageError, warn
from tensorscope.inspection.attention import AttentionMaps, attention_maps
from tensorscope.inspection.attention_steps import AttentionStep, select_attention
from tensorscope.inspection.tensor_tokens import Spell, TensorTokens, tensor_tokens
from tensorscope.loading.tokenizers import token_texts
from tensorscope.record.gradients import Gradients
from tensorscope.record.notation import counted
from tensorscope.record.steps import Step, Value
from tensorscope.replay.backward import differentiate
from tensorscope.session.run import Run
from tensorscope.torch_compat.nesting import main_tensors


def step_value(run: Run, step: int) -> Any:
    found = _step_with_value(run, step, "value")
    return run.require_replayer().value(found.index)


def step_tensor(
    run: Run, step: int, output: int, tokenizer: Any
) -> tuple[Step, torch.Tensor, TensorTokens | None]:
    """The step, one of its outputs, and the tokens of that if it has any."""
    found = _step_with_value(run, step, "show")
    if output not in range(len(found.outputs)):
        outputs = counted(len(found.outputs), "output")
        raise UsageError(f"There is no output {output!r}: step {found.index} has {outputs}.")
    tensor = main_tensors(run.require_replayer().value(found.index))[output]
    return found, tensor, tokens_of(run, found.outputs[output], tokenizer)


def tokens_of(run: Run, value: Value, tokenizer: Any = None) -> TensorTokens | None:
    return tensor_tokens(run.require_replayer(), value, _speller(run, tokenizer))


def attention_of(run: Run, pattern: str, call: int, tokenizer: Any) -> AttentionMaps:
    if not run.record.suspended:
        run.require_finished("attention")
    if not isinstance(pattern, str):
        raise UsageError(f"A pattern is a string such as '*.attn', not a {type(pattern).__name__}.")
    run.require_replayer()
    return maps_of(run, select_attention(run.record, pattern, call), tokenizer)


def maps_of(run: Run, found: AttentionStep, tokenizer: Any = None) -> AttentionMaps:
    return attention_maps(run.require_replayer(), found, _speller(run, tokenizer))


def add_gradients(run: Run, loss: Callable[[Any], torch.Tensor] | None) -> None:
    replayer, hooks = run.require_replayer(), run.hooks
    assert hooks is not None
    run.require_finished("backward")
    if not run.returned:
        raise UsageError("The forward pass did not finish, so there is nothing to differentiate.")
    if not (loss is None or callable(loss)):
        raise UsageError("`loss` is a function of the output, as in lambda out: out.sum().")
    hooks.sides = ["grad"]
    try:
        found = differentiate(replayer, run.output, loss, [hooks])
    finally:
        hooks.close()
    if found is None:
        warn("No output of the model can be differentiated, so there are no gradients.")
    run.diagnosis.gradients = gradients_of(*found, replayer) if found else Gradients()
    again = {(x.check, x.step) for x in run.diagnosis.gradients.findings}
    run.diagnosis.observed = [x for x in run.diagnosis.observed if (x.check, x.step) not in again]


def _speller(run: Run, tokenizer: Any) -> Spell:
    known = functools.cache(lambda: run.tokenizer() if tokenizer is None else tokenizer)
    return lambda ids: token_texts(ids, known())


def _step_with_value(run: Run, step: int, member: str) -> Step:
    if not run.record.suspended:
        run.require_finished(member)
    steps = run.record.steps
    try:
        found = steps[operator.index(step)]
    except (TypeError, IndexError):
        raise UsageError(
            f"There is no step {step!r}: this trace has {counted(len(steps), 'step')}, from 0."
        ) from None
    if not found.outputs:
        reason = "raised an error" if found.failed else "returns no tensor"
        raise UsageError(f"Step {found.index} ({found.op}) {reason}, so it has no value.")
    return found
