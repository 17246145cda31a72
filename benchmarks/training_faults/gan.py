"""A DCGAN on digits: two optimizers, batch norm in both networks, and samples of fixed noise."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.training_faults.data import digits
from benchmarks.training_faults.workload import Fault, Script, Workload

NOISE = 16


def initialize(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
        nn.init.normal_(module.weight, 0.0, 0.02)
    elif isinstance(module, nn.BatchNorm2d):
        nn.init.normal_(module.weight, 1.0, 0.02)


def networks() -> tuple[nn.Sequential, nn.Sequential]:
    up, down = nn.ConvTranspose2d, nn.Conv2d
    generator = nn.Sequential(
        *(up(NOISE, 16, 4, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)),
        *(up(16, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(True)),
        *(up(8, 1, 4, 2, 1, bias=False), nn.Tanh()),
    )
    critic = nn.Sequential(
        *(down(1, 8, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True)),
        *(down(8, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.LeakyReLU(0.2, True)),
        *(down(16, 1, 4, bias=False), nn.Flatten(0), nn.Sigmoid()),
    )
    return generator.apply(initialize), critic.apply(initialize)


def build(fault: str | None) -> Script:
    images = F.interpolate(digits()[0][:500].view(-1, 1, 8, 8), size=16, mode="bilinear") / 8 - 1
    loader = DataLoader(images, batch_size=32, shuffle=fault != "loader-restarted")
    generator, critic = networks()
    criterion = nn.BCEWithLogitsLoss() if fault == "sigmoid-twice" else nn.BCELoss()
    trained = critic if fault == "optimizer-copied" else generator
    adam = {"lr": 2e-4, "betas": (0.5, 0.999)}
    optimizer_d = torch.optim.Adam(critic.parameters(), **adam)
    optimizer_g = torch.optim.Adam(trained.parameters(), **adam)  # fault: optimizer-copied
    decays = [torch.optim.lr_scheduler.ExponentialLR(x, 0.9) for x in (optimizer_d, optimizer_g)]
    fixed_noise = torch.randn(16, NOISE, 1, 1)
    losses, samples = [], []

    def train_critic(real: torch.Tensor, fake: torch.Tensor) -> None:
        if fault != "critic-not-cleared":
            critic.zero_grad()
        label = torch.ones(len(real))
        loss_real = criterion(critic(real), label)  # fault: sigmoid-twice
        loss_real.backward()  # fault: critic-not-cleared
        if fault != "fakes-labelled-real":
            label.fill_(0.0)
        if fault != "no-detach":
            fake = fake.detach()
        loss_fake = criterion(critic(fake), label)  # fault: fakes-labelled-real, no-detach
        loss_fake.backward()  # fault: no-detach
        optimizer_d.step()  # fault: critic-not-cleared

    def train_generator(fake: torch.Tensor) -> None:
        if fault != "generator-not-cleared":
            generator.zero_grad()
        if fault == "fake-detached":
            fake = fake.detach()  # fault: fake-detached
        if fault == "pixels-rounded":
            fake = (fake * 8).round() / 8  # fault: pixels-rounded
        loss = criterion(critic(fake), torch.ones(len(fake)))
        loss.backward()  # fault: generator-not-cleared, no-detach, no-step
        if fault != "no-step":
            optimizer_g.step()  # fault: generator-not-cleared
        losses.append(loss if fault == "losses-kept" else loss.item())  # fault: losses-kept

    def train() -> None:
        for _ in range(3):
            for step, real in enumerate(loader):
                if fault == "loader-restarted":
                    real = next(iter(loader))  # fault: loader-restarted
                fake = generator(torch.randn(len(real), NOISE, 1, 1))  # fault: no-detach
                train_critic(real, fake)
                train_generator(fake)
                if step % 10 == 0:
                    if fault == "left-in-eval":
                        generator.eval()  # fault: left-in-eval
                    with torch.no_grad():  # in training mode, as PyTorch's tutorial samples
                        samples.append(generator(fixed_noise))
            for decay in decays:
                decay.step()

    return nn.ModuleDict({"generator": generator, "critic": critic}), train


WORKLOAD = Workload(
    build,
    (
        Fault("critic-not-cleared", "gradients-not-cleared", "critic"),
        Fault("generator-not-cleared", "gradients-not-cleared", "generator"),
        Fault("no-step", "gradients-discarded", "generator"),
        Fault("optimizer-copied", "not-in-optimizer", "generator"),
        Fault("fake-detached", "gradient-cut", "generator"),
        Fault("pixels-rounded", "zero-gradient", "generator"),
        Fault("left-in-eval", "wrong-mode", "generator"),
        Fault("losses-kept", "graph-kept"),
        Fault("no-detach", "graph-reused"),
        Fault("fakes-labelled-real", "constant-target"),
        Fault("loader-restarted", "repeated-batch"),
        Fault("sigmoid-twice", "probabilities-as-logits"),
    ),
)
