"""Each trait is held against what torch does when the op runs."""

import pytest
import torch
import torch.nn.functional as F

import tensorscope as ts
from tensorscope.api.trace import run_of
from tensorscope.record import op_traits as traits
from tensorscope.record.memory import is_view
from tensorscope.tracing.ops import identify

aten = torch.ops.aten
ROWS = torch.tensor([3, 0])
MASK = torch.tensor([True, False, False, True])
SHAPE = (4, 1, 4, 4)


def numbers(kind="contiguous"):
    """All different, and exact in every dtype."""
    x = torch.arange(1.0, 65).reshape(SHAPE)
    return {"contiguous": x, "transposed": x.mT, "complex": x * (1 + 1j)}[kind]


def method(name, *args):
    return lambda x: getattr(x, name)(*args)


def methods(names, *args):
    return {name: method(name, *args) for name in names.split()}


ROW_SOURCE = torch.zeros(2, *SHAPE[1:])
INDEX = torch.zeros(2, 1, 4, 4, dtype=torch.int64)
TEMPLATE = torch.zeros(4, 4, 4)

# One call of each op that hands elements on, and of some that do not.
CALLS = {
    **methods("detach positive clone contiguous flatten ravel squeeze squeeze_ adjoint conj"),
    **methods("cpu float half double bfloat16 long int bool unbind diagonal requires_grad_ neg"),
    **{name: lambda x, name=name: getattr(x, name) for name in ("data", "mT", "mH", "real")},
    **{name: getattr(aten, name) for name in ("alias", "lift_fresh", "_to_copy")},
    **methods("view reshape", 4, 4, 4),
    **methods("view_as reshape_as type_as expand_as", TEMPLATE[None].expand(4, -1, -1, -1)[:, :1]),
    **methods("transpose transpose_ swapaxes swapdims movedim moveaxis select", 0, 2),
    **methods("unsqueeze unsqueeze_ flip roll cumsum", 2),
    **methods("split chunk tensor_split vsplit dsplit repeat_interleave", 2),
    **methods("expand broadcast_to repeat tile", (4, 2, 4, 4)),
    **methods("to type", torch.float64),
    **methods("index_copy index_copy_", 0, ROWS, ROW_SOURCE),
    **methods("index_put index_put_", (ROWS,), ROW_SOURCE),
    **methods("index_fill index_fill_", 0, ROWS, 0),
    **methods("scatter scatter_", 0, INDEX, ROW_SOURCE),
    **methods("masked_fill masked_fill_", MASK, 0),
    **methods("masked_scatter masked_scatter_", MASK, TEMPLATE),
    "_unsafe_view": lambda x: aten._unsafe_view(x, (4, 4, 4)),
    "as_strided": method("as_strided", (2, 2), (1, 2)),
    "as_tensor": torch.as_tensor,
    "broadcast_tensors": lambda x: torch.broadcast_tensors(x, x[:, :, :1].expand(4, 2, 4, 4))[:1],
    "gather": method("gather", 0, INDEX),
    "getitem": lambda x: x[ROWS],
    "hsplit": method("hsplit", 1),
    "index": lambda x: aten.index(x, [ROWS]),
    "index_select": method("index_select", 0, ROWS),
    "masked_select": method("masked_select", MASK),
    "narrow": method("narrow", 0, 1, 2),
    "permute": method("permute", 3, 2, 1, 0),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "setitem": lambda x: (x.__setitem__(0, 0), x)[1],
    "slice": lambda x: aten.slice(x, 0, 1, 3),
    "split_with_sizes": method("split_with_sizes", (1, 3)),
    "take": method("take", ROWS),
    "take_along_dim": method("take_along_dim", INDEX, 0),
    "unflatten": method("unflatten", 0, (2, 2)),
    "unfold": method("unfold", 0, 2, 2),
}
# These need an operand of another kind, which the first function makes.
OTHER_OPERANDS = {
    "T": (method("view", 8, 8), lambda x: x.T),
    "H": (method("view", 8, 8), lambda x: x.H),
    "t": (method("view", 8, 8), torch.t),
    "t_": (method("view", 8, 8), method("t_")),
    "numpy_T": (method("view", 8, 8), aten.numpy_T),
    "matrix_H": (method("view", 8, 8), aten.matrix_H),
    "meshgrid": (torch.flatten, lambda x: torch.meshgrid(x, x, indexing="ij")),
    "pixel_shuffle": (method("view", 4, 4, 4), lambda x: F.pixel_shuffle(x, 2)),
    "view_as_complex": (method("view", 32, 2), torch.view_as_complex),
    "view_as_real": (method("mul", 1 + 1j), torch.view_as_real),
    "imag": (method("mul", 1 + 1j), torch.imag),
}
EVERY_CALL = {name: (torch.clone, call) for name, call in CALLS.items()} | OTHER_OPERANDS


def traced(call, x):
    """The last step of the call, and the tensors that it returns."""
    trace = ts.trace(call, x)
    result = trace.output
    return run_of(trace).record.steps[-1], result if isinstance(result, tuple) else (result,)


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def elements(x):
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return sorted(x.flatten().tolist())


def test_every_op_that_hands_elements_on_is_tried():
    assert traits.PRESERVING - EVERY_CALL.keys() == {"cuda"}


@pytest.mark.parametrize("name", EVERY_CALL)
def test_what_an_op_does_with_memory_and_elements(name):
    make, call = EVERY_CALL[name]
    before = elements(x := make(numbers()))
    step, results = traced(call, x)
    assert step.op == name
    assert is_view(step) == all(shares_memory(result, x) for result in results)
    assert is_view(step) or name not in traits.VIEWS
    assert elements(results[0]) == before or name not in traits.REARRANGING
    is_handed_on = all({*elements(result)} <= {0, *before} for result in results)
    assert is_handed_on == (name in traits.PRESERVING or name == "unfold")
    if name in traits.RESHAPES:
        assert results[0].flatten().tolist() == before


