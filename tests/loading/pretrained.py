"""Tiny models, saved as transformers saves them."""

import json

import torch
import transformers

IDS = torch.tensor([[1, 2, 3]])
_SIZES = {
    "vocab_size": 16,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.5,  # so that a wrong weight or token shows in the output
}


def tiny(name, **options):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**_SIZES | options)).eval()


def tokenizer(words=("cat", "sat")):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    return transformers.BertTokenizer(vocab={x: i for i, x in enumerate(words)})


def saved(model, folder, **changes):
    """`hf:FOLDER`, with these changes to the config."""
    model.save_pretrained(folder)
    edit(folder / "config.json", **changes)
    return f"hf:{folder}"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
