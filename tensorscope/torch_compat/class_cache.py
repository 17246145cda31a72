"""Remembers what has been worked out about classes, without keeping a layer alive."""

from collections.abc import Callable
from typing import TypeVar

from torch.nn.utils import parametrize

T = TypeVar("T")

_MAX_CLASSES = 4096


def class_cache(function: Callable[[type], T]) -> Callable[[type], T]:
    """Like `lru_cache`, but for the class of a parametrized module, which holds that module."""

    class Answers(dict[type, T]):
        def __missing__(self, cls: type) -> T:
            answer = function(cls)
            if len(self) == _MAX_CLASSES:
                self.clear()
            if getattr(cls, "__module__", "") != parametrize.__name__:
                self[cls] = answer
            return answer

    return Answers().__getitem__
