"""A reproducer fails as the run did, from the cause on, and costs the user no file."""

import math
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.checks import test_gradients as gradients
from tests.checks import test_numerics as numerics
from tests.checks.causes.test_bugs import BUGS
from tests.checks.sketches import Net, noise
from tests.extraction.failures import run_in_process
from tests.zoo import Block, marks

X = noise(4, 4)
NONFINITE = numerics.COMPUTED | numerics.FROM_OUTSIDE | numerics.ABSORBED


class Refusal(ValueError):
    pass


def guarded(net, x):
    if x.shape[-1] != net.config.width:
        raise Refusal(f"expected {net.config.width} features, got {x.shape}")


def unpacked(net, x):
    _batch, _length, _width = x.tanh().shape


def wrapped(net, x):
    try:
        x @ x[:2]
    except RuntimeError as error:
        raise Refusal("no good") from error


def after_a_caught_error(net, x):
    try:
        x.view(5)
    except RuntimeError:
        return x.sum(7)


def deep(net, x):
    x = x[:, :3]
    for _ in range(100):
        x = x.tanh()
    return x @ X


def net(body, *args, **members):
    return Net(body, **members), args or (X,)


ERRORS = {
    "a check of the user's": net(guarded, config=SimpleNamespace(width=3)),
    "unpacking": net(unpacked),
    "a missing attribute": net(lambda m, x: m.missing(x)),
    "a missing key": net(lambda m, x: {"a": x}["b"]),
    "plain Python": net(lambda m, x: math.sqrt(-x.shape[0])),
    "a comprehension": net(lambda m, x: [x.shape[axis] for axis in range(3)]),
    "too many arguments for a layer": net(lambda m, x: m.fc(x, x), fc=nn.Linear(4, 4)),
    "too many for a module of the user's": net(lambda m, x: m.a(x, x), a=Block()),
    "too many for a function": net(lambda m, x: deep(m, x, x)),
    "too few for the model": (nn.Bilinear(4, 4, 2), (X,)),
    "the rank for a norm": (nn.BatchNorm2d(4).eval(), (X,)),
    "the dtype for an RNN": (nn.GRU(4, 3, 2, bias=False).double(), (X,)),
    "a mask's dtype": net(
        lambda m, x: m.a(x, mask=x.long()),
        a=nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 1)),
    "a distribution": net(lambda m, x: torch.distributions.Normal(x, x, validate_args=True)),
    "an array": net(lambda m, x: F.linear(np.ones((4, 4)), x)),
    "a caught error first": net(after_a_caught_error),
    "a leaf": net(lambda m, x: m.fc.weight[0].add_(1), fc=nn.Linear(4, 4)),
    "numpy with a gradient": net(lambda m, x: m.fc(x).numpy(), fc=nn.Linear(4, 4)),
    "item of many": net(lambda m, x: 1 if x > 0 else 0),
    "expanded": net(lambda m, x: x.add_(1), X[:1].expand(4, 4)),
    "sliced": net(lambda m, x: x.view(-1), X[:, :3]),
    "transposed": net(lambda m, x: x.view(-1), noise(2, 3, 4).permute(2, 0, 1)),
    "complex": net(lambda m, x: x.relu(), X.to(torch.complex128)),
    "sparse": net(lambda m, x: x.view(-1), X.to_sparse()),
    "many operands": net(lambda m, x: torch.cat([*x.repeat(15, 1), x])),
    "random": net(lambda m, x: X[(torch.rand(99) * 4.1).long()]),
}  # fmt: skip


def fails_alike(trace, tmp_path):
    text, error = run_in_process(trace, tmp_path)
    assert type(error).__name__ == type(trace.error).__name__
    assert str(error) == str(trace.error)
    return text


@pytest.mark.parametrize("name", BUGS)
def test_each_bug_from_its_cause(name, tmp_path):
    trace = BUGS[name].trace()
    text = fails_alike(trace, tmp_path)
    for step in trace.findings.cause_step[:1].dropna():
        assert f"  # {trace.steps.loc[step, 'shape']}" in text.rpartition("\n\n")[2]


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", ERRORS)
def test_errors_of_every_kind(name, tmp_path):
    model, args = ERRORS[name]
    fails_alike(ts.trace(model, *args), tmp_path)


def test_an_error_that_the_model_wrapped_shows_the_ops(tmp_path):
    trace = ts.trace(Net(wrapped), X)
    assert str(run_in_process(trace, tmp_path)[1]) == str(trace.error.__cause__)


def test_a_long_way_keeps_its_two_ends(tmp_path):
    text = fails_alike(ts.trace(Net(deep), X), tmp_path)
    assert "[:, :3]" in text
    assert "Steps 6 to 94 are left out" in text


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_modes_of_the_run(mode, tmp_path):
    with mode():
        trace = ts.trace(Net(lambda m, x: m.fc(x).T @ x[:3], fc=nn.Linear(4, 4)), X)
    fails_alike(trace, tmp_path)


