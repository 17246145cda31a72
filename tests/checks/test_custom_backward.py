"""A fault in a custom backward is placed at its function and line, on whichever thread it runs."""

import itertools
import linecache
import runpy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.extraction.reproducing.planning import plan
from tests.checks.sketches import Net, noise, verdicts
from tests.tracing.custom_functions import Kernel, in_place, into_empty, raw

pytestmark = pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")

X = noise(4, 4)


class Root(Function):
    @staticmethod
    def forward(ctx, x, backward):
        root = x.relu().sqrt()
        ctx.save_for_backward(root)
        ctx.differentiate = backward
        return root

    @staticmethod
    @once_differentiable
    def backward(ctx, gradient):
        return ctx.differentiate(gradient, *ctx.saved_tensors), None


class Steep(Function):
    @staticmethod
    def forward(ctx, x):
        return x + 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


class RawRoot(Root):
    @staticmethod
    def forward(ctx, x):
        return into_empty(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def divides(gradient, root):
    slope = 0.5 / root  # culprit
    return gradient * slope


def divides_after_a_harmless_one(gradient, root):
    safe = torch.where(root > 0, 1 / root, 0)
    return gradient * safe + root.log()  # culprit


def divides_in_a_kernel(gradient, root):
    out, gradient = torch.empty_like(root), gradient.contiguous()
    raw(out)[:] = raw(gradient) / raw(root)  # culprit
    return out


def multiplies_wrongly(gradient, root):
    return gradient[:, :3] @ root  # culprit


def asserts(gradient, root):
    assert gradient.ndim == 1  # culprit


@torch.library.custom_op("backward_tests::root", mutates_args=())
def root(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sqrt(x.relu().numpy()))


root.register_autograd(
    lambda ctx, gradient: divides(gradient, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def after_linear(function):
    return Net(lambda m, x: function(m.fc(x)), fc=nn.Linear(4, 4))


def line_of(trace):
    return linecache.getline(trace.findings.file[0], trace.findings.line[0]).strip()


@pytest.fixture(params=["one thread", "as on CUDA"])
def engine(request, monkeypatch):
    """On CUDA the engine has a thread of its own, which numbers its nodes apart."""
    if request.param == "one thread":
        yield
        return
    run, pool = torch.autograd._engine_run_backward, ThreadPoolExecutor(1)

    def elsewhere(*args, **kwargs):
        def backward(number):
            spare = torch.ones(1, requires_grad=True)
            while torch.autograd._get_sequence_nr() < number:  # so that the numbers collide
                spare.neg()
            return run(*args, **kwargs)

        return pool.submit(backward, torch.autograd._get_sequence_nr() - 4).result()

    monkeypatch.setattr(torch.autograd, "_engine_run_backward", elsewhere)
    with pool:
        yield


def in_a_new_thread(work):
    """Whose numbers start at 0, so that the engine's soon catch up."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.parametrize("backward", [divides, divides_after_a_harmless_one, divides_in_a_kernel])
def test_a_nan_names_the_function_and_the_line(backward, engine):
    model = after_linear(lambda y: Root.apply(y, backward))
    trace = in_a_new_thread(lambda: ts.trace(model, X).backward())
    assert verdicts(trace) == ["nonfinite-gradient Root"]
    assert line_of(trace).endswith("# culprit")
    assert "`relu`" not in trace.report()


def test_it_says_what_the_operands_were():
    trace = ts.trace(after_linear(lambda y: Root.apply(y, divides)), X).backward()
    assert "`div` there, where `root` is 0" in trace.findings.details[0]


def test_one_in_the_loss_function():
    trace = ts.trace(nn.Linear(4, 4), X).backward(lambda y: Root.apply(y, divides).sum())
    assert verdicts(trace) == ["nonfinite-gradient Root"]
    assert line_of(trace).endswith("# culprit")


def test_the_backward_of_a_custom_op():
    trace = ts.trace(after_linear(root), X).backward()
    assert verdicts(trace) == ["nonfinite-gradient root"]
    assert line_of(trace).endswith("# culprit")


def test_a_nan_that_only_passes_through_is_not_its_fault():
    trace = ts.trace(after_linear(lambda y: (Kernel.apply(y, torch.abs) * 0).sqrt()), X)
    assert verdicts(trace.backward()) == ["nonfinite-gradient sqrt"]


@pytest.mark.parametrize("backward", [multiplies_wrongly, asserts])
def test_an_error_names_the_function_and_the_line(backward):
    trace = ts.trace(after_linear(lambda y: Root.apply(y, backward)), X).backward()
    assert verdicts(trace) == ["backward-error Root"]
    assert line_of(trace).endswith("# culprit")
    assert ("`matmul` failed" in trace.findings.cause[0]) == (backward is multiplies_wrongly)


@pytest.mark.parametrize("backward", [multiplies_wrongly, asserts, lambda g, _: g[0]])
def test_an_error_in_ones_own_backward_pass_names_the_function_too(backward, engine):
    model = after_linear(lambda y: Root.apply(y, backward))
    with pytest.raises((RuntimeError, AssertionError)), ts.load(model).record() as trace:
        model(X).sum().backward()
    assert verdicts(trace) == ["backward-error Root"]
    assert line_of(trace).endswith("# culprit") == (backward in (multiplies_wrongly, asserts))


def test_a_gradient_of_the_wrong_shape():
    trace = ts.trace(after_linear(lambda y: Root.apply(y, lambda g, _: g[0])), X).backward()
    assert verdicts(trace) == ["backward-error Root"]
    assert line_of(trace).startswith("return ctx.differentiate")


def test_a_kernel_that_overwrites_what_was_saved():
    trace = ts.trace(after_linear(lambda y: Kernel.apply(y.exp(), in_place)), X).backward()
    assert verdicts(trace) == ["backward-error exp"]
    assert trace.steps.op[trace.findings.cause_step[0]] == "Kernel"


@pytest.mark.parametrize("draw", [lambda: 2, itertools.count(2).__next__], ids=["same", "not"])
def test_a_backward_sees_what_the_forward_set_on_the_model(draw):
    def forward(m, x):
        m.scale = draw()
        return Root.apply(m.fc(x).exp() * m.scale, lambda gradient, _: gradient / m.scale)

    model = Net(forward, fc=nn.Linear(4, 4))
    model.scale = None
    assert verdicts(ts.trace(model, X).backward()) == []


def test_a_reproducer_has_the_function(tmp_path):
    run = run_of(ts.trace(after_linear(Steep.apply), X).backward())
    files = plan(run.replayer, run.findings()[0], None).files
    (tmp_path / "repro.py").write_text(files.source)
    save_file(dict(files.tensors), tmp_path / "repro.safetensors")
    with pytest.raises(AssertionError, match="the backward of Steep gave 0 NaN and 16 inf"):
        runpy.run_path(str(tmp_path / "repro.py"))


def penalty(y, x):
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    return slope.sum()


def critic(m, x):
    """Its slope is finite, and its curvature is not."""
    return ((m.fc(x).tanh() * 0) ** 1.5).sum()


def test_a_second_order_gradient_is_placed_at_the_pass_that_made_it(engine):
    def work():
        model = Net(lambda m, x: penalty(critic(m, x), x), fc=nn.Linear(4, 4))
        return ts.trace(model, X.clone().requires_grad_()).backward()

    trace = in_a_new_thread(work)
    assert verdicts(trace) == ["nonfinite-gradient grad"]
    assert trace.steps.op[trace.findings.cause_step[0]] == "pow"


def test_an_op_that_has_no_second_derivative_is_the_cause(engine):
    def attend(m, x):
        y = m.fc(x)[None, None]
        return penalty(nn.functional.scaled_dot_product_attention(y, y, y).sum(), x)

    trace = ts.trace(Net(attend, fc=nn.Linear(4, 4)), X.clone().requires_grad_()).backward()
    assert "second derivative of `scaled_dot_product_attention`" in trace.findings.cause[0]


def test_memory_that_a_functions_own_ops_left_unwritten_is_no_kernels_fault():
    class Fill(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = torch.empty_like(x)
            y[:1] = x[:1]
            return y

    torch.use_deterministic_algorithms(True)  # so that `empty` holds NaN
    try:
        found = ts.trace(lambda x: Fill.apply(x).sum(), X).findings
    finally:
        torch.use_deterministic_algorithms(False)
    assert "never written" in found.details[0]


def test_one_that_the_loss_function_made_is_at_no_step(engine):
    def work():
        x = X.clone().requires_grad_()
        return ts.trace(Net(critic, fc=nn.Linear(4, 4)), x).backward(lambda y: penalty(y, x))

    findings = in_a_new_thread(work).findings
    assert list(findings.check) == ["nonfinite-gradient"]
    assert findings.step.isna().all()


def test_one_that_an_input_brought_is_at_no_step():
    def slope_of_critic():
        x = X.clone().requires_grad_()
        y = critic(Net(None, fc=nn.Linear(4, 4)), x)
        return torch.autograd.grad(y, x, create_graph=True)[0]

    def deep(x):
        for _ in range(40):  # so that its nodes have every number that the other thread gave out
            x = x + 1
        return x

    slope = in_a_new_thread(slope_of_critic)
    findings = in_a_new_thread(lambda: ts.trace(deep, slope).backward()).findings
    assert list(findings.check) == ["nonfinite-gradient"]
    assert findings.step.isna().all()


@pytest.mark.parametrize(
    ("function", "verdict"),
    [(Steep.apply, "nonfinite-gradient Steep"), (RawRoot.apply, "nonfinite RawRoot")],
)
def test_a_watch_names_one_that_the_loop_calls_itself(function, verdict):
    model = nn.Linear(4, 4)
    optimizer, watch = torch.optim.SGD(model.parameters()), ts.load(model).watch()
    with pytest.raises(ts.NonFiniteError), watch:
        optimizer.step(lambda: function(model(X)).sum().backward())
    assert verdicts(watch.trace) == [verdict]
