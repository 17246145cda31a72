"""What is a step, what it is called, and which line and module it belongs to."""

import inspect
import linecache
import operator

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tensorscope.tracing import tracer
from tests.zoo import Block, Lambda, Net, noted, ops, same

OPERATORS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": operator.rshift,
}


@pytest.mark.parametrize(("name", "apply"), OPERATORS.items())
def test_operators_take_the_name_of_torchs_function(name, apply):
    in_place = getattr(operator, f"i{apply.__name__.rstrip('_')}")

    def model(x):
        return apply(x, x), apply(x, 2), apply(2, x), in_place(x, 2)

    x = torch.tensor([1, 2, 3], dtype=torch.float32 if name == "div" else torch.int64)
    trace = ts.trace(model, x.clone())
    assert ops(trace) == [name, name, name, f"{name}_"]
    same(trace.output, model(x))


NAMED = [
    ("matmul", lambda x: x @ x),
    ("neg", lambda x: -x),
    ("abs", abs),
    ("positive", lambda x: +x),
    ("eq", lambda x: x == 1),
    ("ne", lambda x: x != x),
    ("le", lambda x: x <= 1),
    ("getitem", lambda x: x[0, 1:]),
    ("T", lambda x: x.T),
    ("mT", lambda x: x.mT),
    ("data", lambda x: x.data),
    ("real", lambda x: x.real),
    ("view", lambda x: x.view(-1)),
    ("float", lambda x: x.float()),
    ("add_", lambda x: x.add_(1)),
    ("round", torch.round),
    ("roll", lambda x: x.roll(1)),
    ("rsub", lambda x: torch.rsub(x, 1)),
    ("isnan", torch.isnan),
    ("linear", lambda x: F.linear(x, x)),
    ("cross_entropy", lambda x: F.cross_entropy(x, x)),
    ("layer_norm", lambda x: F.layer_norm(x, (3,))),
    ("scaled_dot_product_attention", lambda x: F.scaled_dot_product_attention(x, x, x)),
    ("logsigmoid", F.logsigmoid),
    ("threshold", lambda x: F.threshold(x, 0, 1)),
    ("max_pool1d", lambda x: F.max_pool1d(x, 2, return_indices=True)),
    ("einsum", lambda x: torch.einsum("ij,jk", x, x)),
    ("inv", torch.linalg.inv),
    ("fft", torch.fft.fft),
    ("split", lambda x: x.split(2)),
    ("unique", torch.unique),
    ("zeros", lambda x: torch.zeros(2)),
    ("tensor", lambda x: torch.tensor([1.0])),
    ("mul", lambda x: torch.ops.aten.mul.Tensor(x, x)),
]


@pytest.mark.parametrize(("name", "model"), NAMED, ids=[name for name, _ in NAMED])
def test_an_op_is_one_step_under_the_name_that_was_written(name, model):
    x = torch.randn(3, 3)
    trace = ts.trace(model, x.clone())
    assert ops(trace) == [name]
    same(trace.output, model(x))


def test_calls_that_return_no_tensor_and_change_nothing_are_dropped():
    def model(x):
        facts = x.size(), x.size(0), x.dim(), x.shape, x.dtype, x.device, len(x), x.numel()
        facts += x.stride(), x.is_cuda, x.is_contiguous(), x.requires_grad, x.grad, x.grad_fn
        facts += x.item(), x.tolist(), bool(x), float(x), int(x), repr(x), f"{x}", x.nbytes
        return *facts, torch.equal(x, x), torch.is_floating_point(x), x.numpy().tolist(), 2 in x

    x = torch.tensor([2.0])
    trace = ts.trace(model, x)
    assert (ops(trace), trace.output) == ([], model(x))


def test_writes_that_return_nothing_are_steps():
    def model(x, y):
        x[0] = 5
        torch._foreach_add_([x, y], 1)
        y.data = x

    steps = ts.trace(model, torch.zeros(2), torch.zeros(2)).steps
    assert list(steps.op) == ["setitem", "_foreach_add_", "set_data"]
    assert list(steps["max"]) == [5, 6, 6]


def test_a_row_describes_the_first_output():
    steps = ts.trace(lambda x: x.double().max(1), torch.ones(2, 3)).steps
    assert steps[["op", "module", "shape", "dtype", "device"]].to_numpy().tolist() == [
        ["double", "", (2, 3), "float64", "cpu"],
        ["max", "", (2,), "float64", "cpu"],
    ]
    assert list(steps.index) == [0, 1]


def test_a_table_can_be_changed_without_changing_the_trace():
    trace = ts.trace(torch.relu, torch.ones(2))
    steps = trace.steps
    steps.loc[0, "op"] = "other"
    assert ops(trace) == ["relu"]


def text_of(trace):
    return [linecache.getline(row.file, row.line).strip() for row in trace.steps.itertuples()]


def test_lines_are_the_innermost_outside_torch():
    first, second = "x = x + self.attn(x)", "return x + self.mlp(x)"
    trace = ts.trace(Block(), torch.ones(4))
    assert text_of(trace) == [first] * 2 + [second] * 4
    assert set(trace.steps.file) == {inspect.getfile(Block)}


def test_lines_within_one_expression_and_under_decorators():
    @torch.no_grad()
    def model(x):
        return torch.add(
            x.sin(),
            F.softmax(x, 0),
        )

    assert text_of(ts.trace(model, torch.ones(2))) == [
        "x.sin(),",
        "F.softmax(x, 0),",
        "return torch.add(",
    ]


