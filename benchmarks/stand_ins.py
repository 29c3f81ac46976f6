"""Models that stand in for a workload's own."""

import shutil
from pathlib import Path

from transformers import AutoConfig


def unfused(model: str, folder: Path) -> str:
    """The same model, but the fused block does not know its activation by this other name."""
    shutil.copytree(model, folder)
    config = AutoConfig.from_pretrained(folder)
    if getattr(config, "hidden_act", None) == "silu":
        config.hidden_act = "swish"
        config.save_pretrained(folder)
    return str(folder)
