"""The models that the benchmarks run, and the overhead that each should stay within.

The three real architectures are built from their published configurations with random float32
weights. They run the same ops as the checkpoints, and need no network or download.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

Example = tuple[nn.Module, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    """A model with its input. The targets are ratios to a plain forward pass on the CPU."""

    title: str
    make: Callable[[], Example]
    target_without_stats: float
    target_with_stats: float

    def build(self, device: str) -> Example:
        torch.manual_seed(0)
        model, x = self.make()
        return model.eval().to(device), x.to(device)


def gpt2() -> Example:
    """openai-community/gpt2, which is the default configuration."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config()
    return GPT2LMHeadModel(config), torch.randint(config.vocab_size, (1, 128))


def resnet50() -> Example:
    """microsoft/resnet-50, which is the default configuration with ImageNet's classes."""
    from transformers import ResNetConfig, ResNetForImageClassification

    return ResNetForImageClassification(ResNetConfig(num_labels=1000)), torch.randn(4, 3, 224, 224)


def smollm2() -> Example:
    """HuggingFaceTB/SmolLM2-135M."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=8192,
        rms_norm_eps=1e-5,
        rope_parameters={"rope_type": "default", "rope_theta": 100_000},
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config), torch.randint(config.vocab_size, (1, 16))


def chain() -> Example:
    """A tracer's worst case: many ops, with almost no arithmetic to hide behind."""
    layers = [layer for _ in range(1000) for layer in (nn.Linear(16, 16), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(4, 16)


WORKLOADS = {
    "gpt2": Workload("GPT-2, 1x128", gpt2, 1.06, 1.15),
    "resnet50": Workload("ResNet-50, 4x224x224", resnet50, 1.1, 1.35),
    "smollm2": Workload("SmolLM2-135M, 1x16", smollm2, 1.3, 1.6),
    "chain": Workload("1,000 x (Linear(16,16), Tanh), batch 4", chain, 4.5, 7),
}
