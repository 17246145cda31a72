"""The tokens of one tensor, as text: those along an axis, and those of an element."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tensorscope.checks.lineage.tracked import shape_of
from tensorscope.inspection.boxes import Indices
from tensorscope.inspection.reading import replay_reading
from tensorscope.inspection.tokens import NONE, TokenPaths, Tokens
from tensorscope.record.steps import Value
from tensorscope.replay.replayer import Replayer

Spell = Callable[[Sequence[int]], list[str]]


@dataclass(frozen=True)
class TensorTokens:
    """Labels one tensor's positions with their tokens. `spell` gives the texts of token ids."""

    value: Value
    tokens: Tokens
    spell: Spell

    def along(self, axis: int, ranges: Sequence[range]) -> list[str]:
        """A label for each of `ranges[axis]`, true of all the other axes' ranges. Empty if no
        position has a token."""
        box = np.array([[[x[0] for x in ranges]], [[x[-1] for x in ranges]]])
        own = ranges[axis]
        ids = self.tokens.ids(self._places(box, axis, own)).tolist()
        return labels(ids, own, self.spell) if set(ids) - {NONE} else []

    def at(self, position: Sequence[int]) -> list[str]:
        """The tokens of an element: one, or two for a product of two."""
        point = np.array([[position]] * 2)
        found = [self.tokens.places(self.value, point, 0, position[:1])[0, 0]]
        for axis, (size, own) in enumerate(zip(shape_of(self.value), position, strict=True)):
            if size > 1:
                found.append(self._places(point, axis, [own])[0])
        places = np.array([x for x in dict.fromkeys(found) if x != NONE], np.int64)
        return self.spell(self.tokens.ids(places).tolist())

    def _places(self, box: Indices, axis: int, positions: Sequence[int]) -> Indices:
        """It takes two positions to tell this axis's tokens from another's."""
        size, asked = shape_of(self.value)[axis], list(positions)
        if len(asked) == 1 < size:
            asked.append((asked[0] + 1) % size)
        return self.tokens.places(self.value, box, axis, asked)[0, : len(positions)]


def tensor_tokens(replayer: Replayer, value: Value, spell: Spell) -> TensorTokens | None:
    """By a replay up to the last step that matters. None if the value comes from no token."""
    paths = TokenPaths(replayer.record)
    if not (readers := paths.readers([value])):
        return None
    _, read = replay_reading(replayer, replayer.record.steps[max(readers)], readers)
    return TensorTokens(value, Tokens(paths, read), spell)


def labels(ids: Sequence[int], positions: Sequence[int], spell: Spell) -> list[str]:
    """The text of each id. A position that has none has its number."""
    known = sorted(set(ids) - {NONE})
    texts = dict(zip(known, spell(known) if known else (), strict=True))
    return [texts.get(x, str(n)) for n, x in zip(positions, ids, strict=True)]
