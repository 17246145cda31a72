"""An extracted function computes what its part of the model did, and is the user's to keep."""

import copy
import gc
import pickle
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorscope as ts
from tests.checks.sketches import noise
from tests.zoo import Lambda, Net, marks, noisy, same, tiny_gpt

X = noise(3, 4)
MODES = pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])


def both(trace, cluster):
    """The cluster as a copy of its module, and as the region of the same steps."""
    call = trace.modules.query("module == @cluster").iloc[0]
    region = trace.extract(inputs=[call.start - 1], outputs=[call.stop - 1])
    return trace.extract(cluster), region


def from_source(function):
    """The source alone, with the function's weights in their order of use."""
    namespace = {}
    exec(function.source, namespace)
    module = list(namespace.values())[-1]()
    module.load_state_dict(function.body.state_dict())
    return module


@MODES
def test_a_block_matches_in_output_and_gradient(mode):
    model = Net()
    with mode():
        functions = both(ts.trace(model, X), "h.1")
    block, x = model.h[1], noise(3, 4).cos().requires_grad_()
    expected = torch.autograd.grad(block(x).square().sum(), [x, *block.parameters()])
    for function in functions:
        same(function.example_inputs, (model.h[0](X),))
        same(function(x), block(x))
        function(x).square().sum().backward()
        same([x.grad, *(p.grad for p in function.parameters())], list(expected))
        x.grad = None
    assert all(p.grad is None for p in model.parameters())


def test_what_a_function_says_about_itself():
    function = ts.trace(Net(), X).extract("h.1.mlp.0")
    assert repr(function.signature) == "h_1_mlp_0(input: float32(3, 4)) -> (output: float32(3, 8))"
    assert function.attributes == {
        "module": "h.1.mlp.0",
        "kind": "Linear",
        "first_step": 8,
        "last_step": 8,
        "training": True,
        "in_features": 4,
        "out_features": 8,
    }
    assert "output = F.linear(input, self.weight, self.bias)" in function.source
    assert "F.linear(input" in function._repr_html_()
    same(function(input=X), function(X))


def test_the_source_runs_alone():
    _, region = both(ts.trace(Net(), X), "h.1")
    same(from_source(region)(X), region(X))


def test_names_are_unique_and_the_users_text_stays_text():
    def forward(net, output, torch, **rest):
        return (y := net.get_submodule("a\nb(")(output + torch + rest["x y"])), y, output

    model = Lambda(forward, **{"a\nb(": nn.Linear(4, 4)})
    trace = ts.trace(model, output=X, torch=X + 1, **{"x y": X + 2})
    for function in (trace.extract(), trace.extract(outputs=[2])):
        names = [x.name for x in (*function.signature.inputs, *function.signature.outputs)]
        assert len(set(names)) == len(names)
        compile(function.source, "", "exec")
    same(trace.extract()(X, X + 1, X + 2), trace.output)


def test_a_repeated_call_has_the_name_of_its_graph_cluster():
    trace = ts.trace(Lambda(lambda net, x: net.fc(net.fc(x)), fc=nn.Linear(4, 4)), X)
    first, second = map(trace.extract, ["fc", "fc#2"])
    same(first(*first.example_inputs), *second.example_inputs)
    same(second(*second.example_inputs), trace.output)


def test_a_module_takes_other_sizes_and_a_region_refuses_them():
    model, wider = Net(), noise(5, 4)
    cluster, region = both(ts.trace(model, X), "h.1")
    same(cluster(wider), model.h[1](wider))
    with pytest.raises(ts.UsageError, match=r"is \(5, 4\); expected \(3, 4\)"):
        region(wider)


@pytest.mark.parametrize(
    ("args", "checks"),
    [
        ((), ["argument-count"]),
        ((X, X), ["argument-count"]),
        (([X],), ["not-a-tensor"]),
        ((X.T,), ["argument-shape"]),
        ((X.double().to("meta"),), ["argument-dtype", "argument-device"]),
    ],
)
def test_wrong_arguments_get_a_findings_table(args, checks):
    for function in both(ts.trace(Net(), X), "h.1"):
        with pytest.raises(ts.UsageError) as raised:
            function(*args)
        assert list(raised.value.findings.check) == checks
        assert raised.value.findings.details[0] in str(raised.value)


