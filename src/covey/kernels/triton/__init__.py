"""Kernels in Triton for NVIDIA GPUs. Importing this package needs Triton, which is optional.

Each kernel's file ends with its `Twin`, which `checks.py` uses to compare it with the reference.
No kernel waits for the device or uploads to it, so all can be captured in a CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
import triton
from torch import Tensor

from covey.kernels.attention import AttentionSpec
from covey.kernels.kv_cache import KVCache
from covey.kernels.prefix_tree import PrefixTree
from covey.kernels.recurrent import Convolution, ScanInputs, StatePool
from covey.kernels.reference import Kernels, SampledTokens
from covey.kernels.triton import recurrent
from covey.kernels.triton.checks import Checks
from covey.kernels.triton.cutoff import FIND_CUTOFF, MAX_TOP, typical
from covey.kernels.triton.decode_attention import TritonKVCache
from covey.kernels.triton.logprobs import LOGPROBS
from covey.kernels.triton.norm import ADD_NORM
from covey.kernels.triton.rope import ROPE
from covey.kernels.triton.sampling import SAMPLE
from covey.kernels.triton.swiglu import SWIGLU
from covey.kernels.triton.varlen_attention import TREE, attend_tree
from covey.types import Sampling

_OUTSIDE_GRAPHS = {TREE.name, LOGPROBS.name}
"""No decode step runs these. Any other kernel's reference may wait for the device."""


def start_driver() -> None:
    """Start Triton's driver, which compiles a small C module. Raises if that is not possible."""
    triton.runtime.driver.active.get_current_target()


class TritonKernels(Kernels):
    """Calls each Triton kernel that has passed its check, and the reference for the others."""

    def __init__(self) -> None:
        self.checks = Checks()

    @property
    def name(self) -> str:  # type: ignore[override]
        failed = self.checks.failed
        return f"Triton, with PyTorch's {', '.join(failed)}" if failed else "Triton"

    @property
    def capturable(self) -> bool:  # type: ignore[override]
        return set(self.checks.failed) <= _OUTSIDE_GRAPHS

    def kv_cache(
        self,
        layers: Sequence[AttentionSpec],
        slots: int,
        max_pages: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> KVCache:
        return TritonKVCache(self.checks, layers, slots, max_pages, dtype, device)

    def attend(
        self, qkv: Tensor, tree: PrefixTree, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        return attend_tree(self.checks, qkv, tree, spec, sinks)

    def add_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        variant = update.dtype, update.shape[1], weight.requires_grad
        return self.checks.run(ADD_NORM, variant, residual, update, weight, eps)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return self.checks.run(SWIGLU, (gate_up.dtype, gate_up.shape[1] // 2), gate_up)

    def apply_rope(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_heads: int,
        qk_norms: tuple[Tensor, Tensor] | None = None,
        eps: float = 1e-6,
    ) -> Tensor:
        (_, all_heads, head_dim), norms = qkv.shape, qk_norms or ()
        variant = qkv.dtype, all_heads, kv_heads, head_dim, *(norm.requires_grad for norm in norms)
        return self.checks.run(ROPE, variant, qkv, cos, sin, kv_heads, eps, *norms)

    def convolve_step(self, x: Tensor, conv: Convolution, pool: StatePool, slots: Tensor) -> Tensor:
        variant = recurrent.convolution_variant(x, conv)
        if self.checks.passes(recurrent.CONVOLVE_STEP, variant, x.device):
            return recurrent.convolve_step(x, conv, pool, slots)
        return super().convolve_step(x, conv, pool, slots)

    def scan_step(self, inputs: ScanInputs, pool: StatePool, slots: Tensor) -> Tensor:
        if self.checks.passes(recurrent.SCAN_STEP, recurrent.scan_variant(inputs), slots.device):
            return recurrent.scan_step(inputs, pool, slots)
        return super().scan_step(inputs, pool, slots)

    def logprobs(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        variant = logits.dtype, logits.shape[1]
        return self.checks.run(LOGPROBS, variant, logits, targets, temperature)

    def find_cutoff(self, logits: Tensor, sampling: Sampling) -> Tensor:
        if sampling.top_k > MAX_TOP:
            return super().find_cutoff(logits, sampling)
        variant = logits.dtype, logits.shape[1], typical(sampling)
        return self.checks.run(FIND_CUTOFF, variant, logits, sampling)

    def sample(
        self,
        logits: Tensor,
        uniforms: Tensor,
        sampling: Sampling,
        top_logprobs: int,
        seen: Tensor | None = None,
    ) -> SampledTokens:
        if max(sampling.top_k, top_logprobs) > MAX_TOP:
            return super().sample(logits, uniforms, sampling, top_logprobs, seen)
        if seen is None or sampling.repetition_penalty == 1:
            seen, sampling = None, replace(sampling, repetition_penalty=1)
        variant = logits.dtype, logits.shape[1], typical(sampling), top_logprobs
        return self.checks.run(SAMPLE, variant, logits, uniforms, sampling, top_logprobs, seen)
