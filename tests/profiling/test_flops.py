"""Each count is held against the textbook's formula."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import register_flop_formula

from tensorscope.profiling.flop_formulas import may_multiply_matrices
from tests.zoo import Lambda


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


# A function, its operands' shapes, and its multiply-adds. The gradients take twice as many.
PRODUCTS = {
    "matrices": (torch.matmul, [(3, 4), (4, 5)], 3 * 4 * 5),
    "broadcast": (torch.matmul, [(2, 1, 3, 4), (6, 4, 5)], 2 * 6 * 3 * 4 * 5),
    "linear": (F.linear, [(2, 3, 4), (5, 4), (5,)], 2 * 3 * 4 * 5),
    "addbmm": (torch.addbmm, [(3, 5), (2, 3, 4), (2, 4, 5)], 2 * 3 * 4 * 5),
    "in place": (lambda c, a, b: c.clone().addmm_(a, b), [(3, 5), (3, 4), (4, 5)], 3 * 4 * 5),
    "einsum": (lambda a, b: torch.einsum("bhqd,bkd->bhqk", a, b), [(2, 3, 4, 5), (2, 6, 5)], 720),
    "conv": (lambda x, w: F.conv2d(x, w, stride=2), [(2, 3, 7, 7), (4, 3, 3, 3)], 2 * 9 * 108),
    "grouped": (lambda x, w: F.conv2d(x, w, groups=4), [(1, 8, 5, 5), (12, 2, 3, 3)], 9 * 216),
    "unbatched": (F.conv1d, [(3, 9), (4, 3, 2)], 8 * 24),
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, stride=2, groups=2),
        [(2, 4, 5, 5), (4, 3, 3, 3)],
        2 * 25 * 108,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products_and_convolutions(name, profiled):
    function, shapes, count = PRODUCTS[name]
    profile = profiled(function, *leaves(*shapes), backward=True)
    assert (profile.flops, profile.backward_flops, profile.gaps) == (2 * count, 4 * count, [])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_vectors_and_composites_count_in_every_mode(mode, profiled):
    def model(matrix, vector, weight):
        pair = F.bilinear(matrix, matrix, weight)
        return (matrix @ vector).sum() + vector @ vector + F.linear(matrix, matrix).sum() + pair

    with mode():
        steps = profiled(model, *leaves((3, 4), (4,), (5, 4, 4))).steps
    assert list(steps.flops[steps.flops > 0]) == [2 * 3 * 5 * 16, 24, 8, 72]


@pytest.mark.parametrize("backend", [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION])
def test_attention_counts_the_same_fused_or_not(backend, profiled):
    def attend(*args):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*args, is_causal=True, enable_gqa=True)

    profile = profiled(attend, *leaves((2, 4, 6, 8), (2, 2, 6, 8), (2, 2, 6, 8)), backward=True)
    assert profile.flops == 2 * (2 * 4 * 6 * 6 * 8) * 2
    assert profile.backward_flops == 2 * profile.flops


def encoder_flops(length):
    return 2 * (length * (4 * 8 * 8 + 2 * 8 * 16) + 2 * length * length * 8)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_the_encoders_fused_path(profiled):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = {"src_key_padding_mask": torch.arange(5) >= torch.tensor([[5], [3]])}
    assert profiled(model, x).flops == 4 * encoder_flops(5)
    with torch.no_grad():
        fused, nested = profiled(model, x), profiled(model, x, kwargs=padding)
        attention = profiled(Lambda(lambda m, x: m.a(x, x, x), a=model.layers[0].self_attn), x)
    assert "_transformer_encoder_layer_fwd" in set(fused.steps.op)
    assert fused.flops == 4 * encoder_flops(5)
    assert nested.flops == 2 * (encoder_flops(5) + encoder_flops(3))
    assert attention.flops == 2 * (encoder_flops(5) - 2 * 5 * 2 * 8 * 16)
    assert fused.gaps == nested.gaps == attention.gaps == []


@pytest.mark.parametrize(("kind", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_recurrent_layers(kind, gates, profiled):
    model = kind(3, 5, num_layers=2, bidirectional=True)
    x, state = leaves((4, 2, 3), (4, 2, 5))
    profile = profiled(model, x, (state, state) if gates == 4 else state, backward=True)
    assert profile.flops == 2 * 4 * 2 * 2 * gates * 5 * ((3 + 5) + (10 + 5))
    assert (profile.backward_flops, profile.gaps) == (2 * profile.flops, [])


def test_only_the_gradients_that_are_needed_count(profiled):
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2).requires_grad_(False), nn.Linear(2, 3))
    steps = profiled(model, torch.ones(5, 4), backward=True).steps
    assert list(steps.backward_flops / steps.flops) == [1, 1, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_pays_for_its_forward_again(reentrant, profiled):
    block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    model = Lambda(lambda m, x: checkpoint(m.block, x, use_reentrant=reentrant), block=block)
    profile = profiled(model, *leaves((3, 4)), backward=True)
    assert (profile.flops, profile.backward_flops, profile.gaps) == (96, 3 * 96, [])
    assert profile.saved_bytes == 3 * 4 * 4
    assert block[0].weight.grad is None


def test_a_sparse_product_counts_the_elements_that_are_stored(profiled):
    assert profiled(torch.mm, torch.eye(6).to_sparse(), torch.ones(6, 3)).flops == 2 * 6 * 3


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscripts_backward_is_tied_to_its_steps(profiled):
    model = nn.Sequential(torch.jit.script(nn.Linear(4, 8)), nn.Linear(8, 2))
    modules = profiled(model, torch.ones(1, 4), backward=True).modules
    assert list(modules.backward_flops) == [128, 64, 64]


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_that_is_optimised_for_inference_is_counted_or_has_a_gap(profiled):
    model = torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(2, 4, 3).eval()))
    profile = profiled(model, torch.ones(1, 2, 5, 5))
    assert (profile.flops == 2 * 36 * 18) != bool(profile.gaps)  # not every build has oneDNN


def test_a_call_with_its_own_backward_is_not_made_to_differentiate_its_inputs(profiled):
    model = nn.Linear(4, 2)
    profile = profiled(lambda x: model(x).sum().backward(), torch.ones(1, 4), backward=True)
    assert (profile.flops, profile.backward_flops) == (32, None)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchscript_and_quantised_layers(profiled):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), torch.ones(3, 4)
    for twin in (torch.jit.script(model), torch.ao.quantization.quantize_dynamic(model)):
        profile = profiled(twin, x)
        assert (profile.flops, profile.gaps) == (2 * 3 * 4 * 8, [])


def custom_op(name):
    @torch.library.custom_op(f"profiled::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    return op


class ThroughNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(x.detach().numpy() @ x.detach().numpy())


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (custom_op("unknown"), "profiled::unknown"),
        (ThroughNumPy.apply, "ThroughNumPy"),
        (torch.linalg.inv, "aten::linalg_inv_ex"),
        (torch.fft.rfft, "aten::_fft_r2c"),
    ],
)
def test_what_has_no_formula_is_missing_and_not_zero(function, name, profiled):
    profile = profiled(lambda x: function(x @ x), torch.eye(3))
    assert profile.flops == 54
    assert profile.steps.flops.isna().iloc[-1]
    assert profile.gaps == [f"The FLOPs leave out {name}, for which there is no formula."]
    assert "not fully measured" in repr(profile).splitlines()[0]
    assert "≥ 54 FLOPs" in repr(profile)


def test_a_formula_that_is_registered_with_torch_is_used(profiled):
    op = custom_op("known")
    register_flop_formula(torch.ops.profiled.known)(lambda x, out_shape: 2 * x[0] ** 3)
    profile = profiled(op, torch.eye(3))
    assert (profile.flops, profile.gaps) == (54, [])


def test_work_in_numpy_or_on_another_thread_is_a_gap(profiled):
    def threaded(m, x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(m.a, x).result()

    (gap,) = profiled(lambda x: torch.from_numpy(x.numpy() @ x.numpy()), torch.eye(2)).gaps
    assert gap.startswith("Tensors are handed to NumPy at test_flops.py:")
    (gap,) = profiled(Lambda(threaded, a=nn.Linear(2, 2)), torch.eye(2)).gaps
    assert gap.startswith("Other threads run Linear.")


def test_no_op_that_torch_calls_elementwise_or_a_reduction_is_taken_for_a_product():
    tags, checked = {torch.Tag.pointwise, torch.Tag.reduction, torch.Tag.view_copy}, 0
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.partition(".")
        if packet.startswith("aten::"):
            op = getattr(getattr(torch.ops.aten, packet[6:]), overload or "default")
            if op.is_view or tags.intersection(op.tags):
                assert not may_multiply_matrices(packet), name
                checked += 1
    assert checked > 500
