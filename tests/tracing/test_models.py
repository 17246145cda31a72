"""Any inputs and outputs, training and grad modes give what they give untraced."""

import collections
import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorscope as ts
from tests.zoo import BLOCK_OPS, Block, Lambda, check_statistics, noisy, ops, same

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|deprecated)")
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor


def gradients(model, output):
    model.zero_grad()
    output.square().sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_nested_and_keyword_inputs_arrive_as_the_same_objects():
    x = torch.ones(2)
    args = {"a": [x, (x, None)]}, Pair(x, "text"), Batch(x), iter([x])
    trace = ts.trace(Lambda(lambda _, *args, **kwargs: (*args, kwargs["extra"])), *args, extra=x)
    assert [id(item) for item in trace.output] == [id(item) for item in (*args, x)]


@pytest.mark.parametrize(
    "keyword", ["self", "model", "args", "kwargs", "device", "stats", "module", "target"]
)
def test_every_keyword_goes_to_the_model(keyword):
    def model(**given):
        return given[keyword] + 1

    given = {keyword: torch.ones(1)}
    for target in [model] if keyword == "self" else [model, Lambda(lambda _, **k: model(**k))]:
        for trace in ts.trace(target, **given), ts.load(target).run(**given):
            assert trace.output.item() == trace.value(0).item() == 2


def cyclic(x):
    items = [x]
    items.append(items)
    return items


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: None,
        lambda x: "text",
        lambda x: x.tolist(),
        lambda x: x.numpy(),
        lambda x: {"a": [None, Pair(1, x)]},
        lambda x: (item for item in x),
        Batch,
        torch.distributions.Categorical,
        cyclic,
    ],
)
def test_any_output_comes_back_untouched(wrap):
    made = []
    trace = ts.trace(Lambda(lambda _, x: made.append(wrap(x * 2)) or made[0]), torch.ones(2))
    assert trace.output is made[0]
    assert ops(trace)[0] == "mul"


def test_an_input_that_refuses_inspection_does_not_fail_the_run():
    class Settings(dict):
        __getattr__ = dict.__getitem__

    class Proxy:
        __slots__ = ()

        def __getattr__(self, name):
            raise RuntimeError("unbound")

    trace = ts.trace(lambda x, s, p: x * s.scale, torch.ones(1), Settings(scale=3), Proxy())
    assert trace.output.item() == 3


@pytest.mark.parametrize("stats", [True, False])
def test_lazy_modules(stats):
    def build():
        torch.manual_seed(1)
        return nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())

    x = torch.randn(5, 4)
    expected, model = build()(x), build()
    trace = ts.load(model, stats=stats).run(x)
    same(trace.output, expected)
    assert [type(layer) for layer in model] == [nn.Linear, nn.BatchNorm1d]
    assert trace.steps.query("op == 'linear'")["shape"].item() == (5, 3)


LAYERS = {
    "lstm": lambda: nn.LSTM(4, 3, num_layers=2, dropout=0.5),
    "gru": lambda: nn.GRU(4, 3, bidirectional=True),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
    "old spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "noisy": noisy,
    "data parallel": lambda: nn.DataParallel(Block(), device_ids=[]),
    "fx": lambda: torch.fx.symbolic_trace(Block()),
}


@pytest.mark.parametrize("build", LAYERS.values(), ids=LAYERS)
def test_training_gives_the_same_output_gradients_state_and_random_numbers(build):
    def outcome(run):
        torch.manual_seed(1)
        model = build()
        output = run(model, torch.randn(5, 4))
        first = output[0] if isinstance(output, tuple) else output
        return output, gradients(model, first), model.state_dict(), torch.rand(1)

    same(outcome(lambda model, x: ts.trace(model, x).output), outcome(lambda model, x: model(x)))


def test_a_recorded_training_loop_learns_the_same_weights():
    def train(model):
        torch.manual_seed(1)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(2):
            gradients(model, model(torch.randn(5, 4)))
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return model.state_dict()

    model = noisy()
    expected = train(copy.deepcopy(model))
    with ts.load(model).record() as trace:
        train(model)
    same(model.state_dict(), expected)
    assert ops(trace).count("backward") == 2


@pytest.mark.parametrize(
    "mode", [torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("inside", [False, True])
def test_the_callers_and_the_models_modes_apply(mode, inside):
    model, x = Block(), torch.randn(2, 4)
    expected = mode()(model)(x)
    trace = ts.trace(mode()(model.forward), x) if inside else mode()(ts.trace)(model, x)
    same(trace.output, expected)
    assert trace.output.requires_grad == expected.requires_grad
    assert trace.output.is_inference() == expected.is_inference()
    assert ops(trace) == BLOCK_OPS
    check_statistics(trace.steps.iloc[-1], expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpointing_with_hooks(reentrant, backward_inside):
    model = Lambda(lambda m, x: checkpoint(m.block, x, use_reentrant=reentrant), block=Block())
    x = torch.randn(2, 4, requires_grad=True)
    expected, norms = gradients(model, model(x)), []
    scope = ts.load(model)
    scope.hook("*.attn")
    scope.hook("*.mlp", lambda name, x, layer: norms.append(x.norm()))
    with scope.record() as trace:
        output = model(x)
        found = gradients(model, output) if backward_inside else None
    same(found or gradients(model, output), expected)
    same(trace.tensors.all("block.attn"), [model.block.attn(x)])
    assert len(norms) == 1
    same(trace.value(ops(trace).index("linear")), model.block.attn(x))
