"""A call that works with NumPy arrays gets them, and one that needs tensors gets those."""

import copy
import itertools

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.checks.sketches import gaps
from tests.zoo import Lambda, same

ARRAY = np.arange(12, dtype="float32").reshape(3, 4)
LENGTHS = np.array([2, 3])


def debugged(model, *args):
    debugger = ts.load(model).debug(*args)
    debugger.resume()
    return debugger.trace


@pytest.fixture(params=[ts.trace, debugged])
def trace(request):
    return request.param


USES_NUMPY = {
    "beside a tensor": (lambda x, n: x[:, : n.astype(int).max()], (torch.ones(2, 5), LENGTHS)),
    "from_numpy": (lambda x: torch.from_numpy(x).relu(), (ARRAY,)),
    "either": (lambda x: torch.tensor(isinstance(x, np.ndarray)), (ARRAY,)),
    "other meaning": (lambda x: torch.as_tensor(x.std()), (ARRAY,)),
}


@pytest.mark.parametrize(("model", "args"), USES_NUMPY.values(), ids=USES_NUMPY)
def test_a_call_that_works_with_arrays_gets_them(trace, model, args):
    same(trace(model, *args).output, model(*args))


def asserting(x):
    assert torch.is_tensor(x), "wrong input"
    return x + 1


def raising(x):
    if not isinstance(x, torch.Tensor):
        raise ValueError("wrong input")
    return x + 1


def wrapping(x):
    try:
        return torch.relu(x)
    except TypeError as error:
        raise RuntimeError("the layer failed") from error


USES_TENSORS = {
    "layer": lambda m, x: m.layer(x),
    "tensor method": lambda m, x: x.unsqueeze(0),
    "size": lambda m, x: x.view(x.size(0), 2, -1),
    "transpose": lambda m, x: x[None].transpose(1, 2),
    "with a parameter": lambda m, x: m.layer.bias * x,
    "keyword": lambda m, x: x.mean(dim=1),
    "view": lambda m, x: (x + 1).view(-1, 2),
    "over two lines": lambda m, x: (x[None]
        .flatten(1)),
    "dtype": lambda m, x: torch.ones(1, dtype=x.dtype) * x,
    "of a scalar": lambda m, x: x.sum().sqrt(),
    "assert": lambda m, x: asserting(x),
    "raise": lambda m, x: raising(x),
    "raised from": lambda m, x: wrapping(x),
    "tensor branch": lambda m, x: m.layer(x) if torch.is_tensor(m.layer.bias) else x,
    "assertion": lambda m, x: torch._assert(torch.is_tensor(x), "a tensor") or x,
}  # fmt: skip


@pytest.mark.parametrize("forward", USES_TENSORS.values(), ids=USES_TENSORS)
def test_a_call_that_needs_tensors_gets_them(trace, forward):
    model = Lambda(forward, layer=nn.Linear(4, 4))
    same(trace(model, ARRAY).output, model(torch.from_numpy(ARRAY)))


def test_a_working_call_is_made_once_on_the_users_own_objects(capsys):
    def model(batch):
        print("called")
        batch["ids"][0] = 7
        batch["out"] = batch["x"] + 1
        return batch

    batch = {"x": torch.ones(1), "ids": np.arange(3)}
    assert ts.trace(model, batch).output is batch
    assert (list(batch), batch["ids"][0]) == (["x", "ids", "out"], 7)
    assert capsys.readouterr().out == "called\n"


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.layer, self.calls = nn.BatchNorm1d(4), nn.Linear(4, 4), []

    def forward(self, x, other):
        self.calls.append(len(self.calls))
        return self.norm(x + torch.rand(4)) + self.layer(other)


def test_the_try_with_arrays_leaves_nothing_behind(trace):
    model, x = Stateful(), torch.randn(3, 4)
    twin, buffer = copy.deepcopy(model), model.norm.running_mean
    torch.manual_seed(0)
    expected = twin(x, torch.from_numpy(ARRAY)), torch.rand(1)
    torch.manual_seed(0)
    same((trace(model, x, ARRAY).output, torch.rand(1)), expected)
    same(model.state_dict(), twin.state_dict())
    assert model.calls == [0]
    assert model.norm.running_mean is buffer


