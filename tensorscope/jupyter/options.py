"""Reads a magic's line as people type it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorscope.errors import UsageError
from tensorscope.record.notation import listed, suggestion

# A word runs on through quotes and brackets, so that `nn.Linear(2, 3)` and "a b.pt" are one each.
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|\s+|.""")
_OPPOSITES = {"True": "False", "true": "False", "False": "True", "false": "True"}
_LAMBDA = re.compile(r"([\w-]+=)?lambda\b(?![^\s:])")


@dataclass
class CommandLine:
    """The words and the options' values as they were typed, quotes included."""

    words: list[str] = field(default_factory=list)
    options: dict[str, list[str]] = field(default_factory=dict)

    def option(self, name: str) -> str | None:
        """The last value that an option was given."""
        return self.options[name][-1] if name in self.options else None


def parse(text: str, known: Mapping[str, str]) -> CommandLine:
    """A known option with a placeholder takes a value: `--on grad`, `--on=grad` or `on=grad`."""
    line, words = CommandLine(), iter(split_words(text))
    for word in words:
        option = re.fullmatch(r"--?([a-zA-Z][\w-]*)(?:=(.*))?|([a-zA-Z]\w*)=(.*)", word)
        if option is None:
            line.words.append(word)
            continue
        name, value = option[1] or option[3], option[2] or option[4]
        if f"no-{name}" in known and value in _OPPOSITES:  # `stats=False`, as in Python
            name, value = f"no-{name}", _OPPOSITES[value]
        if name not in known:
            flags = [f"--{flag}" for flag in known]
            advice = suggestion(f"--{name}", flags) or f" Options: {listed(flags) or 'none'}."
            raise UsageError(f"There is no option --{name}.{advice}")
        if known[name]:
            value = value or next(words, None)
            if value is None or value.startswith("--"):
                raise UsageError(f"--{name} needs a value.")
        elif value in ("False", "false"):
            continue
        elif value not in (None, "True", "true"):
            raise UsageError(f"--{name} takes no value, or True or False; got {value!r}.")
        line.options.setdefault(name, []).append(value or "")
    return line


def unquoted(word: str) -> str:
    """The word without the quotes around it, if it has any."""
    return word[1:-1] if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"" else word


def split_words(text: str) -> list[str]:
    """Split at spaces and commas that are outside quotes, brackets and lambdas."""
    words, depth = [""], 0
    for match in _PIECE.finditer(text):
        piece = match[0]
        if piece == "#" and not words[-1]:
            break
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        ends_word = piece.isspace() or piece == ","
        if _LAMBDA.match(words[-1]):  # which runs on to the next option, or to a comment
            ends_word = ends_word and text.startswith(("--", "#"), match.end())
        if depth <= 0 and ends_word:
            words.append("")
        else:
            words[-1] += piece
    return [word for word in words if word]