def test_a_mistyped_keyword_is_named():
    with pytest.raises(ts.UsageError, match="Did you mean 'input'"):
        ts.trace(nn.Tanh(), X).extract()(inptu=X)


def test_an_error_that_is_not_about_the_signature_is_the_models_own():
    function = ts.trace(nn.Embedding(3, 2), torch.tensor([1])).extract()
    with pytest.raises(IndexError):
        function(torch.tensor([3]))


def test_moving_and_training_it_leave_the_model_alone():
    model = noisy()
    trace = ts.trace(model, X)
    state, before, rng = copy.deepcopy(model.state_dict()), marks(model), torch.get_rng_state()
    functions = trace.extract(), trace.extract(outputs=[-1])
    same(torch.get_rng_state(), rng)
    for function in functions:
        function(X).sum().backward()
        torch.optim.SGD(function.parameters(), 1).step()
        assert function.double()(*function.example_inputs).dtype == torch.float64
        assert function.signature.outputs[0].dtype == torch.float64
        assert function.to("meta")(*function.example_inputs).is_meta
    same(model.state_dict(), state)
    assert marks(model) == before


def test_tensors_made_inside_follow_the_device():
    trace = ts.trace(lambda x: x + torch.ones(4) + torch.arange(4, device=x.device).to("cpu"), X)
    assert trace.extract().to("meta")(X.to("meta")).is_meta


def test_it_starts_from_the_buffers_of_the_call_and_draws_fresh_noise():
    model = noisy()
    copied = copy.deepcopy(model)
    trace = ts.trace(model, X)
    model.eval()
    for function in (trace.extract(), trace.extract(outputs=[-1])):
        torch.manual_seed(1)
        results = [function(X), function(X)]
        torch.manual_seed(1)
        reference = copy.deepcopy(copied)
        same(results, [reference(X), reference(X)])
        assert any(x.equal(reference[1].running_var) for x in function.buffers())


def test_as_a_submodule_traced_again_and_pickled():
    for function in both(ts.trace(Net(), X), "h.1"):
        outer = nn.Sequential(nn.Tanh(), function)
        trace = ts.trace(outer, X)
        assert list(trace.steps.op) == ["tanh", "linear", "add", "linear", "tanh", "linear", "add"]
        assert trace.findings.empty
        same(trace.extract("1")(X), function(X))
        same(pickle.loads(pickle.dumps(outer))(X), trace.output)
        assert len(outer.state_dict()) == 6


def test_a_custom_gradient_is_for_the_inputs_only():
    model = nn.Sequential(nn.Linear(4, 4))
    function, x = ts.trace(model, X).extract("0"), X.clone().requires_grad_()
    function.gradient = lambda inputs, outputs, arriving: arriving[0] * inputs[0] + outputs[0]
    (2 * function(x)).sum().backward()
    (2 * model(X)).sum().backward()
    same(x.grad, 2 * X + model(X))
    same([p.grad for p in function.parameters()], [p.grad for p in model.parameters()])
    for wrong, words in [(X[0], r"\(4,\); expected"), ((X, X), "2 values for 1 input")]:
        function.gradient = lambda *_, wrong=wrong: wrong
        with pytest.raises(ts.UsageError, match=words):
            function(x).sum().backward()


def test_closing_frees_its_tensors_at_once():
    trace = ts.trace(Net(), X)
    gc.collect()
    gc.disable()
    try:
        for function in both(trace, "h.1"):
            with function:
                held = [weakref.ref(x) for x in (*function.parameters(), *function.example_inputs)]
            assert [x() for x in held] == [None] * 7
            with pytest.raises(ts.UsageError, match="closed"):
                function(X)
    finally:
        gc.enable()


def test_a_block_with_a_kv_cache_repeats():
    model = tiny_gpt()
    with ts.load(model).record() as trace:
        model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=2, pad_token_id=0)
    function = trace.extract("transformer.h.1#2")
    shapes = {x.name: x.shape for x in function.signature.inputs}
    assert shapes["hidden_states"] == (1, 1, 16)
    assert [shape for name, shape in shapes.items() if "layers_1" in name] == [(1, 2, 3, 8)] * 2
    assert len(shapes) == 3
    expected = trace.value(function.attributes["last_step"])
    same([function(*function.example_inputs) for _ in range(2)], [expected] * 2)


