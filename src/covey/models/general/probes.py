"""Probe a model with a few tokens, to find which optimisations leave its logits unchanged."""

from typing import Any

from covey.models.logits import PROBE, agree, plain_logits


def is_causal(model: Any) -> bool:
    """Whether changing later tokens leaves the earlier logits unchanged."""
    changed = (*PROBE[:4], *PROBE[:4])
    return agree(plain_logits(model, changed)[:4], plain_logits(model, PROBE)[:4], model.dtype)
