"""A call that works with NumPy arrays gets them, and one that needs tensors gets those."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import tensorscope as ts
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


USES_TENSORS = {
    "layer": lambda m, x: m.layer(x),
    "tensor method": lambda m, x: x.unsqueeze(0),
    "size": lambda m, x: x.view(x.size(0), 2, -1),
    "transpose": lambda m, x: x[None].transpose(1, 2),
    "with a parameter": lambda m, x: m.layer.bias * x,
    "assertion": lambda m, x: torch._assert(torch.is_tensor(x), "a tensor") or x,
}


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
