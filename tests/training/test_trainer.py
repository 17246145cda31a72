import copy

import pandas as pd
import pytest
import torch
import transformers

import tensorscope as ts
from tests.training import loops

_POISON = 15


def small_gpt2():
    config = transformers.GPT2Config(
        vocab_size=16, n_positions=8, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def train(model, folder, rows):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=1,
        max_grad_norm=0.1,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train()
    return pd.DataFrame(trainer.state.log_history).dropna(subset="loss")


def text():
    ids = torch.randint(_POISON, (12, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in ids]


@pytest.mark.filterwarnings("ignore:.*checkpointing_enable:FutureWarning")
def test_the_trainer_trains_as_it_does_unwatched(tmp_path):
    model = small_gpt2()
    model.gradient_checkpointing_enable()
    twin, scope = copy.deepcopy(model), ts.load(model)
    scope.hook("*.h.*.mlp")
    logged = train(twin, tmp_path, text())
    with scope.watch() as watch:
        train(model, tmp_path, text())
    assert loops.same(model.state_dict(), twin.state_dict())
    assert list(watch.history.loss) == pytest.approx(list(logged.loss), abs=1e-3)
    assert logged.grad_norm.gt(watch.history.grad_norm * 1.01).all()
    assert list(watch.history.unclipped_grad_norm) == pytest.approx(list(logged.grad_norm), 1e-3)
    assert watch.history["transformer.h.1.mlp/std"].gt(0).all()


def test_a_bad_label_under_the_trainer_is_explained(tmp_path):
    model, rows = small_gpt2(), text()
    rows[7]["labels"] = torch.full((8,), 99)
    with pytest.raises(IndexError), ts.load(model).watch() as watch:
        train(model, tmp_path, rows)
    found = watch.trace.findings.iloc[0]
    assert (found.op, found.origin) == ("cross_entropy", "input")
    assert "labels" in found.cause


def test_a_nan_under_the_trainer_is_caught_before_it_spreads(tmp_path):
    model, rows = small_gpt2(), text()
    rows[7]["input_ids"] = torch.full((8,), _POISON)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    model.transformer.wte.weight.data[_POISON] = 3e38
    with pytest.raises(FloatingPointError), ts.load(model).watch() as watch:
        train(model, tmp_path, rows)
    found = watch.trace.findings.iloc[0]
    assert (found.op, found.module) == ("layer_norm", "transformer.h.0.ln_1")
    assert all(weight.isfinite().all() for weight in model.parameters())
