"""Takes the noise out of runs to which one seed cannot give the same draws."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from tensorscope.record.op_traits import DROPOUTS, RECURRENT
from tensorscope.tracing.ops import identify

# Where the ops that hold a dropout take its rate.
_RATE_POSITIONS = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
# Not the mean, or whatever scales the noise would have no effect.
_DRAWS = dict.fromkeys(("randn", "randn_like", "normal_", "rand", "rand_like", "uniform_"), 0.625)
_MEANS: dict[str, Callable[..., Any]] = {
    "_standard_gamma": lambda shape, *_: shape.clone(),
    "_sample_dirichlet": lambda weights, *_: weights / weights.sum(-1, keepdim=True),
    "poisson": lambda rate, *_: rate.ceil(),
    "binomial": lambda count, chance, *_: (count * chance).round(),
}


class NoNoiseMode(TorchFunctionMode):
    """Dropout drops nothing, and each normal or uniform draw gives one and the same number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = identify(func).name
        # What is still drawn comes from the global generator, where another seed will show it.
        kwargs = {key: x for key, x in (kwargs or {}).items() if key != "generator"}
        if name.rstrip("_") in DROPOUTS and args:
            return args[0]
        if name in RECURRENT:  # the rate is their only float
            args = [0.0 if type(x) is float else x for x in args]
        elif name in _RATE_POSITIONS:
            args = [0.0 if i == _RATE_POSITIONS[name] else x for i, x in enumerate(args)]
            kwargs = {key: 0.0 if key == "dropout_p" else x for key, x in kwargs.items()}
        result = func(*args, **kwargs)
        if name in _DRAWS:
            result.data.fill_(_DRAWS[name])
        return result


class NoRejectionMode(TorchFunctionMode):
    """Samplers that draw until they accept give their mean. Else one sample's values would shift
    the random numbers of all that come after it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mean = _MEANS.get(identify(func).name) if args else None
        return mean(*args) if mean else func(*args, **(kwargs or {}))
