"""Models that stand in for a workload's own."""

import shutil
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from covey.errors import InputError
from covey.models.fast import unsupported_reason


def on_general_path(model: str, folder: Path) -> str:
    """The same model, but the fast path does not know its activation by this other name."""
    shutil.copytree(model, folder)
    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "hidden_act", None) == "silu":
        config.hidden_act = "swish"
        config.save_pretrained(folder)
    with torch.device("meta"):
        if not unsupported_reason(AutoModelForCausalLM.from_config(config), longest=1):
            raise InputError(f"Cannot keep {model} off the fast path.")
    return str(folder)