FAILING = {
    "dtype": (nn.Linear(4, 2), ARRAY.astype("float64"), RuntimeError, "dtype"),
    "a module's own check": (nn.LSTM(5, 2), ARRAY, RuntimeError, "input_size"),
    "later TypeError": (lambda x: x.relu() + None, ARRAY, TypeError, "NoneType"),
    "NumPy's own": (lambda x: (x + 1).astype(int)[9], ARRAY, IndexError, "out of bounds"),
    "no such tensor": (lambda x: x[9], ARRAY.astype(np.longdouble), IndexError, "out of bounds"),
    "after NumPy": (lambda x: torch.from_numpy(x * 2).view(5), ARRAY, RuntimeError, "invalid"),
    "TypeError after NumPy": (lambda x: torch.from_numpy(x) + None, ARRAY, TypeError, "NoneType"),
}


@pytest.mark.parametrize(("model", "array", "kind", "words"), FAILING.values(), ids=FAILING)
def test_a_call_that_fails_both_ways_shows_its_real_error(trace, model, array, kind, words):
    error = trace(model, array).error
    assert type(error) is kind
    assert words in str(error)


def validating(x):
    if isinstance(x, np.ndarray):
        if x.dtype != np.uint8:
            raise ValueError("only uint8 can be made a tensor")
        x = torch.from_numpy(x) / 255
    return x * 2


def converting(convert):
    return lambda x: (convert(x) if isinstance(x, np.ndarray) else x) * 2


OWN_ERRORS = {
    "index": (converting(lambda x: torch.from_numpy(x)[5]), ARRAY),
    "validation": (validating, ARRAY),
    "a tensor's method": (converting(lambda x: x.permute(1, 0)), ARRAY),
    "a method of both": (converting(lambda x: x.transpose(2, 0, 1)), ARRAY),
    "else": (lambda x: x + 1 if torch.is_tensor(x) else torch.relu(x), ARRAY),
    "negative stride": (lambda x: torch.as_tensor(x).mean(), ARRAY[:, ::-1]),
    "misspelt": (lambda x: x.astyp(int), ARRAY),
    "needs both": (lambda x: torch.relu(x)[: x.astype(int).max()], ARRAY),
}


@pytest.mark.parametrize(("model", "array"), OWN_ERRORS.values(), ids=OWN_ERRORS)
def test_tensors_never_hide_the_users_error(trace, model, array):
    with pytest.raises((AttributeError, IndexError, TypeError, ValueError)) as untraced:
        model(array)
    assert repr(trace(model, array).error) == repr(untraced.value)


def test_a_later_error_is_shown_in_place_of_the_want_of_a_tensor(trace):
    assert trace(lambda x: x.view(-1, 3).veiw(-1), ARRAY).error.name == "veiw"


def test_a_note_says_that_arrays_were_converted_and_why(trace):
    (note,) = trace(nn.Linear(4, 2), ARRAY).notes
    assert note.startswith("The NumPy arrays were converted to tensors.")
    assert "must be Tensor, not numpy.ndarray" in note
    assert not trace(lambda x: torch.from_numpy(x) + 1, ARRAY).notes


def test_an_iterator_is_advanced_once(trace):
    counter = itertools.count()
    traced = trace(lambda x: next(counter) * torch.relu(x), ARRAY)
    assert (type(traced.error), next(counter)) == (TypeError, 1)
    traced = trace(lambda x: torch.relu(x) * next(counter), ARRAY)
    same(traced.output, torch.from_numpy(ARRAY) * 2)
    assert next(counter) == 3


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_call_without_torch_ops_is_checked_with_tensors(trace):
    traced = trace(lambda x: x / 0 * 0, ARRAY)
    assert traced.output.isnan().all()
    assert traced.findings.check[0] == "nonfinite"


