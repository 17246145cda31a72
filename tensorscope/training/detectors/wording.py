"""Phrases that several detectors share."""

from collections.abc import Iterable, Sequence

from torch.optim import Optimizer

from tensorscope.record.notation import listed


def quoted(names: Iterable[str]) -> str:
    return listed((f"`{name}`" for name in dict.fromkeys(names)), most=4)


def owner_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def owners(parameters: Sequence[str]) -> list[str]:
    """The modules of these parameters. One of the root's own stands for itself."""
    return list(dict.fromkeys(owner_of(name) or name for name in parameters))


def step_name(optimizer: Optimizer | None) -> str:
    return "the update by hand" if optimizer is None else f"`{type(optimizer).__name__}.step`"


def capitalised(sentence: str) -> str:
    return sentence[:1].upper() + sentence[1:]
