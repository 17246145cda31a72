"""Models that torch exported come back with their modules, keys, classes and ties."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.onnx.convert.converting import checked, converted, exported


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.GELU(), nn.Dropout(), nn.Linear(12, 8))
        self.layer_scale = nn.Parameter(torch.ones(8))

    def forward(self, x):
        y = self.norm(x)
        q, k, v = (
            layer(y).view(x.size(0), x.size(1), 2, 4).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        y = (F.softmax(q @ k.transpose(2, 3) / 2, -1) @ v).transpose(1, 2)
        return x + self.mlp(y.reshape(x.size(0), x.size(1), 8)) * self.layer_scale


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(20, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Stage(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.norm = nn.BatchNorm2d(inputs)
        self.conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(self.conv(self.relu(self.norm(x))))


@pytest.fixture(scope="module", params=[{"opset_version": 13}, {"dynamo": True}], ids=str)
def language(request):
    torch.manual_seed(0)
    original = Language().eval()
    ids = [torch.randint(20, shape) for shape in ((2, 5), (3, 7))]
    model = exported(original, ids[0], axes=(0, 1), **request.param)
    return original, *checked(model, *([x.numpy()] for x in ids))


def test_the_state_dict_is_the_originals(language):
    original, model, _ = language
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_layers_are_torchs_own_under_their_names(language):
    original, model, _ = language
    for name, module in original.named_modules():
        if type(module).__module__.startswith("torch.nn") and not isinstance(module, nn.Dropout):
            assert type(model.get_submodule(name)) is type(module), name


def test_repeated_blocks_are_one_class_in_a_loop(language):
    _, _, source = language
    assert source.count("\nclass ") == 2
    assert "nn.ModuleList(Block() for _ in range(3))" in source
    assert "for layer in self.blocks:" in source


def test_shapes_are_integers(language):
    assert "torch.tensor" not in language[2]
    assert "tolist" not in language[2]


def test_gradients_are_the_originals_so_only_tied_weights_are_tied(language):
    original, model, _ = language
    ids = torch.randint(20, (2, 4))
    original(ids).square().mean().backward()
    model(ids)[0].square().mean().backward()
    assert model.head.weight is model.tokens.weight
    assert len([*model.parameters()]) == len([*original.parameters()])
    for name, parameter in original.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, parameter.grad)


def test_blocks_that_differ_in_size_share_a_class():
    original = nn.Sequential(Stage(3, 4, 1), Stage(4, 6, 2), nn.MaxPool2d(2)).eval()
    for stage in original[:2]:
        stage.norm.running_mean.normal_()
    x = torch.randn(2, 3, 8, 8)
    model, source = checked(exported(original, x), [x.numpy()], [x[:1].numpy()])
    assert "def __init__(self, num_features, out_channels, stride=1):" in source
    assert [repr(model[1].norm), repr(model[1].conv)] == [
        repr(original[1].norm),
        repr(original[1].conv),
    ]
    assert isinstance(model[2], nn.MaxPool2d)
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    torch.testing.assert_close(model.train()(x)[0], original.train()(x))


class Odd(nn.Module):
    """Shares a layer, reads a child's weight, and has a parameter with no axes."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(4, 4)
        self.gate = nn.Sequential(nn.PReLU(4))
        self.gate[0].gain = nn.Parameter(torch.tensor(1.5))

    def forward(self, x):
        x = self.shared(self.gate(self.shared(x)))
        return x @ self.shared.weight * self.gate[0].gain


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(2.5))
        self.register_buffer("table", torch.randn(3, 4))

    def forward(self, x):
        return (x + self.table) / self.temperature


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_learned_number_stays_a_parameter(dynamo):
    model, _ = converted(exported(Tempered().eval(), torch.randn(2, 3, 4), dynamo=dynamo))
    assert set(model.state_dict()) == {"temperature", "table"}
    assert model.temperature.requires_grad
    assert model.table.requires_grad != dynamo  # the older exporter does not mark buffers


def test_a_weight_that_is_used_in_several_ways_stays_one_parameter():
    original, x = Odd(), torch.randn(2, 4)
    model, _ = converted(exported(original, x, do_constant_folding=False))
    original(x).sum().backward()
    model(x)[0].sum().backward()
    gradients = [{name: p.grad for name, p in m.named_parameters()} for m in (model, original)]
    torch.testing.assert_close(*gradients)
