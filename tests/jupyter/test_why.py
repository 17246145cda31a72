import pytest
import torch
import transformers
from torch import nn

from tensorscope import Trace
from tensorscope.session.postmortem import rerun_crashed_call

RERUN = "This is a rerun"


def test_an_ordinary_crash_is_rerun_and_explained_each_time(kernel):
    kernel.attempt("model(bad)")
    for _ in range(2):
        shown = kernel.run("%tensorscope why").text
        assert "[matmul-inner-size] linear in 0.attn" in shown
        assert shown.count("Note:") == shown.count(RERUN) == 1


def test_a_model_of_torchs_own_modules_is_placed_at_its_call(kernel):
    crashed = kernel.attempt("net = nn.Sequential(nn.Linear(4, 2))\nnet(bad)")
    assert f"linear in 0 (In[{crashed.count}]:2)" in kernel.run("%tensorscope why").text


def test_typos_after_the_crash_do_not_replace_it(kernel):
    for cell in (
        "model(bad)",
        "%tensorscope wyh",
        "ts.load(None)",
        "why not",
        "ts.trace(model, x)",
    ):
        kernel.attempt(cell)
    assert "matmul-inner-size" in kernel.run("%tensorscope why").text


def test_the_extension_can_be_loaded_after_the_crash(kernel):
    kernel.run(
        "workspace.listeners.clear()\n"
        "get_ipython().events.unregister('post_run_cell', history._after_cell)"
    )
    kernel.attempt("model(bad)")
    assert "matmul-inner-size" in kernel.run("%reload_ext tensorscope\n%tensorscope why").text


@pytest.mark.parametrize(
    "cell",
    [
        "with ts.load(model).record():\n    model(x.double())",
        "%%tensorscope\nmodel(x.double())",
        "%tensorscope load model\n%tensorscope run x.double()",
        "ts.trace(model, x.double()).output",
    ],
)
def test_the_newest_failure_wins_and_a_traced_one_is_not_rerun(kernel, cell):
    kernel.attempt("model(bad)")
    kernel.attempt(cell)
    shown = kernel.run("%tensorscope why").text
    assert "dtype-mismatch" in shown
    assert RERUN not in shown
    kernel.attempt("model(bad)")
    assert "matmul-inner-size" in kernel.run("%tensorscope why").text


def test_a_crash_that_cannot_be_rerun_gets_advice(kernel):
    kernel.attempt("x + bad")
    assert "Put %%tensorscope at the top" in kernel.attempt("%tensorscope why").error
    kernel.attempt("old = ts.trace(model, bad)\nts.trace(model, x)\nold.output")
    assert "from an earlier trace" in kernel.attempt("%tensorscope why").error


def crash(call):
    with pytest.raises((RuntimeError, IndexError)) as caught:
        call()
    return caught.value


def test_the_rerun_leaves_the_model_the_input_and_the_generator_alone():
    layers = [nn.Dropout(inplace=True), nn.BatchNorm1d(3), nn.Linear(4, 1)]
    model, x = nn.Sequential(*layers), torch.ones(8, 3)
    error = crash(lambda: model(x))

    def state():
        return [t.clone() for t in (x, torch.get_rng_state(), *model.state_dict().values())]

    before = state()
    assert Trace(rerun_crashed_call(error)).findings.module.tolist() == ["2"]
    assert all(map(torch.equal, before, state()))


class Converting(nn.Linear):
    def forward(self, x):
        return torch.from_numpy(super().forward(x).numpy()).view(5)


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (torch.enable_grad, "requires grad"),
        (torch.no_grad, "invalid for input of size 2"),
        (torch.inference_mode, "invalid for input of size 2"),
    ],
)
def test_the_rerun_finds_the_grad_mode_of_the_crash(mode, message):
    model = Converting(2, 2)
    with mode():
        error = crash(lambda: model(torch.ones(2)))
    trace = Trace(rerun_crashed_call(error))
    assert message in str(trace.error)
    assert len(trace.notes) == 1


def test_a_crash_that_does_not_repeat_says_so():
    model = nn.Linear(4, 1)
    error = crash(lambda: model(torch.ones(3)))
    model.weight = nn.Parameter(torch.ones(1, 3))
    trace = Trace(rerun_crashed_call(error))
    assert trace.error is None
    assert "did not raise the same error (RuntimeError)" in trace.notes[-1]


def test_an_error_that_wraps_the_models_is_followed():
    wrapper = ValueError("The epoch failed")
    wrapper.__cause__ = crash(lambda: nn.Linear(4, 1)(torch.ones(3)))
    assert Trace(rerun_crashed_call(wrapper)).findings.check.tolist() == ["matmul-inner-size"]


def test_a_crash_in_generate_is_rerun_at_its_own_token():
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 4, "vocab_size": 8, "n_positions": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)
    model = transformers.GPT2LMHeadModel(config).eval()
    error = crash(lambda: model.generate(torch.tensor([[1, 2]]), max_new_tokens=9))
    for _ in range(2):
        trace = Trace(rerun_crashed_call(error))
        assert trace.findings[["module", "check"]].values.tolist() == [
            ["transformer.wpe", "index-range"]
        ]
        assert "holds 4" in trace.findings.details[0]
        assert len(trace.notes) == 1
