"""An `hf:` model is the one that was saved, or the user is told how it differs."""

import json
import sys

import pytest
import torch
import transformers

import tensorscope as ts
from tensorscope.cli.main import main
from tests.loading.pretrained import IDS, edit, saved, tiny, tokenizer

OWN_CODE = """
import pathlib, transformers
pathlib.Path({marker!r}).touch()

class {name}(transformers.LlamaForCausalLM):
    def forward(self, input_ids):
        return super().forward(input_ids).logits + 1
"""


@pytest.fixture(scope="module")
def llama():
    return tiny("LlamaForCausalLM")


@pytest.fixture
def with_own_class(llama, tmp_path, monkeypatch):
    """Saves a model whose own class adds 1 to the logits, and whose code leaves a file `ran`."""
    copies = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", copies)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def save(name, architectures, auto="AutoModelForCausalLM"):
        folder = tmp_path / "model"
        source = saved(llama, folder, architectures=architectures, auto_map={auto: f"own.{name}"})
        (folder / "own.py").write_text(OWN_CODE.format(marker=str(tmp_path / "ran"), name=name))
        return source

    yield save
    for name in [x for x in sys.modules if x.startswith("transformers_modules")]:
        del sys.modules[name]


def warned(source, words, **options):
    """The scope. Its traces repeat the warning, which the sidebar would not show."""
    with pytest.warns(ts.TensorscopeWarning, match=words) as caught:
        scope = ts.load(source, **options)
    notes = " ".join(scope.run(IDS).notes)
    assert all(str(x.message) in notes for x in caught if x.category is ts.TensorscopeWarning)
    return scope


@pytest.mark.parametrize(
    ("name", "architecture", "auto"),
    [
        ("LlamaForCausalLM", "LlamaForCausalLM", "AutoModelForCausalLM"),
        ("Shifted", "LlamaForCausalLM", "AutoModelForCausalLM"),
        ("Shifted", "Shifted", "AutoModel"),
    ],
)
def test_with_trust_the_own_class_is_loaded(llama, with_own_class, name, architecture, auto):
    trace = ts.load(with_own_class(name, [architecture], auto), trust=True).run(IDS)
    torch.testing.assert_close(trace.output, llama(IDS).logits + 1)
    assert trace.notes == []


def test_an_own_class_is_loaded_though_the_config_names_none(llama, with_own_class):
    scope = warned(with_own_class("Shifted", None), "does not say which class", trust=True)
    torch.testing.assert_close(scope.run(IDS).output, llama(IDS).logits + 1)


def test_without_trust_the_builtin_class_stands_in_and_says_so(with_own_class, tmp_path):
    source = with_own_class("LlamaForCausalLM", ["LlamaForCausalLM"])
    scope = warned(source, "a class of its own, LlamaForCausalLM, which needs trust=True")
    assert type(scope.model) is transformers.LlamaForCausalLM
    assert not (tmp_path / "ran").exists()
    ts.load(source, trust=True)
    assert (tmp_path / "ran").exists()
    assert type(warned(source, "needs trust=True").model) is transformers.LlamaForCausalLM


def test_a_class_that_only_the_repository_has_needs_trust(with_own_class, tmp_path, capsys):
    source = with_own_class("Shifted", ["Shifted"])
    with pytest.raises(ts.LoadError, match=r"runs its own code.*load it with trust=True"):
        ts.load(source)
    with pytest.raises(ts.LoadError, match=r"the scope that ts.load\('hf:.*', trust=True\)"):
        ts.trace(source, IDS)
    assert main(["run", source, "text"]) == 2
    assert "--trust" in capsys.readouterr().err
    assert not (tmp_path / "ran").exists()


def test_an_own_config_needs_trust(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ts.LoadError, match=r"runs its own code.*trust=True"):
        ts.load(f"hf:{tmp_path}")


@pytest.mark.parametrize("name", ["RewardModel", "Scorer", "LlamaForRanking", "AutoTokenizer"])
def test_a_class_that_nobody_has_is_refused(llama, tmp_path, name):
    with pytest.raises(ts.LoadError, match=f"saved from the class {name}, which neither"):
        ts.load(saved(llama, tmp_path, architectures=[name]))


@pytest.mark.parametrize("name", ["LLaMAForCausalLM", "MistralForCausalLM"])
def test_the_model_type_decides_the_family(llama, tmp_path, name):
    scope = warned(saved(llama, tmp_path, architectures=[name]), "loaded as LlamaForCausalLM")
    torch.testing.assert_close(scope.run(IDS).output.logits, llama(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("LlamaForCausalLM", "FSDPLlamaLMHeadModel"),
        ("BertModel", "FSDPBertModel"),
        ("BertLMHeadModel", "BertForCausalLM"),
    ],
)
def test_another_spelling_of_a_class_is_loaded_and_says_so(tmp_path, kind, name):
    warned(saved(tiny(kind), tmp_path, architectures=[name]), f"loaded as {kind}")


