"""A custom autograd function is a step under its own name, and every feature works on it."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.autograd import Function

import tensorscope as ts
from tensorscope.torch_compat import custom_functions
from tensorscope.torch_compat.nesting import main_tensors
from tests.checks.sketches import Net, noise, verdicts
from tests.tracing.custom_functions import (
    SQUARE_ROOTS,
    STYLES,
    Kernel,
    Reverse,
    Round,
    Split,
    Twice,
    bound,
    by_rows,
    in_place,
    into_empty,
    into_zeros_then_scaled,
    raw,
)

pytestmark = pytest.mark.filterwarnings("ignore:invalid value", "ignore:None of the inputs")

X = noise(4, 4)
EACH_STYLE = pytest.mark.parametrize(("function", "name"), STYLES.values(), ids=STYLES)


def between_layers(function):
    return Net(lambda m, x: m.out(function(m.fc(x))), fc=nn.Linear(4, 4), out=nn.Linear(4, 2))


def step_named(trace, name):
    (index,) = trace.steps.index[trace.steps.op == name]
    return index


def gradients(output, model):
    output.sum().backward()
    found = [x.grad for x in model.parameters()]
    model.zero_grad()
    return found


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@EACH_STYLE
def test_it_is_one_step_and_changes_no_bit(function, name):
    model = between_layers(function)
    expected, trace = model(X), ts.trace(model, X)
    index = step_named(trace, name)
    same([trace.output, trace.value(-1)], [expected] * 2)
    assert main_tensors(trace.value(index))[0].shape == trace.steps["shape"][index]
    norms = list(trace.backward(torch.sum).gradients["norm"])
    assert verdicts(trace) == []
    theirs = gradients(expected, model)
    same(gradients(trace.output, model), theirs)
    assert norms == pytest.approx([x.norm().item() for x in theirs], rel=1e-4)


@EACH_STYLE
def test_it_can_be_saved_compared_and_stepped_through(function, name, tmp_path):
    model = between_layers(function)
    trace = ts.trace(model, X)
    trace.save(tmp_path / "run.tscope")
    assert ts.open(tmp_path / "run.tscope").steps.inputs.equals(trace.steps.inputs)
    assert ts.compare(model, copy.deepcopy(model), X).first is None
    debugger = ts.load(model).debug(X).resume().goto(step_named(trace, name))
    same(debugger.resume().output, trace.output)


@pytest.mark.parametrize("style", [x for x in STYLES if x != "vmap"])
def test_extracted_code_keeps_its_gradient(style):
    x = X.clone().requires_grad_()
    model = Net(lambda m, x: STYLES[style][0](x * 3).sin())
    extracted = ts.trace(model, x).extract(outputs=[-1])
    results = []
    for function in (extracted, model):
        x.grad, output = None, function(x)
        output.sum().backward()
        results.append((output, x.grad))
    same(*results)


@pytest.mark.parametrize("style", [x for x in STYLES if x != "vmap"])
def test_outside_the_model_it_is_replayed_too(style):
    scope = ts.load(model := nn.Linear(4, 4))
    with scope.record() as trace:
        loss = STYLES[style][0](model(X)).square().sum()
    same(trace.value(-1), loss)


def test_one_that_calls_the_model_in_a_record_body():
    scope = ts.load(model := nn.Sequential(nn.Linear(4, 4), nn.Dropout()))
    with scope.record() as trace:
        loss = Kernel.apply(X, model).sum()
    assert list(trace.steps.op) == ["linear", "dropout", "Kernel", "sum"]
    same(trace.value(-1), loss)


def test_its_step_follows_its_ops_and_reads_from_them():
    trace = ts.trace(lambda x: Round.apply(x + 1).sum(), X.clone().requires_grad_()).backward()
    assert list(trace.steps.op) == ["add", "mul", "round", "div", "Round", "sum"]
    assert list(trace.steps.inputs[4:]) == [(0, 3), (4,)]
    assert (trace.steps.memory[4], trace.steps.grad_mean[4]) == (0, 1)
    assert trace.steps.grad_mean[1:4].isna().all()


def test_hooks_see_and_replace_its_values():
    scope = ts.load(model := between_layers(lambda y: Split.apply(y)[0]))
    scope.hook(":Split", on="grad")
    scope.hook(":Split", lambda name, x, layer: torch.ones_like(x), on="input")
    trace = scope.run(X)
    same([trace.output, trace.value(-1)], [model.out(torch.full((4, 4), 2.0))] * 2)
    scope = ts.load(model)
    scope.hook(":Split", on="grad")
    same(scope.run(X).backward(torch.sum).tensors[":Split"][0], model.out.weight.sum(0))


def test_a_view_that_autograd_has_given_up_on_does_not_end_the_trace():
    def model(x):
        views.append(Reverse.apply(y := x * 2))
        return y.add_(1)

    views = []
    assert ts.trace(model, X.clone().requires_grad_()).error is None


def test_it_never_takes_the_name_of_an_op():
    softmax = type("softmax", (Function,), {"forward": staticmethod(lambda ctx, x: x + 1)})
    assert list(ts.trace(softmax.apply, X).steps.op) == ["add", "custom_softmax"]


@pytest.mark.parametrize("by_forward", sorted({True, custom_functions.APPLY_IS_NATIVE}))
def test_only_this_threads_functions_are_steps(by_forward, monkeypatch):
    def model(x):
        other = threading.Thread(target=bound, args=[x])
        other.start()
        other.join()
        return bound(x)

    if by_forward:  # as with a torch whose `apply` cannot be wrapped
        monkeypatch.setattr(custom_functions, "APPLY_IS_NATIVE", True)
        monkeypatch.setattr(custom_functions._APPLY, "_wrap", lambda original: original)
    forward = vars(Round)["forward"]
    trace = ts.trace(model, X.clone().requires_grad_()).backward(torch.sum)
    assert list(trace.steps.op) == ["mul", "round", "div", "Round"]
    assert trace.steps.grad_mean[3] == 1
    assert vars(Round)["forward"] is forward


def test_a_fault_in_its_forward_is_at_the_op():
    assert verdicts(ts.trace(lambda x: Kernel.apply(x, torch.log) + 1, X)) == ["nonfinite log"]
    trace = ts.trace(lambda x: Kernel.apply(x[:, :3], lambda y: y @ y), X)
    assert list(trace.findings.op) == ["matmul"]


def test_a_size_is_followed_through_it():
    def model(x):
        return Twice.apply(Round.apply(x[:, :3].contiguous())) @ x

    trace = ts.trace(model, X)
    assert trace.steps.op[trace.findings.cause_step[0]] == "getitem"


def test_silent_bugs_are_seen_through_it():
    def model(x):
        return nn.functional.cross_entropy(Kernel.apply(x, nn.Softmax(-1)), torch.arange(4))

    assert list(ts.trace(model, X).findings.check) == ["probabilities-as-logits"]


@pytest.mark.parametrize("launch", SQUARE_ROOTS)
def test_a_kernels_write_is_its_functions(launch):
    def model(x):
        return Kernel.apply(x + 0, launch).sum()

    healthy = ts.trace(model, X.abs())
    assert verdicts(healthy) == []
    assert healthy.steps["max"].iloc[-2] == Kernel.apply(X.abs(), launch).max()
    same(healthy.value(-1), healthy.output)

    made = ts.trace(model, X)
    assert verdicts(made) == ["nonfinite Kernel"]
    assert "never written" not in made.report()
    assert verdicts(ts.trace(model, X.sqrt())) == ["nonfinite-source add input"]
    assert verdicts(ts.trace(lambda x: model(x.log().abs()), X)) == ["nonfinite log"]


def test_a_kernel_that_overwrites_an_input():
    assert verdicts(ts.trace(Kernel.apply, X.clone(), in_place)) == ["nonfinite Kernel"]
    assert ts.trace(Kernel.apply, X.sqrt(), in_place).findings.origin[0] == "input"


def test_an_op_in_the_function_can_spoil_what_its_kernel_reads():
    trace = ts.trace(lambda x: Kernel.apply(x, lambda y: into_empty(y.log().abs())), X)
    assert verdicts(trace) == ["nonfinite log"]


@pytest.mark.parametrize("launch", [into_empty, by_rows, into_zeros_then_scaled])
def test_a_kernel_outside_any_function_is_named_after_its_caller(launch):
    model = Net(lambda m, x: m.act(launch(x + 0)), act=nn.Tanh())
    healthy = ts.trace(model, X.abs())
    assert verdicts(healthy) == []
    same(healthy.value(step_named(healthy, launch.__name__)), into_empty(X.abs()))
    assert verdicts(ts.trace(model, X)) == [f"nonfinite {launch.__name__}"]
    assert verdicts(ts.trace(model, X.sqrt())) == ["nonfinite-source add input"]


def test_a_pointer_that_is_only_looked_at_is_no_write():
    def model(x):
        zeros = torch.zeros(4)
        assert zeros.data_ptr() != x.data_ptr()
        return x + zeros + float(raw(x).sum()) + zeros.numpy().sum()

    assert list(ts.trace(model, X).steps.op) == ["zeros", "add", "add", "add"]
