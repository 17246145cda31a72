"""Short fine-tunes of pretrained distilgpt2, MiniLM and ResNet-50, in one hand-written loop."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from benchmarks.training_faults.data import paragraphs, photo_crops
from benchmarks.training_faults.workload import Fault, Script, Workload

EPOCHS, STEPS_PER_EPOCH, HELD_OUT = 3, 5, 4
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Task:
    model: nn.Module
    samples: list
    collate: Callable[[list], Batch]
    loss: Callable[[Batch], torch.Tensor]
    batch_size: int
    hooked: str  # a module whose output the script logs
    lower: list[nn.Module]  # what is frozen to train only the top layers
    accumulation: int = 1


def distilgpt2(fault: str | None) -> Task:
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token

    def collate(texts: list[str]) -> Batch:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=16, return_tensors="pt")
        padding = batch.attention_mask == (1 if fault == "mask-inverted" else 0)
        labels = batch.input_ids.masked_fill(padding, -100)  # fault: mask-inverted
        return {**batch, "labels": labels}

    def loss(batch: Batch) -> torch.Tensor:
        if fault == "labels-not-shifted":
            logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            return F.cross_entropy(logits.mT, batch["labels"])  # fault: labels-not-shifted
        return model(**batch).loss  # fault: mask-inverted

    lower = [model.transformer.wte, model.transformer.wpe, model.transformer.h[:-1]]
    return Task(model, paragraphs("execmodel"), collate, loss, 2, "transformer.ln_f", lower)


def minilm(fault: str | None) -> Task:
    """Matches the two halves of a paragraph, against the others in the batch."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name)  # its pooler stays unused
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenize = partial(tokenizer, padding=True, truncation=True, max_length=20, return_tensors="pt")

    def collate(texts: list[str]) -> dict[str, Batch]:
        queries, passages = [x[: len(x) // 2] for x in texts], [x[len(x) // 2 :] for x in texts]
        return {"queries": tokenize(queries), "passages": tokenize(passages)}

    def embed(tokens: Batch) -> torch.Tensor:
        states, mask = model(**tokens).last_hidden_state, tokens["attention_mask"].unsqueeze(-1)
        pooled = (states * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        if fault == "through-numpy":
            array = pooled.detach().numpy()  # fault: through-numpy
            pooled = torch.tensor(array, requires_grad=True)  # fault: through-numpy
        return F.normalize(pooled)

    def loss(batch: dict[str, Batch]) -> torch.Tensor:
        scores = 20 * embed(batch["queries"]) @ embed(batch["passages"]).T
        if fault == "softmax":
            scores = scores.softmax(-1)  # fault: softmax
        return F.cross_entropy(scores, torch.arange(len(scores)))  # fault: softmax

    texts, lower = paragraphs("specialnames"), [model.embeddings, model.encoder.layer[:-1]]
    return Task(model, texts, collate, loss, 4, "embeddings", lower, accumulation=2)


def resnet50(fault: str | None) -> Task:
    """A new head on a frozen stem, to tell two photographs apart."""
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-50", num_labels=2, ignore_mismatched_sizes=True
    )
    model.resnet.embedder.requires_grad_(False)
    crops, labels = photo_crops(64, 64)
    if fault == "one-class":
        labels = labels // 2  # fault: one-class
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def collate(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> Batch:
        pixels, classes = torch.utils.data.default_collate(samples)
        if fault != "raw-validation" or model.training:
            pixels = (pixels / 255 - mean) / std
        return {"pixel_values": pixels, "labels": classes}

    def loss(batch: Batch) -> torch.Tensor:
        if fault == "reentrant-checkpoint":
            body, x = model.resnet, batch["pixel_values"]
            x = body.embedder(x)
            for stage in body.encoder.stages:
                x = checkpoint(stage, x, use_reentrant=True)  # fault: reentrant-checkpoint
            return F.cross_entropy(model.classifier(body.pooler(x)), batch["labels"])
        return model(**batch).loss  # fault: raw-validation, one-class

    samples, stages = list(zip(crops, labels, strict=True)), model.resnet.encoder.stages
    lower = [stages[:-1], stages[-1].layers[:-1]]
    return Task(model, samples, collate, loss, 4, "resnet.pooler", lower)


def build(fault: str | None, make_task: Callable[[str | None], Task], top_only: bool) -> Script:
    task = make_task(fault)
    nn.ModuleList(task.lower if top_only else []).requires_grad_(False)
    model, count = task.model, STEPS_PER_EPOCH * task.accumulation * task.batch_size
    load = partial(DataLoader, batch_size=task.batch_size, collate_fn=task.collate)
    training = load(task.samples[:count], shuffle=fault != "loader-restarted")
    validation = load(task.samples[-HELD_OUT:])
    if fault == "bfloat16-weights":
        model.bfloat16()  # fault: bfloat16-weights
    trained = copy.deepcopy(model) if fault == "optimizer-of-a-copy" else model
    weights = [p for p in trained.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in weights if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in weights if p.ndim <= 1], "weight_decay": 0.0},
    ]
    rate = 1e-6 if fault == "bfloat16-weights" else 2e-5
    optimizer = torch.optim.AdamW(groups, rate, fused=True)  # fault: optimizer-of-a-copy
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 2, EPOCHS * STEPS_PER_EPOCH)
    losses, norms = [], []

    def log_norm(module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        norms.append(output.detach().norm().item())

    def learn(index: int, batch: Batch) -> None:
        hook = model.get_submodule(task.hooked).register_forward_hook(log_norm)  # fault: hook-kept
        loss = task.loss(batch) / task.accumulation  # fault: left-in-eval
        if fault != "hook-kept":
            hook.remove()
        loss.backward()  # fault: no-zero-grad
        losses.append(loss if fault == "losses-kept" else loss.item())  # fault: losses-kept
        if (index + 1) % task.accumulation:
            return
        if fault == "cleared-before-step":
            optimizer.zero_grad()  # fault: cleared-before-step
        if fault != "clip-after-step":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # fault: no-zero-grad, schedule-not-stepped, bfloat16-weights
        if fault == "clip-after-step":
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # fault: clip-after-step
        if fault != "schedule-not-stepped":
            schedule.step()
        if fault != "no-zero-grad":
            model.zero_grad()

    @torch.no_grad()
    def validate() -> float:
        if fault != "validated-in-train":
            model.eval()  # fault: left-in-eval
        return sum(task.loss(x).item() for x in validation)  # fault: validated-in-train

    def train() -> None:
        best_loss, best = float("inf"), None
        for epoch in range(EPOCHS):
            if fault != "left-in-eval" or epoch == 0:
                model.train()
            for index, batch in enumerate(training):
                if fault == "loader-restarted":
                    batch = next(iter(training))  # fault: loader-restarted
                learn(index, batch)
            if (loss := validate()) < best_loss:
                best_loss, best = loss, model.state_dict()  # fault: best-not-copied
                if fault != "best-not-copied":
                    best = copy.deepcopy(best)
        model.load_state_dict(best)  # fault: best-not-copied

    return model, train


def in_full(make_task: Callable[[str | None], Task]) -> Workload:
    return Workload(partial(build, make_task=make_task, top_only=False), ())


def top_only(make_task: Callable[[str | None], Task], hooked: str, *faults: Fault) -> Workload:
    """Faults are planted where only the last block trains, which is far cheaper."""
    loop_faults = (
        Fault("no-zero-grad", "gradients-not-cleared"),
        Fault("cleared-before-step", "gradients-discarded"),
        Fault("optimizer-of-a-copy", "not-in-optimizer"),
        Fault("schedule-not-stepped", "learning-rate-zero"),
        Fault("clip-after-step", "clipping-misplaced"),
        Fault("left-in-eval", "wrong-mode"),
        Fault("validated-in-train", "wrong-mode"),
        Fault("losses-kept", "graph-kept"),
        Fault("best-not-copied", "weights-not-loaded"),
        Fault("loader-restarted", "repeated-batch"),
        Fault("hook-kept", "hooks-accumulate", hooked),
    )
    return Workload(partial(build, make_task=make_task, top_only=True), (*loop_faults, *faults))


DISTILGPT2 = top_only(
    distilgpt2,
    "ln_f",
    Fault("labels-not-shifted", "target-misaligned"),
    Fault("mask-inverted", "constant-target"),
)
MINILM = top_only(
    minilm,
    "embeddings",
    Fault("through-numpy", "gradient-cut"),
    Fault("softmax", "probabilities-as-logits"),
    Fault("bfloat16-weights", "update-lost"),
)
RESNET50 = top_only(
    resnet50,
    "pooler",
    Fault("reentrant-checkpoint", "gradient-cut", "stages"),
    Fault("raw-validation", "norm-statistics", "embedder"),
    Fault("one-class", "constant-target"),
)
