"""The text of each token id."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from tensorscope.errors import UsageError


def has_vocabulary(tokenizer: Any) -> bool:
    """For a folder with no tokenizer's files, transformers makes one of special tokens alone."""
    is_tokenizer = hasattr(tokenizer, "convert_ids_to_tokens")
    return is_tokenizer and len(tokenizer) > len(tokenizer.all_special_ids) + 1


def tokenizer_on_disk(model: object) -> Any:
    """That of a transformers model which the user has loaded, if it needs no download."""
    name, transformers = getattr(model, "name_or_path", ""), sys.modules.get("transformers")
    if name and transformers is not None:
        with suppress(Exception):  # the ids stand in for the tokens
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, local_files_only=True, trust_remote_code=False
            )
            return tokenizer if has_vocabulary(tokenizer) else None
    return None


def token_texts(ids: Sequence[int], tokenizer: Any) -> list[str]:
    """`tokenizer` is one of transformers, the tokens by id, or None for the ids as they are."""
    texts = {x: _token_text(x, tokenizer) for x in set(ids)}
    return [texts[x] for x in ids]


def _token_text(number: int, tokenizer: Any) -> str:
    if hasattr(tokenizer, "convert_ids_to_tokens"):
        piece = tokenizer.convert_ids_to_tokens(number)
        text = (
            "" if piece is None else tokenizer.decode([number], clean_up_tokenization_spaces=False)
        )
        is_readable = text and "\N{REPLACEMENT CHARACTER}" not in text  # not part of a character
        return str(text if is_readable else piece or number)
    if isinstance(tokenizer, Mapping):
        return str(tokenizer.get(number, number))
    if isinstance(tokenizer, Sequence):
        return str(tokenizer[number] if 0 <= number < len(tokenizer) else number)
    if tokenizer is not None:
        raise UsageError(
            "`tokenizer` is one of transformers, or a list or dict of the tokens by id, not a "
            f"{type(tokenizer).__name__}."
        )
    return str(number)