def test_the_class_of_one_part_gets_that_parts_config(tmp_path):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 1}
    parts = {"text_config": sizes | {"vocab_size": 16}, "vision_config": sizes}
    clip = transformers.CLIPModel(transformers.CLIPConfig(**parts)).eval()
    scope = warned(saved(clip, tmp_path, architectures=["CLIPTextModel"]), "does not use")
    torch.testing.assert_close(scope.run(IDS).output[0], clip.text_model(IDS)[0])


@pytest.mark.parametrize(
    ("option", "was", "now", "lost"),
    [("num_hidden_layers", 2, 1, r"layers\.1\."), ("mlp_bias", True, False, r"down_proj\.bias")],
)
def test_weights_that_the_config_leaves_out_are_named(tmp_path, option, was, now, lost):
    source = saved(tiny("LlamaForCausalLM", **{option: was}), tmp_path, **{option: now})
    warned(source, f"also has model.*{lost}")


def test_a_mask_embedding_that_only_training_uses_may_be_missing(tmp_path):
    convolution = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}
    model = tiny("HubertModel", **convolution, num_conv_pos_embedding_groups=1)
    del model.masked_spec_embed
    trace = ts.load(saved(model, tmp_path)).run(torch.randn(1, 20))
    assert trace.notes == []


def test_without_trust_another_tokenizer_is_used_and_says_so(tmp_path):
    source = saved(tiny("BertModel"), tmp_path)
    tokenizer().save_pretrained(tmp_path)
    assert ts.trace(source, "cat").notes == []
    edit(tmp_path / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Mine", None]})
    assert "processor of its own, which needs trust=True" in ts.trace(source, "cat").notes[0]


@pytest.mark.parametrize("name", ["BertForMaskedLM", "LlamaForCausalLM"])
def test_a_text_runs_on_meta(tmp_path, name):
    if name == "LlamaForCausalLM":
        pytest.importorskip("transformers", "5.4", "its rotary embedding raises on meta")
    source = saved(tiny(name), tmp_path, use_cache=False)
    tokenizer().save_pretrained(tmp_path)
    assert ts.load(source, device="meta").run(["cat sat", "cat"]).output[0].shape == (2, 4, 16)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_clone_without_git_lfs_says_so(llama, tmp_path, file):
    llama.config.save_pretrained(tmp_path)
    (tmp_path / file).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ts.LoadError, match=f"{file} of .* is a Git LFS pointer"):
        ts.load(f"hf:{tmp_path}")


def test_a_config_that_names_no_class_gives_no_head_and_says_so(tmp_path):
    tied = tiny("LlamaForCausalLM", tie_word_embeddings=True)  # so no weight is left over
    warned(saved(tied, tmp_path, architectures=None), "with no head")


def test_a_head_that_the_class_leaves_out_is_named(tmp_path):
    source = saved(tiny("BertForSequenceClassification"), tmp_path, architectures=["BertModel"])
    warned(source, r"also has classifier\.weight, which BertModel does not use")


def test_the_head_of_a_sentence_transformer_is_named(tmp_path):
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense"}
    modules = [{"type": f"sentence_transformers.models.{x}", "path": y} for x, y in paths.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    warned(saved(tiny("BertModel"), tmp_path), "without its pooling and its head, 2_Dense")


def test_a_random_head_is_named(tmp_path):
    source = saved(tiny("BertModel"), tmp_path, architectures=["BertForSequenceClassification"])
    warned(source, r"no weights for classifier\.bias and classifier\.weight")


def test_spare_parts_of_pretraining_are_no_head(tmp_path):
    source = saved(tiny("BertForPreTraining"), tmp_path, architectures=["BertForMaskedLM"])
    assert ts.load(source).run(IDS).notes == []


def test_weights_of_another_size_are_refused_by_name(llama, tmp_path):
    with pytest.raises(ts.LoadError, match=r"lm_head.weight was saved as \(16, 8\).* \(20, 8\)"):
        ts.load(saved(llama, tmp_path, vocab_size=20))


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("model_index.json", '{"vae": [], "unet": []}', r"DiffusionPipeline.from_pre.*\)\.unet\)"),
        ("config.json", '{"_diffusers_version": "0.30"}', r"diffusers\.AutoModel\.from_pretrained"),
        ("config.json", '{"architecture": "resnet18", "pretrained_cfg": {}}', "pip install timm"),
        ("adapter_config.json", '{"peft_type": "LORA"}', "PEFT adapter.*pip install peft"),
        ("config.json", '{"layers": 2}', "no model_type in its config.json"),
        ("config.json", '{"model_type": ', "config.json of hf:.* is not valid JSON"),
        ("config.json", '{"model_type": "bert"}', "no PyTorch weights.* If it has an ONNX file"),
        ("README.md", "", "has no config.json"),
    ],
)
def test_another_librarys_repository_says_what_to_do(tmp_path, monkeypatch, file, text, words):
    monkeypatch.setitem(sys.modules, "timm", None)
    monkeypatch.setitem(sys.modules, "peft", None)
    (tmp_path / file).write_text(text)
    with pytest.raises(ts.LoadError, match=words):
        ts.load(f"hf:{tmp_path}")