@pytest.mark.parametrize("name", sorted(traits.PERMUTATIONS))
def test_only_a_transpose_that_does_not_conjugate_keeps_every_element(name):
    make, call = EVERY_CALL[name]
    before = elements(x := make(numbers("complex")))
    assert (elements(call(x)) == before) == (name in traits.REARRANGING)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize(
    "call",
    [
        *(CALLS[x] for x in ("contiguous", "flatten", "ravel", "reshape", "float", "_to_copy")),
        lambda x: x.to(torch.float32, copy=True),
        lambda x: x[1:, None, ..., 0],
        lambda x: x[..., MASK],
        lambda x: F.unfold(x, 2),
        lambda x: F.dropout(x, 0.5),
        lambda x: F.dropout(x, 0.5, training=False),
        lambda x: F.alpha_dropout(x, 0.5),
        lambda x: torch.native_dropout(x, 0.5, False),
        lambda x: F.relu(x, inplace=True),
    ],
)
def test_an_op_that_copies_only_sometimes(call, layout):
    step, results = traced(call, x := numbers(layout))
    assert is_view(step) == shares_memory(results[0], x)


def test_every_view_that_torch_declares_is_known():
    names = [x for x in vars(torch.Tensor.__base__) if x[0] != "_" and x[-1] != "_"]
    views = {x for x in names if any(op.is_view for op in overloads(x))}
    sometimes = {*traits.CASTS, *traits.COPYING_RESHAPES, "contiguous", "unfold"}
    sparse = {"coalesce", "values", *(x for x in views if x.endswith("indices"))}
    rare = {"slice_inverse", "pin_memory", "resolve_conj", "resolve_neg"}
    named = {"align_to", "refine_names", "rename"}  # of named tensors, which torch 2.13 has dropped
    assert views - traits.VIEWS - sometimes - sparse - named == rare


def overloads(name):
    packet = getattr(aten, name, None)
    return [getattr(packet, x) for x in packet.overloads()] if hasattr(packet, "overloads") else []


@pytest.mark.parametrize("name", sorted(traits.REDUCTIONS))
def test_a_reduction_drops_its_axis_unless_it_is_kept(name):
    reduce = getattr(torch, name, None) or getattr(torch.linalg, name)
    for keepdim, shape in ((False, (4, 1, 4)), (True, (4, 1, 1, 4))):
        result = reduce(numbers(), dim=2, keepdim=keepdim)
        assert (result[0] if isinstance(result, tuple) else result).shape == shape


@pytest.mark.parametrize(
    "name", sorted(x for x in traits.ELEMENTWISE - traits.CASTS if x[-1] != "_")
)
def test_an_elementwise_op_commutes_with_a_transpose(name):
    def apply(x):
        op = getattr(torch, name, None) or getattr(torch.Tensor, name)
        special = {"where": (x > 0.5, x, -x), "masked_fill": (x, x > 0.5, 0)}
        if name in special:
            return op(*special[name])
        schemas = [overload._schema.arguments for overload in overloads(name)]
        count = min(sum(not (x.has_default_value() or x.kwarg_only) for x in a) for a in schemas)
        return op(*[x, x + 1, x + 2][:count])

    x = numbers().view(8, 8) / 65
    torch.testing.assert_close(apply(x.T), apply(x).T, equal_nan=True)


@pytest.mark.parametrize("name", sorted(traits.FACTORIES))
def test_a_factory_takes_a_device(name):
    args = {
        "linspace": (0, 1, 2),
        "logspace": (0, 1, 2),
        "full": ((2,), 1),
        "randint": (2, (2,)),
        "empty_strided": ((2,), (1,)),
        "empty_permuted": ((2,), (0,)),
    }.get(name, (2,))
    assert getattr(torch, name)(*args, device="meta").is_meta


def test_every_op_that_torch_tags_as_seeded_draws_random_numbers():
    names = {x.name[6:] for x in torch._C._jit_get_all_schemas() if x.name.startswith("aten::")}
    ops = [op for name in names if name[0] != "_" for op in overloads(name)]
    seeded = {identify(op).name for op in ops if torch.Tag.nondeterministic_seeded in op.tags}
    assert len(seeded) > 40
    assert [name for name in seeded if not traits.draws_random_numbers(name)] == []


DRAWS = {
    "scaled_dot_product_attention": lambda x: F.scaled_dot_product_attention(x, x, x, None, 0.5),
    "fractional_max_pool2d": lambda x: F.fractional_max_pool2d(x, 2, output_size=2),
    "gumbel_softmax": F.gumbel_softmax,
    "kaiming_uniform_": lambda x: torch.nn.init.kaiming_uniform_(x.clone()),
    "_standard_gamma": torch._standard_gamma,
    "_sample_dirichlet": torch._sample_dirichlet,
    "normalize": F.normalize,
    "lgamma": torch.lgamma,
    "poisson_nll_loss": lambda x: F.poisson_nll_loss(x / 64, x),
}


@pytest.mark.parametrize("name", DRAWS)
def test_an_op_draws_random_numbers_if_it_moves_the_generator(name):
    before = torch.get_rng_state()
    step, _ = traced(DRAWS[name], numbers())
    assert step.op == name
    assert traits.draws_random_numbers(name) == (not torch.get_rng_state().equal(before))
