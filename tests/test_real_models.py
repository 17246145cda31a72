"""Pretrained models from Hugging Face give the same bits traced and untraced."""

import pickle

import pytest
import torch

import tensorscope as ts
from tests.zoo import check_statistics, marks, same, seen_by_torch


def tensors_of(output):
    return {key: x for key, x in output.items() if isinstance(x, torch.Tensor)}


@torch.no_grad()
def test_a_hooked_run_and_its_replay_are_bit_identical(real_model):
    model, inputs = real_model
    expected, before = model(**inputs), marks(model)
    outputs = seen_by_torch(model, **inputs)
    leaves = [name for name in outputs if not list(model.get_submodule(name).children())]
    name = leaves[len(leaves) // 2]
    scope = ts.load(model)
    scope.hook(name)
    trace = scope.run(**inputs)

    assert type(trace.output) is type(expected)
    same(tensors_of(trace.output), tensors_of(expected))
    assert trace.findings.empty
    assert marks(model) == before
    assert set(trace.modules.module) == set(outputs)

    call = trace.modules.query("module == @name").iloc[-1]
    same([trace.tensors[name], trace.value(call.stop - 1)], [outputs[name]] * 2)
    check_statistics(call, outputs[name])


@torch.no_grad()
def test_after_an_error_and_an_interrupt_the_model_is_unmarked_and_pickles(real_model):
    def interrupt(name, tensor, layer):
        raise KeyboardInterrupt

    model, inputs = real_model
    expected, before, scope = model(**inputs), marks(model), ts.load(model)
    key, first = next(iter(inputs.items()))
    wrong = inputs | {key: first.double()[..., :1]}
    with pytest.raises((RuntimeError, ValueError)) as untraced:
        model(**wrong)
    trace = scope.run(**wrong)
    assert repr(trace.error) == repr(untraced.value)
    assert trace.findings.severity[0] == "error"

    scope.hook("*.1.*", interrupt)
    with pytest.raises(KeyboardInterrupt):
        scope.run(**inputs)

    assert marks(model) == before
    same(tensors_of(pickle.loads(pickle.dumps(model))(**inputs)), tensors_of(expected))


@pytest.mark.parametrize("sample", [False, True])
def test_generate(pretrained, sample):
    def generate():
        torch.manual_seed(1)
        options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 50256}
        return model.generate(prompt, max_new_tokens=4, do_sample=sample, **options)

    model, prompt = pretrained("distilbert/distilgpt2"), torch.tensor([[464, 3139, 286, 4881]])
    expected, scope = generate(), ts.load(model)
    assert len(scope.hook("*.attn").names) == 6
    with scope.record() as trace:
        found = generate()

    same([found.sequences, found.logits], [expected.sequences, expected.logits])
    assert trace.findings.empty
    assert [x.shape[1] for x in trace.tensors.all("transformer.h.5.attn")] == [4, 1, 1, 1]
    last = trace.steps.query("module == 'lm_head'").index[-1]
    same(trace.value(last)[:, -1], expected.logits[-1])