@pytest.mark.parametrize("model", [lambda x: x.std(), lambda x: x.astype(int), lambda x: x])
def test_a_call_that_only_numpy_can_make_is_not_checked_and_says_so(trace, model):
    traced = trace(model, ARRAY)
    np.testing.assert_array_equal(traced.output, model(ARRAY), strict=True)
    assert gaps(traced) == ["No torch op ran on the NumPy arrays, so nothing was checked."]


def test_a_call_without_torch_ops_has_its_effects_once():
    calls, array = [], ARRAY.copy()

    def model(x):
        calls.append(1)
        x += 1
        return x * 2

    np.testing.assert_array_equal(ts.trace(model, array).output, (ARRAY + 1) * 2)
    np.testing.assert_array_equal(array, ARRAY + 1)
    assert calls == [1]


@pytest.mark.parametrize("size", [4, 1 << 19])
def test_the_second_try_gets_the_values_that_the_first_overwrote(trace, size):
    def model(x):
        x *= 2
        return torch.relu(x).mean()

    array = np.ones(size, "float32")
    assert (trace(model, array).output.item(), array.max()) == (2, 1)


class Converts(nn.Linear):
    def forward(self, x):
        return super().forward(torch.as_tensor(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("model", [Converts(4, 2), lambda x: torch.as_tensor(x) * 2])
def test_the_scopes_dtype_reaches_an_array_that_the_model_converts(model, dtype):
    scope, array = ts.load(model, dtype=dtype), ARRAY.astype("float64")
    assert scope.run(array).output.dtype == scope.probe(array).output.dtype == dtype
    assert array.dtype == np.float64


@pytest.mark.parametrize("model", [Converts(4, 2), lambda x: torch.as_tensor(x) * 2])
def test_so_does_its_device(model):
    assert ts.load(model, device="meta").run(ARRAY).output.is_meta


def test_an_array_follows_a_model_that_the_user_has_moved():
    model = Lambda(lambda m, x: torch.as_tensor(x) + m.layer.bias, layer=nn.Linear(4, 4))
    assert ts.trace(model.to("meta"), ARRAY).output.is_meta


@pytest.mark.parametrize("options", [{"dtype": "float32"}, {"dtype": "bf16"}, {"device": "meta"}])
def test_a_model_that_needs_arrays_gets_them_whatever_the_scope_has(options):
    scope = ts.load(lambda x: torch.from_numpy(x) * 2, **options)
    same(scope.run(ARRAY).output, torch.from_numpy(ARRAY) * 2)


def test_an_op_that_fails_is_not_tried_again():
    model = Stateful()
    assert ts.trace(model, torch.ones(3, 5), ARRAY).findings.op[0] == "add"
    assert model.calls == [0]


def test_arrays_follow_the_model_once_they_are_tensors():
    scope = ts.load(nn.Linear(4, 2), device="meta", dtype="half")
    output = scope.run(input=ARRAY).output
    assert (output.device.type, output.dtype) == ("meta", torch.float16)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_a_fixed_graph_gets_tensors():
    model, x = nn.Linear(4, 2), torch.from_numpy(ARRAY)
    for graph in (torch.jit.script(model), torch.export.export(model, (x,))):
        same(ts.trace(graph, ARRAY).output, model(x))


def test_each_side_of_a_comparison_gets_what_it_takes():
    layer = nn.Linear(4, 2)
    diff = ts.compare(layer, lambda x: layer(torch.from_numpy(x)), ARRAY)
    assert "agree" in repr(diff)


def test_a_probe_takes_both():
    model = Lambda(lambda m, x, n: x * n.astype(int).max())
    assert ts.load(model).probe(torch.randn(3, 4), LENGTHS).findings.empty
    assert ts.load(nn.Linear(4, 2)).probe(ARRAY).findings.empty


@pytest.mark.parametrize("use", [lambda x: x.astype(int), lambda x: x.long()])
def test_gradients_accumulate_once_and_in_place(use):
    layer = nn.Linear(1, 1)
    held = layer.weight.grad = torch.ones(1, 1)

    def step(array):
        layer(torch.ones(1)).sum().backward()
        return use(array)

    assert ts.trace(step, ARRAY).error is None
    assert layer.weight.grad is held
    assert (held.item(), layer.bias.grad.item()) == (2, 1)
