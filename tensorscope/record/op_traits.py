"""What each op does with its operands' elements and memory, by the name that a `Step` gives it.

First come small families of ops that do the same thing. The traits below are unions of those, so
a new op is named once, in its family. The tests hold the traits against torch.
"""

import functools
import re


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


def _with_in_place(names: str) -> frozenset[str]:
    return frozenset(name + suffix for name in names.split() for suffix in ("", "_"))


# Every element, once.
ALIASES = _ops("alias data detach lift_fresh positive")
_SAME_ORDER = _ops("view view_as _unsafe_view unflatten") | _with_in_place("squeeze unsqueeze")
COPYING_RESHAPES = _ops("reshape reshape_as flatten ravel")  # they copy only if the strides demand
_TRANSPOSES = _ops("T numpy_T mT permute movedim moveaxis swapaxes swapdims")
_TRANSPOSES |= _with_in_place("t transpose")
_REORDERED_COPIES = _ops("flip roll pixel_shuffle pixel_unshuffle")

# Every element, perhaps changed or repeated.
_CONJUGATE_TRANSPOSES = _ops("H matrix_H mH adjoint")
CASTS = _ops("to _to_copy type type_as as_tensor cpu cuda")
CASTS |= _ops("float half double bfloat16 long int bool")
_EXPANSIONS = _ops("expand expand_as broadcast_to")
_REPEATS = _ops("repeat tile")
CONCATENATIONS = _ops("cat concat concatenate")

# Some of the elements.
SLICES = _ops("slice narrow select")
SPLITS = _ops("split split_with_sizes tensor_split hsplit vsplit dsplit chunk unbind")
_OTHER_VIEWS = _ops("as_strided diagonal conj real imag view_as_real view_as_complex")
GATHERS = _ops("getitem index index_select gather take take_along_dim masked_select")
GATHERS |= _ops("repeat_interleave")

# The first operand, with some elements replaced: by another tensor's, or by one number.
INDEXED_COPIES = _ops("setitem index_put_ index_copy_")
SCATTERS = INDEXED_COPIES | _ops("index_put index_copy") | _with_in_place("scatter masked_scatter")
PARTIAL_FILLS = _with_in_place("masked_fill index_fill")

# New tensors.
_EMPTY = _ops("empty empty_strided empty_permuted")
_FILLED = _ops("zeros ones full")
CONSTANTS = _FILLED | {form.format(x) for x in _FILLED for form in ("{}_like", "new_{}")}

# Arithmetic.
REDUCTIONS = _ops("sum nansum mean nanmean prod std var median logsumexp norm vector_norm")
REDUCTIONS |= _ops("max min amax amin argmax argmin all any")
RECURRENT = _ops("lstm gru rnn_tanh rnn_relu")
DROPOUTS = _ops("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
# Torch runs a whole attention layer as one of these, in eval mode without gradients.
FUSED = _ops("_native_multi_head_attention _transformer_encoder_layer_fwd")

# Ways out of torch. Some casts share a name with these: `float(x)` is not `x.float()`.
VALUE_READS = _ops("item tolist bool int float equal allclose contains")
EXPOSING = _ops("numpy array dlpack")  # they hand its memory to code whose writes no mode sees
POINTERS = _ops("data_ptr __cuda_array_interface__")  # they give its address, as for a kernel


# These change the shape, and not the order of the elements.
RESHAPES = _SAME_ORDER | COPYING_RESHAPES

# These change the order of the axes.
PERMUTATIONS = _TRANSPOSES | _CONJUGATE_TRANSPOSES

# These keep every element exactly once, so their statistics are their input's.
REARRANGING = ALIASES | RESHAPES | _TRANSPOSES | _REORDERED_COPIES | {"clone", "contiguous"}

# The result always lies in the first operand's memory. `memory.is_view` knows those that may.
VIEWS = ALIASES | _SAME_ORDER | PERMUTATIONS | _EXPANSIONS | SLICES | SPLITS | _OTHER_VIEWS
VIEWS |= {"broadcast_tensors", "meshgrid"}

# These hand on elements of their first operand, with no arithmetic.
PRESERVING = REARRANGING | VIEWS | CASTS | _REPEATS | GATHERS | SCATTERS | PARTIAL_FILLS
PRESERVING |= {"requires_grad_"}

# These put their operands side by side.
JOINS = CONCATENATIONS | {"stack"}

# A second tensor lends these only its shape, dtype or device.
TAKES_TEMPLATE = _ops("to type_as view_as reshape_as expand_as resize_as_")

# Their elements are whatever was in memory.
UNINITIALISED = _EMPTY | _ops("empty_like new new_empty new_empty_strided resize_ resize_as_")

# These make a tensor from no other, on the `device` that they are given.
FACTORIES = _EMPTY | _FILLED | _ops("arange eye linspace logspace rand randn randint randperm")
FACTORIES |= _ops("tensor as_tensor scalar_tensor")

# Each element of the result comes from the operands' elements at its own position. Listed are the
# ops that can make a NaN or inf, or choose between operands.
ELEMENTWISE = CASTS | _with_in_place(
    "add sub rsub mul div divide true_divide floor_divide remainder fmod addcmul addcdiv lerp "
    "neg abs pow float_power square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p "
    "logit xlogy erfinv lgamma digamma tan sinh cosh acos asin atan acosh asinh atanh arccos "
    "arcsin arctan arccosh arcsinh arctanh where masked_fill"
)

# On CUDA their kernels check indices, labels or probabilities with a device-side assert.
ASSERTING = _with_in_place(
    "embedding embedding_bag one_hot getitem setitem index index_put index_select index_add "
    "index_copy index_fill index_reduce gather take take_along_dim put scatter scatter_add "
    "scatter_reduce masked_scatter multinomial nll_loss nll_loss_nd nll_loss_forward "
    "cross_entropy cross_entropy_loss linear_cross_entropy binary_cross_entropy "
    "multi_margin_loss multilabel_margin_loss"
)

# By parts of names, which also covers `nn.init`, private kernels and most custom ops.
_RANDOM = re.compile(
    "rand|bernoulli|multinomial|binomial|normal(?!iz)|uniform|poisson(?!_nll)|exponential|cauchy"
    "|geometric|standard_gamma|dirichlet|gumbel|rrelu|fractional_max_pool"
    "|dropout|attention|lstm|gru|rnn"  # the last five take a dropout rate
)


@functools.lru_cache(maxsize=4096)
def draws_random_numbers(op: str) -> bool:
    """Whether this op can move a random generator, given some arguments."""
    return _RANDOM.search(op) is not None
