"""Works out, from a model's signature and its output, how its KV cache is handed on."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, get_args

import torch

from tensorscope.checks.probing.named_inputs import POSITIONS, named_arguments, parameters_of
from tensorscope.torch_compat.nesting import Arguments, tensors_in

_CACHE = re.compile(
    r"(?!(use|return|update|reset|max)_)(\w+_)?caches?(_params|_state|_kv|_k|_v)?|cached_kv"
    r"|(layer_)?pasts?(_(kvs?|keys?|key_values?|k|v|states?)(_\w+)?)?|(prev_)?kvs?|incremental_state"
)
_RETURNED = re.compile(rf"{_CACHE.pattern}|presents?(_\w+)?|states?")
_SWITCH = re.compile(r"(use|return|update)_(\w+_)?(cache|kv|past)")


class CacheInterface:
    """The parameters by which a model takes a cache.

    Attributes:
        names: Those that hold it. There are none if the model keeps it itself.
        switches: The flags that turn it on, such as `use_cache`.
        positions: Those that say where the new tokens are, such as `start_pos`.
    """

    def __init__(self, model: Callable[..., Any], arguments: Arguments) -> None:
        self.model, self.parameters = model, parameters_of(model)
        later = list(self.parameters)[1:]  # a forecaster's first is its `past`
        tensors = [k for k, x in named_arguments(model, arguments).items() if torch.is_tensor(x)]
        data = [x for x in tensors if not re.search("cache|_k|_v", x)]  # as in `forward(q, kv)`
        self.names = [x for x in later if _CACHE.fullmatch(x) and x not in data]
        self.switches = [x for x in later if _SWITCH.fullmatch(x)]
        if self.switches and not self.names:  # without one, it is an RNN's
            self.names = [x for x in later if x in ("state", "states")]
        self.positions = [x for x in later if POSITIONS.fullmatch(x)]
        kinds = [x.kind for x in self.parameters.values()]
        self.takes_any_keyword = inspect.Parameter.VAR_KEYWORD in kinds

    def default(self, name: str) -> Any:
        """Its default, or `inspect.Parameter.empty`."""
        return self.parameters[name].default if name in self.parameters else None

    def given(self, arguments: Arguments) -> list[Any]:
        """What a call passes for each of `names`."""
        named = named_arguments(self.model, arguments)
        return [named.get(x) for x in self.names]

    def annotated_caches(self) -> Iterator[Any]:
        """An empty cache of the class that its parameter is annotated with, if that makes one."""
        annotation = self.parameters[self.names[0]].annotation
        for kind in () if self.switches else (*get_args(annotation), annotation):
            if inspect.isclass(kind) and "cache" in kind.__name__.lower():
                with suppress(TypeError):  # it needs arguments
                    yield kind()

    def returned(self, output: Any) -> dict[str, Any]:
        """The caches in an output, by the parameter that takes each."""
        if isinstance(output, tuple | list) and not hasattr(output, "_fields"):
            return self._in_sequence(output)
        members = getattr(output, "_asdict", lambda: output)()
        if not isinstance(members, Mapping):
            members = {} if isinstance(output, torch.Tensor) else getattr(output, "__dict__", {})
        found = {k: x for k, x in members.items() if _RETURNED.fullmatch(str(k)) and has_tensors(x)}
        if not self.names:  # a wrapper passes its keywords on
            return found if self.takes_any_keyword else {}
        if found.keys() <= set(self.names):
            return found
        return dict(zip(self.names, found.values(), strict=False))

    def _in_sequence(self, output: tuple[Any, ...] | list[Any]) -> dict[str, Any]:
        if not (self.names or self.switches):
            return {}
        later = [x for x in output[1:] if has_tensors(x)]
        nested = [x for x in later if not isinstance(x, torch.Tensor)]
        tensors = [x for x in later if isinstance(x, torch.Tensor) and x.ndim > 2]
        if nested:
            return dict(zip(self.names, nested, strict=False))
        if self.names == ["kv"]:
            return {}  # those are attention weights
        if len(self.names) == 1 and len(tensors) > 1:
            return {self.names[0]: tuple(tensors[-2:])}  # as in `return out, k, v`
        return dict(zip(self.names, tensors[-len(self.names) :], strict=False))


def has_tensors(structure: Any) -> bool:
    """Whether it could be a cache that holds something."""
    members = structure if isinstance(structure, list) else [structure]
    is_module = any(isinstance(x, torch.nn.Module) for x in members)  # for the sake of `.to`
    return is_module or next(tensors_in(structure), None) is not None
