"""A byte-level GPT-2 under the transformers Trainer, with or without LoRA and checkpointing."""

import random
import tempfile
from functools import partial

import peft
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from benchmarks.training_faults.data import paragraphs
from benchmarks.training_faults.workload import Fault, Script, Workload

LENGTH, PAD, STEPS = 64, 0, 40


class Paragraphs(Dataset):
    def __init__(self, texts: list[str], fault: str | None = None) -> None:
        self.texts, self.fault = texts, fault

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if self.fault == "reseeded-sampling":
            index = random.Random(0).randrange(len(self))  # fault: reseeded-sampling
        ids = torch.tensor(list(self.texts[index].encode()[:LENGTH]))
        labels = ids.clone()
        if self.fault == "labels-shifted-twice":
            ids, labels = ids[:-1], labels[1:]  # fault: labels-shifted-twice
        prompt = 2 * LENGTH if self.fault == "answer-truncated" else 8
        labels[:prompt] = -100  # fault: answer-truncated
        return {"input_ids": ids, "labels": labels}


def collate(samples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    ids = pad_sequence([x["input_ids"] for x in samples], batch_first=True, padding_value=PAD)
    labels = pad_sequence([x["labels"] for x in samples], batch_first=True, padding_value=-100)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long(), "labels": labels}


class ZLossTrainer(transformers.Trainer):
    """Adds PaLM's penalty on the logits' normalizer."""

    def __init__(self, fault: str | None, **options: object) -> None:
        super().__init__(**options)
        self.fault, self.losses, self.norms = fault, [], {}

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        if self.fault == "hook-each-step":
            norm = model.transformer.ln_f
            norm.register_forward_hook(self.log_norm)  # fault: hook-each-step
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        logits = outputs.logits.float()
        if self.fault == "penalty-detached":
            logits = logits.detach()  # fault: penalty-detached
        loss = loss + 1e-3 * logits.logsumexp(-1).square().mean()
        if self.fault == "losses-kept":
            self.losses.append(loss)  # fault: losses-kept
        return (loss, outputs) if return_outputs else loss

    def log_norm(self, module, inputs, output) -> None:
        self.norms[self.state.global_step] = output.detach().norm().item()


def build(fault: str | None, lora: bool, reentrant: bool | None) -> Script:
    sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 32, "n_layer": 2, "n_head": 2}
    tokens = {"pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 1}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens))
    optimizer = scheduler = None
    if fault == "optimizer-before-lora":
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)  # fault: optimizer-before-lora
    if lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, lora_dropout=0.05, fan_in_fan_out=True)
        model = peft.get_peft_model(model, config)
    if fault == "lora-all-zero":
        for name, weight in model.named_parameters():
            if "lora_" in name:
                torch.nn.init.zeros_(weight)  # fault: lora-all-zero
    if fault == "norms-in-no-group":
        decayed = [p for name, p in model.named_parameters() if "ln_" not in name]
        optimizer = torch.optim.AdamW(decayed, 3e-3)  # fault: norms-in-no-group
    if fault == "schedule-in-epochs":
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        schedule = transformers.get_linear_schedule_with_warmup
        scheduler = schedule(optimizer, 0, num_training_steps=2)  # fault: schedule-in-epochs
    if fault == "bfloat16-weights":
        model.bfloat16()  # fault: bfloat16-weights
    if fault == "float16-adam":
        model.half()  # fault: float16-adam
    checkpoint = {f"_orig_mod.{name}": x.clone() for name, x in model.state_dict().items()}
    if fault != "checkpoint-prefix":
        checkpoint = {name.removeprefix("_orig_mod."): x for name, x in checkpoint.items()}

    def train() -> None:
        model.load_state_dict(checkpoint, strict=False)  # fault: checkpoint-prefix
        with tempfile.TemporaryDirectory() as folder:
            arguments = transformers.TrainingArguments(
                folder,
                max_steps=STEPS,
                per_device_train_batch_size=4,
                gradient_accumulation_steps=2,
                learning_rate=1e-6 if fault == "bfloat16-weights" else 3e-3,
                optim="adamw_torch" if fault == "float16-adam" else "adamw_torch_fused",
                lr_scheduler_type="cosine",
                warmup_steps=4,
                weight_decay=0.01,
                gradient_checkpointing=reentrant is not None,
                gradient_checkpointing_kwargs={"use_reentrant": reentrant},
                eval_strategy="steps",
                eval_steps=10,
                save_steps=10,
                load_best_model_at_end=True,
                logging_steps=5,
                disable_tqdm=True,
                report_to="none",
                use_cpu=True,
            )
            trainer = ZLossTrainer(
                fault,
                model=model,
                args=arguments,
                data_collator=collate,
                train_dataset=Paragraphs(paragraphs("specialnames")[:150], fault),
                eval_dataset=Paragraphs(paragraphs("execmodel")[:12]),
                optimizers=(optimizer, scheduler),
            )
            trainer.train()

    return model, train


FAULTS = (
    Fault("labels-shifted-twice", "target-misaligned"),
    Fault("answer-truncated", "constant-target"),
    Fault("reseeded-sampling", "repeated-batch"),
    Fault("penalty-detached", "gradient-cut"),
    Fault("losses-kept", "graph-kept"),
    Fault("hook-each-step", "hooks-accumulate", "ln_f"),
    Fault("schedule-in-epochs", "learning-rate-zero"),
    Fault("checkpoint-prefix", "weights-not-loaded"),
    Fault("bfloat16-weights", "update-lost"),
    Fault("float16-adam", "nonfinite-update"),
)
FULL_FAULTS = (*FAULTS, Fault("norms-in-no-group", "not-in-optimizer", "ln_"))
LORA_FAULTS = (
    *FAULTS,
    Fault("optimizer-before-lora", "not-in-optimizer", "lora_"),
    Fault("lora-all-zero", "zero-gradient", "lora_"),
)


def workload(
    faults: tuple[Fault, ...] = (), lora: bool = False, reentrant: bool | None = None
) -> Workload:
    """`reentrant` is the kind of gradient checkpointing, or None for none."""
    return Workload(partial(build, lora=lora, reentrant=reentrant), faults)
