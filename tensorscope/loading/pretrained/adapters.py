"""Puts a PEFT adapter on the model that it was trained on."""

import importlib.util
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from tensorscope.errors import LoadError
from tensorscope.loading.files import UntrustedFileError
from tensorscope.loading.hub import ADAPTER_CONFIG
from tensorscope.loading.pretrained.architectures import own_classes
from tensorscope.loading.pretrained.repository import Repository
from tensorscope.record.notation import listed

_TASKS = {
    "CAUSAL_LM": ("AutoModelForCausalLM", "MODEL_FOR_CAUSAL_LM_MAPPING"),
    "SEQ_2_SEQ_LM": ("AutoModelForSeq2SeqLM", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"),
    "SEQ_CLS": ("AutoModelForSequenceClassification", "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"),
    "TOKEN_CLS": ("AutoModelForTokenClassification", "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING"),
    "QUESTION_ANS": ("AutoModelForQuestionAnswering", "MODEL_FOR_QUESTION_ANSWERING_MAPPING"),
    "FEATURE_EXTRACTION": ("AutoModel", "MODEL_MAPPING"),
}
_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_IGNORED = re.compile(r"unexpected (?:adapter keys:|keyword arguments) \[(.*?)\]", re.IGNORECASE)
_PEFTS_PARTS = re.compile(r"^base_model\.(model\.)?|\.(base_layer|token_adapter)\b")
_CLASSIFIER = re.compile(r"(classifier|score)(\.out_proj|\.1)?\.weight")


def adapter_settings(repository: Repository, trust: bool) -> dict[str, Any] | None:
    """What its adapter config holds, or None if it has none."""
    settings: dict[str, Any] | None = repository.read(ADAPTER_CONFIG)
    if settings is None:
        return None
    if importlib.util.find_spec("peft") is None:
        raise LoadError(f"{repository.label} is a PEFT adapter, which needs peft: pip install peft")
    if settings.get("megatron_config") and not trust:
        raise UntrustedFileError(repository.label, "has PEFT import a module of its choice")
    return settings


class Adapter:
    """A saved adapter, and what it says of the model beneath it."""

    def __init__(self, repository: Repository, settings: Mapping[str, Any]) -> None:
        import peft

        self.repository, self._settings = repository, settings
        if (file := next(filter(None, map(repository.path_of, _WEIGHT_FILES)), None)) is None:
            lack = f"{repository.label} is an adapter, but has no {_WEIGHT_FILES[0]}."
            raise LoadError(repository.why_withheld(_WEIGHT_FILES) or lack)
        self._folder = str(file.parent)  # given a name, PEFT fails if the Hub is out of reach
        saved = peft.load_peft_weights(self._folder, "cpu")
        # By their names in the base model.
        self.shapes: dict[str, torch.Size] = {
            _PEFTS_PARTS.sub("", name): x.shape for name, x in saved.items()
        }

    def base(self) -> Repository:
        if not (name := self._settings.get("base_model_name_or_path")):
            raise LoadError(
                "It is not named in the adapter's config. Build it, and pass "
                "peft.PeftModel.from_pretrained(base, ...) to ts.load."
            )
        revision = self._settings.get("revision")
        base = Repository.named(name)
        return Repository.named(f"{name}@{revision}") if revision and not base.is_folder else base

    def architecture(self, config: Any) -> str | None:
        """The name of the class that it was trained on, if that is known."""
        if (task := self._settings.get("task_type")) not in _TASKS:
            name: str | None = (self._settings.get("auto_mapping") or {}).get("base_model_class")
            return name
        auto, mapping = _TASKS[task]
        builtin = getattr(transformers, mapping).get(type(config), None)
        return own_classes(config).get(auto) or getattr(builtin, "__name__", None)

    def fit_config(self, config: Any) -> None:
        """The number of labels is saved only as the shape of the new head."""
        for name, shape in self.shapes.items():
            if _CLASSIFIER.fullmatch(name) and shape[0] != config.num_labels:
                config.num_labels = shape[0]

    def fit_vocabulary(self, base: Any) -> Iterator[str]:
        """Add the tokens that were added for the adapter, and yield a caveat if there is one."""
        paths = {module: path for path, module in base.named_modules()}
        saved = [x for x in paths if f"{paths[x]}.weight" in self.shapes]
        table = next((x for x in saved if isinstance(x, nn.Embedding)), None)
        if table is None or table is not base.get_input_embeddings():
            return
        if (tokens := self.shapes[f"{paths[table]}.weight"][0]) == table.num_embeddings:
            return
        head = base.get_output_embeddings()
        if head is not None and head not in saved and head.weight is not table.weight:
            yield (
                f"{self.repository.label} adds tokens, but has no weights for {paths[head]}, so "
                "their logits are untrained."
            )
        base.resize_token_embeddings(tokens, mean_resizing=False)

    def applied(self, base: nn.Module) -> tuple[Any, list[str]]:
        """The base model in a `PeftModel`, in which the adapter's weights take gradients, and a
        caveat for the weights or settings that PEFT has left out."""
        import peft

        is_prompt = "num_virtual_tokens" in self._settings
        with warnings.catch_warnings(record=True, action="always") as caught:
            # PEFT would go on with new weights, and a new LoRA gives the base model's output.
            warnings.filterwarnings("error", ".*missing adapter keys")
            model = peft.PeftModel.from_pretrained(
                base,
                self._folder,
                is_trainable=not is_prompt,  # PEFT refuses to go on training a prompt
                torch_device="cpu",
            )
        if is_prompt:
            model.prompt_encoder.requires_grad_()
        return model, [*self._left_out(caught)]

    def _left_out(self, caught: Iterable[warnings.WarningMessage]) -> Iterator[str]:
        """PEFT's other warnings are passed on."""
        for x in caught:
            if (found := _IGNORED.search(str(x.message))) is None:
                warnings.warn_explicit(x.message, x.category, x.filename, x.lineno)
                continue
            # A retrained embedding is saved twice, and read by its other name.
            names = [y for y in re.findall("'(.+?)'", found[1]) if ".modules_to_save." not in y]
            if names:
                yield (
                    f"{self.repository.label} also has {listed(names, most=4)}, which the "
                    "installed PEFT does not use."
                )
