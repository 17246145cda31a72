"""The tensors that hooks keep, within a budget."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import torch

from tensorscope.errors import MissingKeyError, UsageError
from tensorscope.record.file.contents import Contents, KeptTensor, StoredTensor
from tensorscope.record.notation import bytes_text, suggestion
from tensorscope.record.steps import Value
from tensorscope.torch_compat import cuda
from tensorscope.tracing.dataflow import describe

DEFAULT_BUDGET = 2 << 30

SIDES = ("output", "input", "grad")

StoredValue = torch.Tensor | StoredTensor | None  # None if it did not fit in the budget


class TensorKey(NamedTuple):
    """Identifies a hooked tensor: its point, one of `SIDES`, and its place among those there."""

    name: str
    on: str
    position: int = 0


class Budget:
    """Caps the bytes that the hooks and edits of one run may copy."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.refused = 0

    def copy(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A copy that later writes cannot reach, or None if it does not fit."""
        tensor = torch.func.debug_unwrap(tensor)  # under vmap, the whole batch
        size = tensor.numel() * tensor.element_size()
        if tensor.is_sparse:
            size = tensor.coalesce().values().numel() * (tensor.element_size() + 8 * tensor.ndim)
        if self.used + size > self.limit:
            self.refused += 1
            return None
        self.used += size
        if cuda.may_be_in_transit(tensor):
            cuda.wait()
        return tensor.detach().clone()


class KeptTensors:
    """What the hooks of one run kept, in order and by name."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.entries: list[KeptTensor] = []
        self._calls: dict[TensorKey, list[StoredValue]] = {}
        self._tapped: dict[TensorKey, list[StoredValue]] = {}
        self._labels: dict[str, TensorKey] | None = None

    @classmethod
    def restored(cls, contents: Contents) -> Self:
        tensors = cls(Budget(contents.budget))
        for kept in contents.kept:
            tensors._add(kept)
        return tensors

    def keep(self, key: TensorKey, tensor: torch.Tensor, tap: bool) -> None:
        self._add(KeptTensor(*key, tap, self.budget.copy(tensor)))

    def latest(self) -> dict[str, torch.Tensor | StoredTensor]:
        """The last call's tensor under each name, if it fitted in the budget."""
        last = {label: self._calls[key][-1] for label, key in self._index().items()}
        return {label: held for label, held in last.items() if held is not None}

    def described(self) -> dict[str, Value]:
        """The shape, dtype and device under each name. It reads no tensor from a file."""
        return {
            label: held.value if isinstance(held, StoredTensor) else describe(held)
            for label, held in self.latest().items()
        }

    def find(self, name: str) -> list[StoredValue]:
        """Each call's tensor, under any spelling of its name."""
        if name in self._index():
            return self._calls[self._index()[name]]
        for store in (self._calls, self._tapped):
            for key, calls in store.items():
                spellings = [f"{key.name}[{key.position}]", *([] if key.position else [key.name])]
                plain = _label(key, store) in spellings
                if any(name == f"{x}@{key.on}" or (plain and name == x) for x in spellings):
                    return calls
        advice = suggestion(str(name), self._index()) if self._calls else " No hook kept anything."
        raise MissingKeyError(f"No tensor was kept as {name!r}.{advice}")

    def _add(self, kept: KeptTensor) -> None:
        key = TensorKey(kept.name, kept.on, kept.position)
        self.entries.append(kept)
        self._calls.setdefault(key, []).append(kept.tensor)
        if kept.tap:
            bare = key._replace(name=key.name.partition(":")[2])
            self._tapped.setdefault(bare, []).append(kept.tensor)
        self._labels = None

    def _index(self) -> dict[str, TensorKey]:
        if self._labels is None:
            self._labels = {_label(key, self._calls): key for key in self._calls}
        return self._labels


class Tensors(Mapping[str, torch.Tensor]):
    """What hooks kept, by name: the last call, and `all(name)` for each call.

    Where a name has several kinds, add `@input` or `@grad`. With `every=True`, the tensors after
    the first are `name[1]`, `name[2]` and so on. A tap also answers to its bare name.

    >>> trace.tensors["transformer.h.0.attn"].shape
    """

    def __init__(self, kept: KeptTensors) -> None:
        self._kept = kept

    def all(self, name: str) -> list[torch.Tensor]:
        """The tensor from each call, in order. Gradients are in the order of backward.

        Args:
            name: A key of this mapping.
        """
        return [self._present(name, tensor) for tensor in self._kept.find(name)]

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._present(name, self._kept.find(name)[-1])

    def __contains__(self, name: object) -> bool:
        try:
            return self._kept.find(str(name))[-1] is not None  # without reading it from a file
        except MissingKeyError:
            return False

    def __iter__(self) -> Iterator[str]:
        return iter(self._kept.latest())

    def __len__(self) -> int:
        return len(self._kept.latest())

    def __repr__(self) -> str:
        return f"Tensors({list(self)})"

    def _present(self, name: str, tensor: StoredValue) -> torch.Tensor:
        if tensor is None:
            limit = bytes_text(self._kept.budget.limit)
            raise MissingKeyError(
                f"{name!r} was not kept: it would have passed the budget of {limit}. Raise "
                "scope.budget, or use trace.value(step)."
            )
        return tensor.tensor if isinstance(tensor, StoredTensor) else tensor


def _label(key: TensorKey, store: Mapping[TensorKey, object]) -> str:
    first_side = next(on for on in SIDES if key._replace(on=on) in store)
    return point_name(key.name, key.position) + ("" if key.on == first_side else f"@{key.on}")


def point_name(name: str, position: int) -> str:
    return f"{name}[{position}]" if position else name


def parse_size(size: float | str) -> int:
    """Bytes, from a number or from text such as "512MB" or "4 GiB"."""
    match = re.fullmatch(
        r"\s*(\d+(?:\.\d*)?(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower()
    )
    if match is None:
        raise UsageError(f"A budget is a number of bytes or a size such as '4GiB', not {size!r}.")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** (" kmgt".index(prefix or " ")))
