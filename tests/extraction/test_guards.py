"""Where Python read a tensor, a function is right for other inputs too, or refuses them."""

import math

import pytest
import torch
from torch import nn

import tensorscope as ts
from tests.zoo import Lambda, same

X = torch.tensor([[1.0, -2.0], [3.0, 0.5]])
ALIKE = torch.tensor([[2.0, -1.0], [3.0, 1.5]])  # the same signs, and the same maximum
OTHER = torch.tensor([[-4.0, -1.0], [0.0, 2.0]])
LIMIT = -0.5


def chosen_last(x):
    first, second = x.sin(), x.cos()
    return first if x.sum() > 0 else second


def looping(x):
    y = x * 1
    while y.max() > 0.5:
        y /= 2
    return y


def named(x):
    top = x.max().item()
    print(top)
    return x / top


def written(x):
    y = x * 1
    row = y[0]
    row[0] = x.max().item()
    return y


def counted(x):
    kept = x[x > 0]
    return kept.sum() / kept.shape[0]


READS = {
    "if": lambda x: x.sin() if x.sum() > 0 else x.cos(),
    "if not": lambda x: x.sin() if (x == 0).sum() else x.cos(),
    "chosen last": chosen_last,
    "while": looping,
    "item": lambda x: x / x.max().item(),
    "named": named,
    "written": written,
    "compared": lambda x: x.sin() if x.sum().item() > LIMIT else x.cos(),
    "compared, reversed": lambda x: x.sin() if 0 >= float(x.sum()) else x.cos(),  # noqa: SIM300
    "tested": lambda x: x.sin() if math.isfinite((1 / x).sum().item()) else x.cos(),
    "int": lambda x: x.roll(int(x.max() + 0.5)),
    "index": lambda x: [x.sin, x.cos][x[0].argmax()](),
    "tolist": lambda x: x * sum((x > 0).flatten().tolist()),
    "numpy": lambda x: x * torch.from_numpy(x.sign().numpy()),
    "equal": lambda x: x.sin() if torch.equal(x[1], x[1].clamp(min=0.1)) else x.cos(),
    "allclose": lambda x: x.sin() if x[1].allclose(x[1] * 0, atol=2.5) else x.cos(),
    "in": lambda x: x.sin() if 3 in x else x.cos(),
    "a count": counted,
    "none found": lambda x: x.sin() if len((x == 0).nonzero()) else x.cos(),
    "a loop over none": lambda x: sum(x[x == 0] + 1, x * 2),
    "a slice's size": lambda x: x * x[: x[0].argmax()].size(0),
}


def extracted(trace, **where):
    with pytest.warns(ts.TensorscopeWarning, match=r"test_guards.py:\d+"):
        return trace.extract(**where)


@pytest.mark.parametrize("name", READS)
def test_right_or_refused(name):
    original = READS[name]
    trace = ts.trace(lambda x: original(x + 0), X)
    for function in (extracted(trace), extracted(trace, inputs=[0])):
        same(function(ALIKE), original(ALIKE))
        with pytest.raises(ts.UsageError, match=r"At test_guards.py:\d+") as caught:
            function(OTHER)
        assert list(caught.value.findings.check) == ["argument-value"]


def test_the_source_has_its_guards():
    namespace = {}
    exec(extracted(ts.trace(chosen_last, X)).source, namespace)
    same(namespace["ChosenLast"]()(ALIKE), ALIKE.sin())
    with pytest.raises(ValueError, match="Python reads at test_guards"):
        namespace["ChosenLast"]()(OTHER)


class Logging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms, self.total = [], 0.0

    def forward(self, x):
        top = x.max().item()
        print(f"{top:.1f} of {x.tolist()}")
        self.norms.append(x.norm().item())
        self.total += float(x.sum())
        self.seen = x.detach().numpy()
        return x.sin()


class Scaling(nn.Module):
    def forward(self, x):
        self.scale = x.max().item()
        return self.scaled(x)

    def scaled(self, x):
        return x / self.scale


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / x.max().item()


@pytest.mark.parametrize(
    "original",
    [Logging(), lambda x: x.float() * torch.ones(()).item(), lambda x: Clip.apply(x)],
    ids=["logged", "constant", "in a custom function"],
)
def test_a_read_that_fixes_nothing_has_no_guard(original):
    same(ts.trace(original, X).extract(outputs=[-1])(OTHER), original(OTHER))


def test_a_stored_value_that_the_model_uses_has_one():
    with pytest.raises(ts.UsageError, match="another value"):
        extracted(ts.trace(Scaling(), X), outputs=[-1])(OTHER)


def test_a_branch_before_the_region_is_not_its_own():
    trace = ts.trace(lambda x: (x.sin() if x.sum() > 0 else x.cos()).exp(), X)
    same(trace.extract(inputs=[2])(OTHER), OTHER.exp())


def test_a_weight_that_python_read_may_be_trained():
    model = Lambda(lambda m, x: m.fc(x) * m.fc.bias.sum().item(), fc=nn.Linear(2, 2))
    function = extracted(ts.trace(model, X), outputs=[-1])
    same(function(OTHER), model(OTHER))
    function(X).sum().backward()
    torch.optim.SGD(function.parameters(), 1).step()
    with pytest.raises(ts.UsageError, match="another value"):
        function(X)


def test_a_branch_beside_a_fused_layer():
    layer = nn.TransformerEncoderLayer(2, 2, 4, batch_first=True)
    model = Lambda(lambda m, x: m.layer(x) if x.sum() > 0 else x, layer=layer).eval()
    with torch.no_grad():
        trace = ts.trace(model, X[None])
        assert trace.steps.op.iloc[-1] == "_transformer_encoder_layer_fwd"
        with pytest.raises(ts.UsageError, match="another value"):
            extracted(trace, outputs=[-1])(OTHER[None])


def test_a_branch_between_the_calls_of_a_recording():
    with ts.load(model := nn.Tanh()).record() as trace:
        y = model(X)
        print(y.mean().item())
        model(y.sin() if y.sum().item() > 0 else y.cos())
    function = extracted(trace, inputs=[0], outputs=[-1])
    same(function(ALIKE), ALIKE.sin().tanh())
    with pytest.raises(ts.UsageError, match="another value"):
        function(OTHER)
