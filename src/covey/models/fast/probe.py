"""Choose how to run a model, by comparing the fast path with the model's plain forward pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import PreTrainedModel

from covey.kernels import cuda_graphs
from covey.kernels.hardware import is_out_of_memory
from covey.models.fast import FastNetwork
from covey.models.fast.decoder import Unsupported
from covey.models.fast.fused import FusedBackbone
from covey.models.fast.hybrid import state_bytes
from covey.models.fast.modules import ModuleBackbone
from covey.models.fast.projection import Packing, is_plain_linear
from covey.models.fast.tracing import trace
from covey.models.loading import text_decoder, trained_parameters
from covey.models.logits import PROBE, agree, identity, output_transform, plain_logits

_SEQUENCES = (PROBE, (*PROBE[:3], *PROBE[:2:-1]))


def choose(model: Any, packing: Packing, longest: int) -> FastNetwork:
    """The fastest network that matches the model, not yet packed. Raises `Unsupported` if none."""
    try:
        with torch.no_grad(), _eager_attention(model):
            return _choose(model, packing, longest)
    except Unsupported:
        raise
    except Exception as error:  # A model's code can fail in any way on what it does not expect.
        if is_out_of_memory(error):
            raise
        detail = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise Unsupported(f"it fails on packed tokens ({detail})") from error


@contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    """Run the model's own attention code. PyTorch's, the default, leaves out a soft cap."""
    configs = [m.config for m in model.modules() if isinstance(m, PreTrainedModel)]
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = "eager"
        yield
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation_internal = name


def _choose(model: Any, packing: Packing, longest: int) -> FastNetwork:
    backbone = text_decoder(model)
    if backbone is model:
        raise Unsupported(f"{type(model).__name__} has no `transformers` decoder inside it")
    for name, module in model.named_modules(prefix="model"):
        if module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module):
            raise Unsupported(f"its module {name} is replaced or hooked")
        if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
            raise Unsupported(f"its rotary positions are {module.rope_type}")
    transform = output_transform(model)
    if transform is None or not is_plain_linear(model.get_output_embeddings()):
        raise Unsupported("its output layer is not a plain linear one")
    traced = trace(backbone, packing.dtype, longest)
    if not traced.attention:
        raise Unsupported("it does not call `transformers`' attention interface")
    fuses = transform is identity and FusedBackbone.suits(backbone, traced)
    if fuses:
        network = FastNetwork(model, FusedBackbone(backbone, traced, packing), packing)
    else:
        network = FastNetwork(model, ModuleBackbone(backbone, traced, packing, transform), packing)
    policy = network.bind(trained_parameters(model))
    hidden_states, nodes = policy.hidden_states(_SEQUENCES)
    for sequence, rows in zip(_SEQUENCES, nodes, strict=True):
        logits = policy.logits(hidden_states[rows])
        if not agree(logits, plain_logits(model, sequence), packing.dtype):
            raise Unsupported("its logits differ on a prefix tree")
    network.state_bytes = state_bytes(policy.decoder)
    network.graphs = fuses and packing.kernels.capturable and cuda_graphs.enabled()
    return network