def test_a_model_of_torchs_own_modules_gets_the_line_that_ran_it():
    trace = ts.trace(nn.Sequential(nn.ReLU()), torch.ones(2))
    assert text_of(trace) == ["trace = ts.trace(nn.Sequential(nn.ReLU()), torch.ones(2))"]


def test_code_without_a_file_keeps_its_name_and_line():
    cell = {}
    exec(compile("def f(x):\n    x = x + 1\n    return x * 2", "<cell>", "exec"), cell)
    steps = ts.trace(cell["f"], torch.ones(1)).steps
    assert (list(steps.file), list(steps.line)) == (["<cell>"] * 2, [2, 3])


def test_module_calls_and_their_steps():
    trace = ts.trace(Block(), torch.ones(5, 4))
    assert list(trace.steps.module) == ["attn", "", "mlp.0", "mlp.1", "mlp.2", ""]
    columns = ["module", "type", "depth", "start", "stop", "shape"]
    assert trace.modules[columns].to_numpy().tolist() == [
        ["", "Block", 0, 0, 6, (5, 4)],
        ["attn", "Linear", 1, 0, 1, (5, 4)],
        ["mlp", "Sequential", 1, 2, 5, (5, 4)],
        ["mlp.0", "Linear", 2, 2, 3, (5, 8)],
        ["mlp.1", "Tanh", 2, 3, 4, (5, 8)],
        ["mlp.2", "Linear", 2, 4, 5, (5, 4)],
    ]


def test_a_shared_module_has_one_name_and_many_calls():
    layer = nn.Linear(2, 2)
    trace = ts.trace(nn.Sequential(layer, nn.ReLU(), layer), torch.ones(2))
    assert list(trace.modules.module) == ["", "0", "1", "0"]


def test_modules_outside_a_root_are_named_by_variable_else_by_class():
    encoder, layers = Block(), [nn.Tanh(), nn.Tanh()]

    def model(x):
        for layer in layers:
            x = layer(x)
        return nn.Sigmoid()(encoder.mlp[1](encoder.attn(x)))

    trace = ts.trace(model, torch.ones(4))
    names = ["layers.0", "layers.1", "encoder.attn", "encoder.mlp.1", "Sigmoid"]
    assert list(trace.steps.module) == names


def test_a_bound_method_keeps_the_paths_of_its_module():
    trace = ts.trace(Block().forward, torch.ones(4))
    assert list(trace.steps.module) == ["attn", "", "mlp.0", "mlp.1", "mlp.2", ""]


def test_the_models_own_hooks_are_traced_as_part_of_their_module():
    model = nn.Sequential(nn.ReLU())
    model[0].register_forward_pre_hook(lambda module, args: args[0] - 1)
    model[0].register_forward_hook(lambda module, args, output: output * 3)
    trace = ts.trace(model, torch.tensor([3.0]))
    assert (ops(trace), set(trace.steps.module)) == (["sub", "relu", "mul"], {"0"})
    assert trace.output.item() == 6


def test_record_has_every_call_and_the_ops_between():
    scope, x = ts.load(nn.Sequential(nn.Tanh())), torch.ones(2)
    with scope.record() as trace:
        last = scope.model(scope.model(x) * 2)
        last.sum()
    assert ops(trace) == ["tanh", "mul", "tanh", "sum"]
    assert list(trace.steps.module) == ["0", "", "0", ""]
    assert trace.output is last


def test_record_warns_if_the_model_was_never_called():
    model = nn.Linear(2, 2)
    scope = ts.load(model, dtype=torch.float64)
    with pytest.warns(ts.TensorscopeWarning, match="never called.*copy") as caught, scope.record():
        model(torch.ones(2))
    assert caught[0].filename == __file__


def test_a_trace_has_no_output_until_its_block_ends():
    scope = ts.load(nn.ReLU())
    with scope.record() as trace:
        scope.model(torch.ones(1))
        assert list(trace.steps.op) == ["ones", "relu"]
        with pytest.raises(ts.UsageError, match="ended"):
            _ = trace.output


def test_past_the_step_limit_the_model_finishes_and_the_trace_says_so(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_STEPS", 5)
    model, x = Net(), torch.randn(2, 4)
    scope = ts.load(model)
    scope.hook("head")
    trace = scope.run(x)
    assert ops(trace) == ["linear", "add", "linear", "tanh", "linear"]
    assert noted(trace, "limit of 5 steps")
    assert len(trace.modules) < 10
    same(trace.output, model(x))
    same(trace.tensors["head"], model(x))
    same(trace.value(0), model.h[0].attn(x))


def test_replay_without_statistics_works_up_to_the_step_limit(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_STEPS", 5)
    model, x = Net(), torch.randn(2, 4)
    same(ts.load(model, stats=False).run(x).value(0), model.h[0].attn(x))


def test_an_error_past_the_step_limit_is_still_explained(monkeypatch):
    monkeypatch.setattr(tracer, "MAX_STEPS", 2)
    model = Lambda(lambda _, x: (x + 1 + 1 + 1).view(7))
    findings = ts.trace(model, torch.ones(2)).findings
    assert list(findings.op) == ["view"]
    assert findings.step.isna().all()
