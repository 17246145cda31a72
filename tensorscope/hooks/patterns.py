"""Globs over the names of modules, ops and taps."""

import difflib
import fnmatch
import re
from collections.abc import Collection, Iterable, Sequence

import torch

from tensorscope.errors import UsageError
from tensorscope.record.notation import listed, suggestion


class Pattern:
    """One glob. If it is the exact name of a module, it means that module alone."""

    def __init__(self, text: str, modules: Collection[str] = ()) -> None:
        self.text = text
        self.exact = text in modules
        globs = [text, text[2:]] if text.startswith("*.") else [text]
        self._regex = re.compile("|".join(map(fnmatch.translate, globs)))

    @property
    def reaches_ops(self) -> bool:
        return ":" in self.text and not self.exact

    def fits(self, name: str) -> bool:
        return name == self.text or (not self.exact and self._regex.match(name) is not None)

    def matches(self, kind: str, name: str) -> bool:
        if kind == "node":
            return self._matches_node(name)
        if kind == "module" or self.reaches_ops:
            return self.fits(name)
        return kind == "tap" and self.fits(name.partition(":")[2])

    def _matches_node(self, name: str) -> bool:
        """A node's result is also an op's, so `*:*` and `*:relu` leave it to the op."""
        bare = name.partition(":")[2]
        if not self.reaches_ops or bare == self.text:
            return not self.exact and self.fits(bare)
        return self.fits(name) and not (self.text.endswith(":*") or _is_op(bare))


class Selector:
    """Selects the names that match any of some patterns and none of the excluded ones."""

    def __init__(
        self,
        patterns: str | Iterable[str],
        exclude: str | Iterable[str] | None = None,
        modules: Collection[str] = (),
    ) -> None:
        self.patterns = [Pattern(text, modules) for text in _texts(patterns)]
        self.excluded = [Pattern(text, modules) for text in _texts(exclude or ())]
        if not self.patterns:
            raise UsageError("Give at least one pattern, such as '*.attn'.")

    def __str__(self) -> str:
        return ", ".join(pattern.text for pattern in self.patterns)

    def matches(self, kind: str, name: str) -> bool:
        """Excluding a module also excludes its own ops and taps."""
        if not any(pattern.matches(kind, name) for pattern in self.patterns):
            return False
        path = name if kind == "module" else name.partition(":")[0]
        return not any(x.matches(kind, name) or x.fits(name) or x.fits(path) for x in self.excluded)


def layer_index(name: str) -> int:
    """The first number in the path: 3 for `h.3.attn`, 1 for `layer1.0.conv2`, else -1."""
    number = re.search(r"\d+", name.partition(":")[0])
    return int(number[0]) if number else -1


def near_names(pattern: Pattern, names: Sequence[str]) -> str:
    """A sentence, with a leading space, that offers what the pattern may have meant."""
    if pattern.text != pattern.text.strip(" '\""):
        return " The pattern has spaces or quotes around it."
    word = re.split(r"[.:/]", pattern.text.rstrip("*.:"))[-1].strip("*")
    by_ending: dict[str, list[str]] = {}
    for name in names:
        by_ending.setdefault(re.split(r"[.:]", name)[-1], []).append(name)
    endings = [word] if word in by_ending else [x for x in by_ending if word and word in x.lower()]
    endings = endings or difflib.get_close_matches(word, by_ending, n=3, cutoff=0.5)
    if not endings:
        shown = [repr(name) for name in names if name]
        fallback = f" The names include {listed(shown)}." if shown else ""
        return suggestion(pattern.text, names) or fallback
    offers = [_offer(ending, by_ending[ending]) for ending in endings[:3]]
    return f" Did you mean {listed(offers, 'or')}?"


def _is_op(name: str) -> bool:
    return name in vars(torch.nn.functional) or hasattr(torch.Tensor, name)


def _offer(ending: str, names: list[str]) -> str:
    if len(names) == 1:
        return repr(names[0])
    glob = f"*{names[0][-len(ending) - 1 : -len(ending)] or '.'}{ending}"
    return f"{glob!r} ({names[0]} and {len(names) - 1} more)"


def _texts(patterns: str | Iterable[str]) -> list[str]:
    texts = list(patterns) if isinstance(patterns, list | tuple | set | frozenset) else [patterns]
    for text in texts:
        if not isinstance(text, str):
            raise UsageError(
                f"A pattern is a string such as '*.attn', not a {type(text).__name__}."
            )
    return [str(text) for text in texts]