def test_autocast_is_part_of_it():
    model = Net()
    with torch.autocast("cpu", torch.bfloat16):
        trace = ts.trace(model, X)
    for function in both(trace, "h.1.mlp.2"):
        same(function(*function.example_inputs), trace.value(10))
        assert function.signature.outputs[0].dtype == torch.bfloat16


def test_a_module_that_writes_to_its_input_spares_the_callers():
    for function in both(ts.trace(nn.Sequential(nn.Tanh(), nn.ReLU(True)), X), "1"):
        x = X.clone().requires_grad_()
        same(function(x), X.relu())
        same(x, X)
        same(function.example_inputs[0], X.tanh())


def test_a_module_keeps_its_branches():
    trace = ts.trace(Lambda(lambda _, x, flag: x.sin() if flag else x.cos()), X, torch.tensor(True))
    same(trace.extract()(X, torch.tensor(False)), X.cos())


def test_a_module_that_cannot_be_copied_is_written_out():
    model = Lambda(lambda net, x: net.fc(x), fc=nn.Linear(4, 2), lock=threading.Lock())
    same(ts.trace(model, X).extract()(X + 1), model(X + 1))


def test_a_module_without_steps():
    same(ts.trace(nn.Sequential(nn.Tanh(), nn.Identity()), X).extract("1")(X), X)


@torch.no_grad()
def test_a_fused_layer():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval(), noise(2, 3, 4)
    trace = ts.trace(layer, x)
    for function in (trace.extract(), trace.extract(outputs=[-1])):
        same(function(x + 1), layer(x + 1))


def test_a_value_that_a_hook_replaced_is_an_input():
    scope = ts.load(Net())
    scope.hook("h.1.attn", lambda name, tensor, layer: tensor * 0)
    trace = scope.run(X)
    function = trace.extract("h.1")
    assert [x.name for x in function.signature.inputs] == ["x", "replaced"]
    same(function(*function.example_inputs), trace.value(11))


def test_the_part_before_a_failure_or_a_pause():
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(3, 1))
    trace = ts.trace(model, X)
    same(trace.extract("0")(X), model[0](X))
    with pytest.raises(ts.UsageError, match="did not return"):
        trace.extract("1")
    with ts.load(net := Net()).debug(X) as debugger:
        debugger.goto(8)
        same(debugger.trace.extract("h.0")(X), net.h[0](X))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster": "h.1.atn"}, "Did you mean 'h.1.attn'"),
        ({"cluster": "h"}, "only holds 'h.0'"),
        ({"cluster": 3}, "outputs="),
        ({"cluster": "h.0", "outputs": [1]}, "not both"),
        ({"cluster": "h.0", "name": "a b"}, "name in Python"),
        ({"outputs": [99]}, "no step 99"),
        ({"outputs": "h.0"}, "no step 'h.0'"),
        ({"outputs": []}, "at least one"),
        ({"inputs": [5], "outputs": [3]}, "No output is computed from step 5"),
        ({"inputs": [5], "outputs": [3, 7]}, "Step 3 is not computed"),
    ],
)
def test_a_wrong_choice_is_explained(options, words):
    with pytest.raises(ts.UsageError, match=words):
        ts.trace(Net(), X).extract(**options)


def test_a_model_that_has_changed_is_refused():
    trace = ts.trace(model := Net(), X)
    nn.init.zeros_(model.head.bias)
    with pytest.raises(ts.ReplayError, match="has changed"):
        trace.extract("h.0")


def test_a_loss_in_a_record_body():
    model, labels = Net(), torch.tensor([0, 1, 1])
    with ts.load(model).record() as trace:
        F.cross_entropy(model(X) + model(X * 2), labels)
    function = trace.extract(outputs=[-1])
    y = X.cos()
    same(function(y, labels), F.cross_entropy(model(y) + model(y * 2), labels))


def test_a_pattern_names_the_one_cluster_that_it_fits():
    trace = ts.trace(nn.Sequential(nn.Sequential(nn.Tanh(), nn.ReLU())), torch.ones(2))
    assert trace.extract("*.1").attributes["module"] == "0.1"
    with pytest.raises(ts.UsageError, match=r"fits '0.0' and '0.1'"):
        trace.extract("0.*")


def test_a_jagged_input_is_copied_whole():
    model = nn.Linear(4, 2)
    x = torch.nested.nested_tensor([torch.ones(1, 4), torch.ones(3, 4)], layout=torch.jagged)
    function = ts.trace(model, x).extract()
    same(function(x).values(), model(x).values())