@pytest.mark.parametrize("loss", [lambda y: F.cross_entropy(y.T, X[0].long()), lambda y: y.logits])
def test_an_error_in_a_record_body(loss, tmp_path):
    model = nn.Linear(4, 2)
    with pytest.raises(Exception), ts.load(model).record() as trace:  # noqa: B017, PT011
        loss(model(X))
    fails_alike(trace, tmp_path)


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize("name", NONFINITE)
def test_each_nan_and_inf(name, tmp_path):
    case = NONFINITE[name]
    model, args = (case[0] if isinstance(case, tuple) else case)()
    trace = ts.trace(model, *args)
    if "kernel" in name:  # no script of torch's ops can show what it wrote
        with pytest.raises(ts.UsageError, match="No traced op gave this NaN"):
            trace.reproducer(tmp_path)
        return
    error = run_in_process(trace, tmp_path)[1]
    step = trace.steps.loc[trace.findings.step[0]]
    assert isinstance(error, AssertionError)
    if step.op == "empty_like":  # old memory is data, so the script shows the op that reads it
        assert str(error) in ("setitem gave 12 NaN and 0 inf", "mul gave 1 NaN and 0 inf")
    else:
        assert str(error) == f"{step.op} gave {step.nan} NaN and {step.inf} inf"


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", [name for name, (_, op) in gradients.CASES.items() if op])
def test_each_nan_born_in_backward(name, tmp_path):
    function, op = gradients.CASES[name]
    model = gradients.after_linear(function)
    with torch.no_grad():
        trace = ts.trace(model, X).backward()
    assert str(run_in_process(trace, tmp_path)[1]).startswith(f"the backward of {op} gave")
    assert model.fc.weight.grad is None


def test_the_gradient_that_arrived_from_the_users_loss(tmp_path):
    trace = ts.trace(lambda x: x * 300, X.half()).backward(lambda y: (y.float() * 300).sum())
    assert "0 NaN and 16 inf" in str(run_in_process(trace, tmp_path)[1])


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    ("function", "words"),
    [(gradients.overwritten, "modified by an inplace"), (gradients.distances, "backward of sqrt")],
)
def test_a_backward_pass_of_either_kind(function, words, own, tmp_path):
    model = gradients.after_linear(function)
    try:
        with ts.load(model).record() as trace:
            loss = model(X).sum()
            own and loss.backward()
    except RuntimeError:
        pass
    assert words in str(run_in_process(trace if own else trace.backward(), tmp_path)[1])


def test_a_row_chooses_among_findings(tmp_path):
    trace = ts.trace(lambda x: (x.sqrt(), (x * 0).log()), X)
    assert str(run_in_process(trace, tmp_path, 1)[1]).startswith("log gave")
    assert "log gave" in trace.reproducer(tmp_path, trace.findings.iloc[1]).read_text()
    with pytest.raises(ts.UsageError, match="no finding 2"):
        trace.reproducer(tmp_path, 2)


def test_nothing_to_reproduce(tmp_path):
    with pytest.raises(ts.UsageError, match="nothing to reproduce"):
        ts.trace(torch.tanh, X).reproducer(tmp_path / "bug")
    with pytest.raises(ts.UsageError, match="no raised error"):
        ts.trace(lambda x: F.cross_entropy(x.softmax(1), torch.arange(4)), X).reproducer(
            tmp_path / "bug", 0
        )
    assert not list(tmp_path.iterdir())


def test_it_runs_anywhere_with_torch_and_safetensors_and_spares_the_users_files(
    tmp_path, monkeypatch
):
    model = Net(lambda m, x: m.get_submodule("a\nb")(x.T[:, :3]), **{"a\nb": nn.Linear(4, 2)})
    trace, before = ts.trace(model, X), marks(model)
    monkeypatch.setenv("HOME", str(tmp_path))
    script = trace.reproducer("~/my bugs/one")
    assert script == tmp_path / "my bugs/one/repro.py"
    assert marks(model) == before

    run = subprocess.run([sys.executable, "-X", "importtime", script], cwd="/", capture_output=True)
    assert run.stderr.decode().endswith(f"RuntimeError: {trace.error}\n")
    assert b"tensorscope\n" not in run.stderr

    (script.parent / "notes.txt").write_text("mine")
    assert "sqrt" in ts.trace(torch.sqrt, X).reproducer(script.parent).read_text()
    assert sorted(os.listdir(script.parent)) == ["notes.txt", "repro.py", "repro.safetensors"]
    script.write_text(edited := script.read_text() + "# mine\n")
    with pytest.raises(ts.UsageError, match="edited"):
        trace.reproducer(script.parent)
    with pytest.raises(ts.UsageError, match="is a file"):
        trace.reproducer(script / "below")
    assert script.read_text() == edited


def test_a_script_that_does_not_fail_is_not_handed_over(tmp_path):
    torch.use_deterministic_algorithms(True)
    try:
        trace = ts.trace(lambda x: x.clone().put_(torch.tensor([0]), x[0, :1]), X)
        with pytest.raises(ts.ReplayError, match="did not fail"):
            trace.reproducer(tmp_path / "bug")
    finally:
        torch.use_deterministic_algorithms(False)
    assert not list(tmp_path.iterdir())


def test_a_saved_trace_has_no_model_to_run(tmp_path):
    saved = ts.open(ts.trace(torch.sqrt, X).save(tmp_path / "run.tscope"))
    for attempt in (saved.extract, lambda: saved.reproducer(tmp_path)):
        with pytest.raises(ts.ReplayError, match="holds no model"):
            attempt()


def test_a_value_in_the_failing_line_keeps_its_precedence(tmp_path):
    def forward(x, n=-1):
        return [x.sum()][n**2 + n.bit_length()]

    text, error = run_in_process(ts.trace(forward, X), tmp_path)
    assert "(-1) ** 2 + (-1).bit_length()" in text
    assert isinstance(error, IndexError)
