"""The tracer neither causes nor hides an error or a warning."""

import traceback
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.zoo import Lambda, ops, same


def raised_by(function, *args):
    try:
        function(*args)
    except Exception as error:
        return error
    raise AssertionError("It did not raise.")


def frames(error):
    """From the model's own forward inwards."""
    found = [(f.filename, f.lineno, f.name) for f in traceback.extract_tb(error.__traceback__)]
    return found[[name for *_, name in found].index("forward") :]


# Each with the op, the module and whether a step ran into it.
FAILURES = {
    "op": (lambda m, x: x @ x, "matmul", "", True),
    "operator": (lambda m, x: x + x.T, "add", "", True),
    "reflected": (lambda m, x: 1 - x.bool(), "sub", "", True),
    "index": (lambda m, x: x[5], "getitem", "", True),
    "query": (lambda m, x: x.size(5), "size", "", True),
    "item": (lambda m, x: x.item(), "item", "", True),
    "truth": (lambda m, x: 1 if x else 0, "bool", "", True),
    "getter": (lambda m, x: x.imag, "imag", "", True),
    "composite": (lambda m, x: F.cross_entropy(x, x[0].long()), "cross_entropy", "", True),
    "layer": (lambda m, x: m.linear(x), "linear", "linear", True),
    "tuple for a layer": (lambda m, x: m.linear((x, x)), "linear", "linear", False),
    "None for an operand": (lambda m, x: x + None, "add", "", False),
    "rank of a norm": (lambda m, x: m.norm(x), "batch_norm", "norm", False),
    "state of an LSTM": (lambda m, x: m.lstm(x, (x, x)), "lstm", "lstm", False),
}


def failing(function):
    return Lambda(function, linear=nn.Linear(4, 4), norm=nn.BatchNorm2d(3), lstm=nn.LSTM(3, 5))


@pytest.mark.parametrize(("function", "op", "module", "stepped"), FAILURES.values(), ids=FAILURES)
def test_an_error_is_the_models_own_and_gets_a_row(function, op, module, stepped):
    model, x = failing(function), torch.ones(2, 3)
    expected, trace = raised_by(model, x), ts.trace(model, x)
    assert repr(trace.error) == repr(expected)
    assert raised_by(lambda: trace.output) is trace.error
    row = trace.findings.iloc[0]
    assert (row.severity, row.op, row.module) == ("error", op, module)
    assert (row.file, row.line) == (__file__, function.__code__.co_firstlineno)
    assert trace.findings.step.notna().all() == stepped


@pytest.mark.parametrize("function", [case[0] for case in FAILURES.values()], ids=FAILURES)
def test_the_traceback_is_as_it_would_be_untraced(function):
    scope, x = ts.load(failing(function)), torch.ones(2, 3)

    def recorded():
        with scope.record():
            scope.model(x)

    def in_users_files(error):
        return [frame for frame in frames(error) if "/torch/" not in frame[0]]

    expected = raised_by(scope.model, x)
    for error in scope.run(x).error, raised_by(recorded):
        assert in_users_files(error) == in_users_files(expected)
        assert frames(error)[-1] == frames(expected)[-1]
        assert repr(error.__context__) == repr(expected.__context__)


def test_record_lets_the_error_through_and_keeps_it():
    scope = ts.load(nn.Linear(3, 3))
    with pytest.raises(RuntimeError) as caught, scope.record() as trace:
        scope.model(torch.ones(2))
    assert trace.error is caught.value
    assert list(trace.findings.step) == [1]


def test_an_error_that_the_model_catches_is_no_finding():
    def model(x):
        try:
            return x.view(7)
        except RuntimeError:
            return x + 1

    trace = ts.trace(model, torch.ones(2))
    assert trace.findings.empty
    same(trace.output, torch.full((2,), 2.0))
    same(trace.value(-1), trace.output)


def test_a_caught_error_is_not_blamed_for_a_later_one():
    def model(x):
        try:
            x.view(7)
        except RuntimeError:
            x = x + 1
        raise KeyError("mine")

    findings = ts.trace(model, torch.ones(2)).findings
    assert list(findings.check) == ["unexplained"]
    assert findings.step.isna().all()
    assert "mine" in findings.details[0]


def test_an_error_that_is_raised_from_an_ops_leads_to_that_op():
    def model(x):
        try:
            return x.view(7)
        except RuntimeError as error:
            raise ValueError("wrapped") from error

    trace = ts.trace(model, torch.ones(2))
    assert (type(trace.error), list(trace.findings.op)) == (ValueError, ["view"])


def test_operators_still_fall_back_to_the_other_operand():
    class Other:
        def __radd__(self, x):
            return "added"

        def __rpow__(self, x):
            return "raised"

    def model(x):
        return x + Other(), x ** Other(), x == "text", x != None  # noqa: E711

    assert ts.trace(model, torch.ones(2)).output == ("added", "raised", False, True)


@pytest.mark.parametrize("function", [lambda x: x + x, lambda x: x == x], ids=["add", "eq"])
def test_a_type_error_in_a_hook_is_not_taken_for_an_unsupported_operand(function):
    scope = ts.load(function)
    scope.hook(":*", lambda name, x, layer: len(5))
    with pytest.raises(ts.HookError, match="TypeError"):
        scope.run(torch.ones(2))


def test_a_failed_write_happens_only_once():
    def model(x):
        x.index_add_(0, torch.tensor([0, 9]), torch.ones(2))

    traced, plain = torch.zeros(2), torch.zeros(2)
    assert repr(ts.trace(model, traced).error) == repr(raised_by(model, plain))
    same(traced, plain)


def test_a_meta_weight_is_no_error_because_torch_raises_none():
    model, x = nn.Linear(3, 2, bias=False, device="meta"), torch.ones(4, 3)
    expected = model(x)
    with ts.load(model).record() as trace:
        output = model(x)
    assert ops(trace) == ["linear"]
    assert (output.shape, output.device) == (expected.shape, expected.device)


WARNERS = {
    "from C++": lambda x: x[:1].std(),
    "from a factory": lambda x: torch.tensor(x),
    "from Python": lambda x: F.mse_loss(x, x[:, None]),
    "with a deep stack level": lambda x: F.softmax(x),
    "from a loss module": lambda x: nn.MSELoss()(x, x[:, None]),
    "from a getter": lambda x: (x.requires_grad_() * 2).grad,
    "from the model": lambda x: warnings.warn("mine", stacklevel=1),
}


@pytest.mark.parametrize("function", WARNERS.values(), ids=WARNERS)
def test_warnings_name_the_same_line_as_untraced(function):
    def warnings_of(run):
        with warnings.catch_warnings(record=True, action="always") as caught:
            run(torch.ones(2))
        return [(w.filename, w.lineno, w.category, str(w.message)) for w in caught]

    expected = warnings_of(function)
    assert len(expected) == 1
    assert warnings_of(ts.load(function).run) == expected


def test_a_warning_filter_for_the_users_module_still_applies():
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", module=__name__)
        trace = ts.trace(WARNERS["from C++"], torch.ones(2))
    assert type(trace.error) is UserWarning
