"""A check that crashes or cannot run says so, and no finding switches another check off."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.views.verdict import run_verdict
from tests.checks.sketches import Net, gaps, noise, verdicts

X = noise(6, 4)


def three_bugs(x):
    return x.sum(1, keepdim=True) - x[:, 0], F.log_softmax(x.softmax(-1), -1), x.sqrt()


def traced_bugs():
    return ts.trace(three_bugs, X)


def clash():
    return ts.trace(lambda x: x.T.relu() @ x.T.double(), X)


def expected():
    scope = ts.load(nn.Sequential(nn.ReLU()))
    scope.expect("0", dtype="int64")
    scope.expect("0", finite=True)
    return scope.run(X)


def probed():
    return ts.load(lambda x: x.softmax(0).cumsum(1)).probe(X, causal_axis=1)


def with_backward():
    scope = ts.load(nn.Linear(4, 4))
    with scope.record() as trace:
        scope.model(X).sum().backward()
    return trace


BROADCAST, LOGITS, NAN = "outer-broadcast", "probabilities-as-logits", "nonfinite"
CLASH = ["matmul-inner-size", "dtype-mismatch"]

# What is broken, the run that needs it, and the findings that must survive.
CRASHES = {
    "silent.detectors.outer_broadcast": (traced_bugs, [NAN, LOGITS]),
    "diagnosis.silent_findings": (traced_bugs, [NAN]),
    "diagnosis.numerical_findings": (traced_bugs, [BROADCAST, LOGITS]),
    "diagnosis.without_consequences": (traced_bugs, [NAN, BROADCAST, LOGITS]),
    "numerics.origins.classify": (traced_bugs, [NAN, BROADCAST, LOGITS]),
    "numerics.grad_audit.local_part": (with_backward, []),
    "lineage.search.query_of": (clash, CLASH),
    "lineage.axes.axis_sources": (clash, CLASH),
    "crashes.explain.apply": (clash, ["unexplained"]),
    "crashes.explain.names_in_step": (clash, ["unexplained"]),
    "expectations.statistics": (expected, ["expected-dtype"]),
    "probing.experiments.nondeterminism": (probed, ["batch-leak"]),
    "probing.rounding.confining_layouts": (probed, ["batch-leak"]),
}


def break_check(monkeypatch, name):
    def broken(*args, **kwargs):
        raise ZeroDivisionError("planted")

    monkeypatch.setattr(f"tensorscope.checks.{name}", broken)


@pytest.mark.parametrize("name", CRASHES)
def test_a_crash_is_a_gap_and_the_other_checks_go_on(name, monkeypatch):
    run, surviving = CRASHES[name]
    break_check(monkeypatch, name)
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    trace = run()
    assert sorted(trace.findings.check) == sorted(surviving)
    assert "crashed with ZeroDivisionError: planted" in gaps(trace, "crashed")[0]
    assert not run_verdict(run_of(trace)).is_complete
    assert not isinstance(trace.error, ZeroDivisionError)


@pytest.mark.parametrize("name", CRASHES)
def test_under_pytest_a_crash_is_raised(name, monkeypatch):
    break_check(monkeypatch, name)
    with pytest.raises(ZeroDivisionError, match="planted"):
        CRASHES[name][0]().report()


def test_a_crash_at_every_step_is_one_gap(monkeypatch):
    break_check(monkeypatch, "silent.detectors.outer_broadcast")
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    assert len(gaps(ts.trace(lambda x: sum([x] * 50), X))) == 1


class MuteError(RuntimeError):
    def __str__(self):
        raise AttributeError("message")


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("error", [MuteError(), FrozenError(1)], ids=["mute", "frozen"])
def test_an_odd_exception_is_explained(error):
    def fail(x):
        raise error

    trace = ts.trace(fail, X)
    assert trace.error is error
    assert (verdicts(trace), gaps(trace)) == (["unexplained"], [])
    assert type(error).__name__ in trace.report()


def from_meta(x):
    """What was in memory is multiplied by inf, so that it is surely not finite."""
    return F.linear(x, torch.empty(2, 4, device="meta")) * 0 / 0


def test_a_meta_weight_explains_only_the_nans_that_follow_from_it():
    assert verdicts(ts.trace(from_meta, X)) == ["meta-tensor linear"]
    both = ts.trace(lambda x: (from_meta(x), x.sqrt()), X)
    assert verdicts(both) == ["meta-tensor linear", "nonfinite sqrt"]


def test_a_meta_weight_explains_them_at_each_call_of_one_line():
    trace = ts.trace(lambda x: [from_meta(x) for _ in range(2)][1], X)
    assert verdicts(trace) == ["meta-tensor linear"]


def jagged(x):
    return torch.nested.as_nested_tensor([x[:1], x[1:]], layout=torch.jagged)


def test_a_jagged_tensor_is_no_meta_tensor():
    healthy = ts.trace(lambda x: jagged(x).relu().values(), X)
    assert (verdicts(healthy), gaps(healthy)) == ([], [])
    assert verdicts(ts.trace(lambda x: jagged(x).values().log(), X)) == ["nonfinite log"]
    assert verdicts(ts.trace(lambda x: jagged(x).sqrt().values(), X)) == ["nonfinite sqrt"]


def two_heads(second):
    return Net(lambda m, x: (m.a(x).log(), second(m.b(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def total(outputs):
    return sum(x.sum() for x in outputs)


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize(
    ("second", "also"),
    [
        (torch.tanh, []),
        (lambda y: (y * 0).sqrt(), ["nonfinite-gradient sqrt"]),
        (lambda y: y.sigmoid().add_(1), ["backward-error sigmoid"]),
    ],
)
def test_a_nan_explains_only_the_gradients_that_follow_from_it(second, also, stats):
    model = two_heads(second)
    trace = ts.load(lambda x: (model(x)[0].sqrt() * 2, model(x)[1]), stats=stats).run(X)
    assert verdicts(trace.backward(total)) == ["nonfinite log", *also]


def test_a_nan_does_not_hide_another_loss_with_a_bad_gradient():
    scope = ts.load(model := two_heads(lambda y: (y * 0).sqrt()))
    with scope.record() as trace:
        model(X)[1].sum().backward()
    assert verdicts(trace) == ["nonfinite log", "nonfinite-gradient backward"]


def test_a_nan_parameter_explains_the_gradients_of_all_its_readers():
    weight = nn.Parameter(torch.full((4,), torch.nan))
    model = Net(lambda m, x: (m.fc(x) * m.w, m.fc(x) / m.w), w=weight, fc=nn.Linear(4, 4))
    assert verdicts(ts.trace(model, X).backward(total)) == ["nonfinite-source mul parameter"]


def test_a_sparse_gradient_is_checked():
    scope = ts.load(model := nn.Embedding(5, 4, sparse=True))
    with scope.record() as trace:
        (model(torch.tensor([1, 2])) * 0).sqrt().sum().backward()
    assert verdicts(trace) == ["nonfinite-gradient backward"]


def test_a_refused_replay_is_a_gap():
    scope = ts.load(model := Net(lambda m, x: m.fc(x).sqrt(), fc=nn.Linear(4, 4)), stats=False)
    trace = scope.run(X)
    nn.init.zeros_(model.fc.weight)
    assert list(trace.findings.check) == ["nonfinite"]
    assert "could not be followed" in gaps(trace, "skipped")[0]


def test_a_nan_that_cannot_be_located_hides_no_gradient():
    model = two_heads(lambda y: (y * 0).sqrt())
    trace = ts.load(model, stats=False).run(X).backward(total)
    nn.init.zeros_(model.a.weight)
    assert verdicts(trace) == ["nonfinite", "nonfinite-gradient sqrt"]


def freed(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def test_an_output_that_cannot_be_read_is_a_gap_unless_it_is_meta():
    offloaded = freed(torch.ones(100_000))
    assert "cannot be read" in gaps(ts.trace(lambda: offloaded.detach()), "skipped")[0]
    assert gaps(ts.trace(torch.relu, X.to("meta"))) == []


def test_a_freed_tensor_that_lends_its_dtype_to_a_nan_is_not_read():
    offloaded = freed(torch.ones(100_000, 4, dtype=torch.float64))
    trace = ts.trace(lambda x: x.sqrt().type_as(offloaded), noise(100_000, 4))
    assert verdicts(trace) == ["nonfinite sqrt"]


@pytest.mark.parametrize(
    "call",
    [
        lambda index: X.gather(0, index),
        lambda index: X.index_select(5, index),
        lambda index: F.cross_entropy(X, index),
        lambda index: F.embedding_bag(index, X[0], index),
    ],
)
@pytest.mark.parametrize("unread", [freed, lambda x: x.to("meta")], ids=["freed", "meta"])
def test_no_rule_reads_elements_that_are_not_there(call, unread):
    index = unread(torch.zeros(100_000, dtype=torch.int64))
    trace = ts.trace(lambda: call(index))
    assert trace.error is not None
    assert gaps(trace, "crashed") == []


@pytest.mark.parametrize(
    ("output", "conditions", "reason"),
    [
        (lambda x: x.to("meta"), {"finite": True}, "cannot be read"),
        (torch.fft.fft, {"range": (0, 1)}, "is complex"),
        (jagged, {"shape": (2, ...)}, "is a nested tensor"),
    ],
)
def test_an_expectation_that_cannot_be_checked_is_one_gap(output, conditions, reason):
    scope = ts.load(nn.Sequential(Net(lambda m, x: output(x)), nn.Identity(), nn.Identity()))
    scope.expect("*", **conditions)
    trace = scope.run(X)
    [text] = gaps(trace, "skipped")
    assert reason in text
    assert verdicts(trace) == []


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, lambda x: x.to(torch.float8_e5m2)])
def test_the_range_of_an_unusual_tensor_is_checked(convert):
    scope = ts.load(nn.Sequential(Net(lambda m, x: convert(x))))
    scope.expect("0", range=(0, 1))
    assert list(scope.run(X).findings.check) == ["expected-range"]


UNUSUAL = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e5m2fnuz, torch.complex64]
WITH_A_NAN = X.index_fill(0, torch.tensor(1), torch.nan)


@pytest.mark.parametrize("dtype", UNUSUAL)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.to(torch.complex128),
        lambda x: torch.cat([x, x.clone()])[1:],
        lambda x: torch.where(X > -1, x, x.flip(0) if x.is_complex() else x.clone()),
        lambda x: x.T.contiguous()[0].to(torch.complex128).to(x.dtype),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_a_nan_of_an_unusual_dtype_is_followed(function, dtype):
    trace = ts.trace(function, WITH_A_NAN.to(dtype))
    assert (list(trace.findings.check), gaps(trace)) == (["nonfinite-source"], [])


@pytest.mark.parametrize("dtype", UNUSUAL[:3])
def test_float8_is_probed(dtype):
    scope = ts.load(lambda x: x.float().to(dtype).float().cumsum(0).to(dtype))
    trace = scope.probe(X.to(dtype))
    assert (verdicts(trace), gaps(trace)) == (["batch-leak cumsum"], [])
