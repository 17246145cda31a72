"""A saved PEFT adapter gives what the model gave when it was saved."""

import pytest
import safetensors.torch
import torch
import transformers
from packaging.version import Version

import tensorscope as ts
from tests.loading.pretrained import IDS, edit, saved, tiny, tokenizer

peft = pytest.importorskip("peft")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny("LlamaForCausalLM", pad_token_id=0).save_pretrained(folder)
    return folder


def lora(task="CAUSAL_LM", **options):
    return peft.LoraConfig(task_type=task, r=2, init_lora_weights=False, **options)


def adapted(base, folder, config, kind="CausalLM", tokens=None, **options):
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(base, **options)
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder, save_embedding_layers=bool(tokens))
    return model


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (lora(), {}),
        (lora(None), {}),
        (lora(), {"tokens": 24}),
        (lora(target_modules=["embed_tokens", "lm_head"]), {"tokens": 24}),
        (lora(modules_to_save=["embed_tokens", "lm_head"]), {"tokens": 24}),
        (lora(trainable_token_indices=[1, 17]), {"tokens": 24}),
        (lora("SEQ_CLS"), {"kind": "SequenceClassification", "num_labels": 3}),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), {}),
    ],
    ids=[
        "lora",
        "no task",
        "new tokens",
        "embedding",
        "retrained",
        "some tokens",
        "head",
        "prompt",
    ],
)
def test_an_adapter_is_put_on_its_base(base, tmp_path, config, options):
    model = adapted(base, tmp_path, config, **options)
    trace = ts.load(f"hf:{tmp_path}").run(IDS)
    torch.testing.assert_close(trace.output.logits, model(IDS).logits)
    assert trace.output.logits.requires_grad
    assert not any(note.startswith("hf:") for note in trace.notes)


def test_new_tokens_with_no_saved_head_are_untrained(base, tmp_path):
    adapted(base, tmp_path, lora(target_modules=["embed_tokens"]), tokens=24)
    with pytest.warns(ts.TensorscopeWarning, match="adds tokens, but has no weights for lm_head"):
        ts.load(f"hf:{tmp_path}")


def test_an_adapter_takes_text_by_the_tokenizer_of_its_base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny("BertForSequenceClassification").save_pretrained("base")
    tokenizer().save_pretrained("base")
    model = adapted("base", "adapter", lora("SEQ_CLS"), "SequenceClassification")
    scope = ts.load("hf:adapter")
    monkeypatch.chdir("/")  # the tokenizer is read only now
    expected = model(**tokenizer()("cat sat", return_tensors="pt")).logits
    torch.testing.assert_close(scope.run("cat sat").output.logits, expected)


def test_an_adapter_that_misses_its_layers_is_refused(base, tmp_path):
    adapted(base, tmp_path, lora())
    weights = safetensors.torch.load_file(file := tmp_path / "adapter_model.safetensors")
    renamed = {name.replace(".layers.", ".blocks."): x.clone() for name, x in weights.items()}
    safetensors.torch.save_file(renamed, file)
    with pytest.raises(ts.LoadError, match="missing adapter keys"):
        ts.load(f"hf:{tmp_path}")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"base_model_name_or_path": "./gone"}, "base model could not .* no folder ./gone"),
        ({"base_model_name_or_path": None}, "base model could not .* is not named"),
        ({"megatron_config": {"a": 1}, "megatron_core": "this"}, "import a module.*trust=True"),
    ],
)
def test_an_adapter_with_a_bad_config_is_refused(base, tmp_path, changes, words):
    adapted(base, tmp_path, lora())
    edit(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(ts.LoadError, match=words):
        ts.load(f"hf:{tmp_path}")


def test_weights_that_the_adapters_config_leaves_out_are_noted(base, tmp_path):
    adapted(base, tmp_path, lora())
    edit(tmp_path / "adapter_config.json", target_modules=["q_proj"])
    with pytest.warns(ts.TensorscopeWarning, match="v_proj.* PEFT does not use"):
        ts.load(f"hf:{tmp_path}")


def test_a_model_beside_its_adapter_is_checked_like_any_other(base, tmp_path):
    adapted(base, tmp_path, lora())
    source = saved(tiny("LlamaForCausalLM"), tmp_path)
    if Version(transformers.__version__) < Version("5.23"):
        with pytest.raises(ts.LoadError, match="upgrade transformers"):
            ts.load(source)
        return
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits
    with pytest.warns(ts.TensorscopeWarning, match="holds a whole model and an adapter"):
        torch.testing.assert_close(ts.trace(source, IDS).output.logits, expected)
    edit(tmp_path / "config.json", vocab_size=20)
    with pytest.raises(ts.LoadError, match="do not fit its config"):
        ts.load(source)
