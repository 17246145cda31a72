"""Sees each batch that a `DataLoader` hands to the loop. Its iterators are private."""

from typing import Any, NamedTuple

from torch.utils.data import dataloader

from tensorscope.torch_compat.loop_patches import Interception

NEXT_BATCH = Interception(lambda: dataloader._BaseDataLoaderIter, "__next__")


class Epoch(NamedTuple):
    """How far one iterator has come.

    Attributes:
        dataset: Its id, which the iterators of one loader share.
        batches: How many it has handed out.
    """

    dataset: int
    batches: int
    workers: int


def epoch_of(iterator: Any) -> Epoch:
    return Epoch(id(iterator._dataset), iterator._num_yielded, iterator._num_workers)


def has_more(iterator: Any) -> bool:
    """Whether its epoch has batches left. That of an iterable dataset has, until it ends."""
    try:
        return bool(len(iterator) > iterator._num_yielded)
    except TypeError:
        return True
