"""One client's LoRA weights, apart from any model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from peft import LoraConfig
from torch import Tensor

from covey.models import checkpoint

FILES = ("adapter_config.json", "adapter_model.safetensors")
_PEFT_PREFIX = "base_model.model."


def down_name(layer: str) -> str:
    return f"{layer}.lora_A.default.weight"


def up_name(layer: str) -> str:
    return f"{layer}.lora_B.default.weight"


@dataclass(frozen=True)
class Shape:
    rank: int
    alpha: float
    train_attn: bool
    train_mlp: bool
    train_unembed: bool


@dataclass(frozen=True, eq=False)
class Adapter:
    shape: Shape
    parameters: Mapping[str, Tensor]
    """Float32, under the names that PEFT gives them in a model."""

    def to(self, device: torch.device | str) -> "Adapter":
        """A copy, with no gradients."""
        copies = {name: t.detach().to(device, copy=True) for name, t in self.parameters.items()}
        return replace(self, parameters=copies)

    def write(self, folder: Path, base_model: str) -> None:
        """As PEFT saves an adapter."""
        LoraConfig(
            task_type="CAUSAL_LM",
            base_model_name_or_path=base_model,
            r=self.shape.rank,
            lora_alpha=int(a) if (a := self.shape.alpha) == int(a) else a,
            target_modules=sorted({name.partition(".lora_")[0] for name in self.parameters}),
        ).save_pretrained(folder)
        tensors = {
            f"{_PEFT_PREFIX}{name.removesuffix('.default.weight')}.weight": tensor
            for name, tensor in self.parameters.items()
        }
        checkpoint.write(tensors, folder / FILES[1])

    @classmethod
    def read(cls, folder: Path, shape: Shape) -> "Adapter":
        parameters = {
            f"{name.removeprefix(_PEFT_PREFIX).removesuffix('.weight')}.default.weight": tensor
            for name, tensor in checkpoint.read(folder / FILES[1]).items()
        }
        return cls(shape, parameters)
