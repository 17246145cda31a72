"""The `mapping` argument: which name in the reference is which in the candidate."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tensorscope.comparison.matching.layouts import Adapter
from tensorscope.comparison.outline import Activation, RunOutline
from tensorscope.errors import HookError, UsageError
from tensorscope.record.exceptions import message_of
from tensorscope.record.notation import suggestion

NameMap = Mapping[str, str | tuple[str, Callable[[torch.Tensor], torch.Tensor]]]

_FORM = "as in {'fc': 'dense'} or {'conv': ('c1', lambda x: x.permute(0, 3, 1, 2))}"


@dataclass(frozen=True)
class NameLink:
    """One entry of a `mapping`."""

    reference: str
    candidate: str
    adapter: Adapter | None = None


def parse_mapping(mapping: NameMap | None) -> list[NameLink]:
    if not isinstance(mapping, Mapping | None):
        raise UsageError(f"`mapping` is a dict of names, {_FORM}.")
    links = []
    for name, target in (mapping or {}).items():
        match name, target:
            case str(), str(other):
                links.append(NameLink(name, other))
            case str(), (str(other), adapter) if callable(adapter):
                links.append(NameLink(name, other, _guarded(name, adapter)))
            case _:
                raise UsageError(f"`mapping` has {name!r}: {target!r}. Write it {_FORM}.")
        if name.count("*") != links[-1].candidate.count("*"):
            raise UsageError(f"In `mapping`, {name!r} and {other!r} need equally many `*`.")
    return links


def expanded(links: list[NameLink], reference: RunOutline, candidate: RunOutline) -> list[NameLink]:
    """A link for each name that a `*` stands for. A name that neither side has is an error."""
    ours, theirs, found = _names(reference), _names(candidate), []
    for link in links:
        pattern = re.compile("([^.]+)".join(map(re.escape, link.reference.split("*"))))
        matches = [match for name in ours if (match := pattern.fullmatch(name))]
        filled = [
            NameLink(x[0], _filled(link.candidate, x.groups()), link.adapter) for x in matches
        ]
        if not matches and not reference.ends_early:
            raise _unknown(link.reference, "reference", ours)
        if filled and not candidate.ends_early and not any(x.candidate in theirs for x in filled):
            raise _unknown(filled[0].candidate, "candidate", theirs)
        found += [x for x in filled if x.candidate in theirs]
    return found


def named_activations(run: RunOutline) -> dict[str, Activation]:
    """In an ONNX file, by the name of a value or of its node."""
    nodes = {x.node.name: x.outputs[0] for x in run.operations if run.is_onnx and x.outputs}
    return nodes | {y.name: y for x in run.operations for y in x.outputs if y.name}


def _names(run: RunOutline) -> dict[str, None]:
    """With the containers that are never called, such as a ModuleList."""
    words = [call.path.split(".") for call in run.calls]
    paths = (".".join(path[: end + 1]) for path in words for end in range(len(path)))
    return dict.fromkeys(["", *paths, *named_activations(run)])


def _filled(pattern: str, words: tuple[str, ...]) -> str:
    return "".join(x + y for x, y in zip(pattern.split("*"), (*words, ""), strict=True))


def _unknown(name: str, side: str, names: Mapping[str, None]) -> UsageError:
    advice = suggestion(name, names) or " Its keys are the reference's names."
    return UsageError(
        f"`mapping` has {name!r}, but nothing of that name ran in the {side}.{advice}"
    )


def _guarded(name: str, adapter: Callable[[torch.Tensor], Any]) -> Adapter:
    def adapt(tensor: torch.Tensor) -> torch.Tensor:
        try:
            adapted = adapter(tensor.clone())  # it may write to its argument
        except Exception as error:
            raise HookError(
                f"The adapter for {name!r} failed on the candidate's {tuple(tensor.shape)} "
                f"tensor: {type(error).__name__}: {message_of(error)}"
            ) from error
        if not isinstance(adapted, torch.Tensor):
            raise UsageError(f"The adapter for {name!r} must return a tensor, not {adapted!r}.")
        return adapted

    return adapt
