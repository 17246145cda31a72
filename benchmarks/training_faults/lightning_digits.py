"""A classifier of digits under Lightning, with its sanity validation, metrics and checkpoints."""

import tempfile

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.training_faults.data import digits
from benchmarks.training_faults.workload import Fault, Script, Workload


class Classifier(lightning.LightningModule):
    def __init__(self, features: int, fault: str | None) -> None:
        super().__init__()
        self.fault, self.outputs, self.activations = fault, [], {}
        momentum = 0.0 if fault == "momentum-zero" else 0.1
        self.stem = nn.Linear(features, 64)
        self.norm = nn.BatchNorm1d(64, momentum=momentum)  # fault: momentum-zero
        blocks = [nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.1)) for _ in range(2)]
        self.blocks = blocks if fault == "plain-list" else nn.ModuleList(blocks)
        self.head = nn.Linear(64, 10)
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)
        if fault == "zero-init":
            for layer in (self.stem, self.head):
                nn.init.zeros_(layer.weight)  # fault: zero-init
                nn.init.zeros_(layer.bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.relu(self.norm(self.stem(x)))  # fault: zero-init, raw-validation, momentum-zero
        if self.fault == "features-rewrapped":
            x = torch.tensor(x)  # fault: features-rewrapped
        for block in self.blocks:
            x = x + block(x)  # fault: plain-list
        if self.fault == "functional-dropout":
            x = F.dropout(x, 0.2)  # fault: functional-dropout
        logits = self.head(x)
        return logits.softmax(-1) if self.fault == "softmax" else logits  # fault: softmax

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        x, y = batch
        if self.fault == "hook-each-step":
            self.stem.register_forward_hook(self.keep_activation)  # fault: hook-each-step
        logits = self(x)
        loss = F.cross_entropy(logits, y, label_smoothing=0.05)  # fault: softmax
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        if self.fault == "outputs-kept":
            self.outputs.append({"loss": loss, "logits": logits})  # fault: outputs-kept
        return loss

    def keep_activation(self, module: nn.Module, inputs: object, output: torch.Tensor) -> None:
        self.activations["stem"] = output.detach()

    def on_before_backward(self, loss: torch.Tensor) -> None:
        if self.fault == "clip-before-backward":
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)  # fault: clip-before-backward

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.fault == "cleared-before-step":
            optimizer.zero_grad()  # fault: cleared-before-step

    def optimizer_zero_grad(self, epoch: int, index: int, optimizer: torch.optim.Optimizer) -> None:
        if self.fault != "no-zero-grad":
            optimizer.zero_grad()

    def on_train_epoch_end(self) -> None:
        """Predicts a few samples, for a figure."""
        self.eval()  # fault: left-in-eval
        with torch.no_grad():
            self.preview = self(self.trainer.train_dataloader.dataset[:8][0]).argmax(-1)
        if self.fault != "left-in-eval":
            self.train()

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        x, y = batch
        if self.fault == "validated-in-train":
            self.train()  # fault: validated-in-train
        logits = self(x)  # fault: validated-in-train
        self.accuracy(logits, y)
        self.log_dict({"val_loss": F.cross_entropy(logits, y), "val_accuracy": self.accuracy})

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        if self.fault == "decay-each-step":
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)  # fault: decay-each-step
        schedule = {"scheduler": scheduler, "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def build(fault: str | None) -> Script:
    pixels, y = digits()
    x = (pixels - pixels.mean()) / pixels.std()
    if fault == "label-column":
        x = torch.cat([x, y[:, None].float()], dim=1)  # fault: label-column
    if fault == "labels-scaled":
        y = (y / 16).long()  # fault: labels-scaled
    held_out = (pixels * 16 if fault == "raw-validation" else x)[-200:]  # fault: raw-validation
    training = DataLoader(TensorDataset(x[:1000], y[:1000]), batch_size=32, shuffle=True)
    validation = DataLoader(TensorDataset(held_out, y[-200:]), batch_size=64)
    model = Classifier(x.shape[1], fault)
    clips_itself = fault == "clip-before-backward"

    def train() -> None:
        with tempfile.TemporaryDirectory() as folder:
            best = ModelCheckpoint(folder, monitor="val_loss")
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_epochs=4,
                accumulate_grad_batches=1 if clips_itself else 2,
                gradient_clip_val=None if clips_itself else 1.0,
                callbacks=[best, EarlyStopping("val_loss"), LearningRateMonitor()],
                logger=CSVLogger(folder),
                log_every_n_steps=5,
                enable_progress_bar=False,
            )
            trainer.fit(model, training, validation)
            checkpoint = torch.load(best.best_model_path)
            weights = checkpoint if fault == "whole-checkpoint" else checkpoint["state_dict"]
            model.load_state_dict(weights, strict=False)  # fault: whole-checkpoint
            trainer.validate(model, validation)

    return model, train


WORKLOAD = Workload(
    build,
    (
        Fault("no-zero-grad", "gradients-not-cleared"),
        Fault("cleared-before-step", "gradients-discarded"),
        Fault("plain-list", "not-in-optimizer", "blocks"),
        Fault("features-rewrapped", "gradient-cut", "stem"),
        Fault("zero-init", "zero-gradient", "stem"),
        Fault("decay-each-step", "learning-rate-zero"),
        Fault("clip-before-backward", "clipping-misplaced"),
        Fault("left-in-eval", "wrong-mode"),
        Fault("validated-in-train", "wrong-mode"),
        Fault("momentum-zero", "norm-statistics", "norm"),
        Fault("raw-validation", "norm-statistics", "norm"),
        Fault("outputs-kept", "graph-kept"),
        Fault("whole-checkpoint", "weights-not-loaded"),
        Fault("labels-scaled", "constant-target"),
        Fault("label-column", "target-in-input"),
        Fault("hook-each-step", "hooks-accumulate", "stem"),
        Fault("softmax", "probabilities-as-logits"),
        Fault("functional-dropout", "dropout-in-eval"),
    ),
)
