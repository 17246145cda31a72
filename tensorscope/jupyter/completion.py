"""Tab completion for `%tensorscope`: commands, options, their values and module names."""

import glob
import os
import re
from collections.abc import Iterable

from IPython.core.completer import (
    CompletionContext,
    SimpleCompletion,
    SimpleMatcherResult,
    context_matcher,
)
from IPython.core.interactiveshell import InteractiveShell

from tensorscope.api.scope import setup_of
from tensorscope.hooks.patterns import Pattern
from tensorscope.jupyter.commands import CELL_OPTIONS, patterns_of
from tensorscope.jupyter.current import KINDS, current
from tensorscope.jupyter.registry import COMMANDS
from tensorscope.tracing.module_names import joined


@context_matcher()  # type: ignore[untyped-decorator]
def complete(context: CompletionContext) -> SimpleMatcherResult:
    """IPython's matcher for a line that starts with `%tensorscope` or `%%tensorscope`."""
    typed = re.search(r"(%?)%tensorscope\s+(.*)$", context.text_until_cursor)
    if typed is None:
        return {"completions": []}
    *before, word = re.split(r"""[\s,=('"]+""", typed[2])
    placeholder = _cell_placeholder(before) if typed[1] else _placeholder(before, word)
    choices = [x for x in dict.fromkeys(_choices(placeholder, word)) if x.startswith(word)]
    return {
        "completions": [SimpleCompletion(choice, type="param") for choice in choices],
        "matched_fragment": word,
        "suppress": True,
    }


def _placeholder(before: list[str], word: str) -> str:
    """What the usage expects next: a placeholder, or the alternatives as in `a|b`."""
    if not before:
        return "COMMAND"
    if (command := COMMANDS.get(before[0])) is None:
        return ""
    if value := command.options.get(before[-1].lstrip("-")):
        return value
    if word.startswith("-"):
        return "|".join(f"--{name}" for name in command.options)
    return command.operand


def _cell_placeholder(before: list[str]) -> str:
    value = CELL_OPTIONS.get(before[-1].lstrip("-")) if before else ""
    return value or "|".join(f"--{name}" for name in CELL_OPTIONS)


def _choices(placeholder: str, word: str) -> Iterable[str]:
    scope = current.scope
    match placeholder:
        case "COMMAND":
            return COMMANDS
        case "KIND":
            return KINDS
        case "DEVICE":
            return ["auto", "cpu", "cuda", "meta"]
        case "DTYPE":
            return ["bfloat16", "float16", "float32", "float64"]
        case "MODEL":
            return [*_variables(), *_paths(word)]
        case "FOLDER":
            return (path for path in _paths(word) if path.endswith("/"))
        case "F|nonfinite":
            return ["nonfinite", *_variables()]
        case "ARGUMENTS" | "F":
            return _variables()
        case "HOOKED" if scope:
            return (pattern for hook in setup_of(scope).hooks for pattern in patterns_of(hook))
        case "PATTERN" if scope and (root := setup_of(scope).loaded.root) is not None:
            return _next_names(word.rpartition(".")[0], (x for x, _ in root.named_modules() if x))
    return (choice for choice in placeholder.split("|") if choice.islower())


def _variables() -> list[str]:
    shell = InteractiveShell.instance()
    return [x for x in shell.user_ns if x not in shell.user_ns_hidden and not x.startswith("_")]


def _paths(word: str) -> Iterable[str]:
    start = os.path.expanduser(word)
    for path in glob.glob(glob.escape(start) + "*"):
        yield word + path.removeprefix(start) + "/" * os.path.isdir(path)


def _next_names(stem: str, names: Iterable[str]) -> Iterable[str]:
    """The stem, which can be a glob, with each name that can follow it."""
    pattern, splits = Pattern(stem), (name.rpartition(".") for name in names)
    return (joined(stem, last) for parent, _, last in splits if pattern.fits(parent))
