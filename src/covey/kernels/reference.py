"""The reference kernels in PyTorch. They run on any device, and define what faster ones give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from covey.kernels import recurrent
from covey.kernels.attention import AttentionSpec, attend_branches
from covey.kernels.grouped import GroupedLinear, Int8GroupedLinear
from covey.kernels.kv_cache import KVCache
from covey.kernels.linear import Int8Linear, Linear
from covey.kernels.prefix_tree import PrefixTree
from covey.kernels.recurrent import Convolution, ScanInputs, StatePool
from covey.kernels.segments import Segments
from covey.maths.truncation import find_cutoff, reshape
from covey.types import NO_TOKEN, Sampling

FusedLayers = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""All layers of a decode step: (residual, update, cos, sin, rows) to (residual, update)."""

UNTRUNCATED = 2**31 - 1
"""`SampledTokens.kept` without top-k and top-p: more than any vocabulary or top-k head holds."""


@dataclass(frozen=True)
class LayerWeights:
    """The weights of one decoder layer, prepared for the kernels."""

    attention_norm: Tensor
    qkv: Linear
    qk_norms: tuple[Tensor, Tensor] | None
    attention_out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    mlp_out: Linear


class SampledTokens(NamedTuple):
    """One sampled token for each of B sequences, as [B] tensors. Floats are float32."""

    tokens: Tensor
    logprobs: Tensor
    entropy: Tensor
    head_ids: Tensor
    """[B, k]: the top-k tokens, likeliest first."""
    head_logprobs: Tensor
    kept: Tensor
    """How many tokens top-k and top-p left to sample from, or `UNTRUNCATED` without them."""


class Kernels:
    """The interface of all kernels, and its reference implementation.

    Activations are in the compute dtype, except the residual, which is float32.
    """

    name = "PyTorch"
    fast_int8 = False
    """Whether int8 products are faster than the compute dtype's."""
    capturable = False
    """Whether a decode step can be a CUDA graph, which outlasts its KV cache's memory."""

    def keep_freed_memory(self) -> None:
        """From now on, let the allocator keep what is freed, if reusing that is faster.

        It is called once a model has loaded, so that what loading frees goes back to the system.
        """

    def linear(self, weight: Tensor, bias: Tensor | None, *, int8: bool = False) -> Linear:
        """A layer for a weight [outputs, inputs] in the compute dtype, prepared for many calls."""
        return (Int8Linear if int8 else Linear)(weight, bias)

    def grouped_linear(self, weight: Tensor, *, int8: bool = False) -> GroupedLinear:
        """The same for a mixture of experts' weights [experts, outputs, inputs]."""
        # On a GPU the int8 layer would wait for the device, which a CUDA graph cannot.
        return (Int8GroupedLinear if int8 and weight.is_cpu else GroupedLinear)(weight)

    def kv_cache(
        self,
        layers: Sequence[AttentionSpec],
        slots: int,
        max_pages: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> KVCache:
        return KVCache(layers, slots, max_pages, dtype, device)

    def fuse(
        self, layers: Sequence[LayerWeights], eps: float, cache: KVCache
    ) -> FusedLayers | None:
        """A decode step's layers as one call, or None if fusing them would be no faster."""
        return None

    def add_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Add `update` to the residual [T, hidden]; return the sum and its RMS norm.

        The norm's weight is float32.
        """
        residual = residual + update
        return residual, functional.rms_norm(residual, weight.shape, weight, eps).to(update.dtype)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """The RMS norm of x [..., width], computed in float32, which is the weight's dtype."""
        rows = x.reshape(-1, x.shape[-1])
        no_residual = rows.new_zeros(1, dtype=torch.float32).expand_as(rows)
        return self.add_norm(no_residual, rows, weight, eps)[1].view(x.shape)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        """The SwiGLU activation, from gate and up [T, 2 width] to [T, width]."""
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def apply_rope(
        self,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        kv_heads: int,
        qk_norms: tuple[Tensor, Tensor] | None = None,
        eps: float = 1e-6,
    ) -> Tensor:
        """Apply rotary embeddings to the queries and keys of qkv [T, heads + 2 kv_heads, head_dim].

        cos and sin are [T, head_dim / 2] float32. `qk_norms` are the float32 weights [head_dim] of
        an RMS norm that each query head and each key head gets first, as in Qwen3.
        The caller must not use qkv again.
        """
        if qk_norms:
            qkv = self._norm_heads(qkv, kv_heads, *qk_norms, eps)
        return self._rotate(qkv, cos, sin, kv_heads)

    def _norm_heads(
        self, qkv: Tensor, kv_heads: int, query_norm: Tensor, key_norm: Tensor, eps: float
    ) -> Tensor:
        queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        queries, keys = self.rms_norm(queries, query_norm, eps), self.rms_norm(keys, key_norm, eps)
        return torch.cat([queries, keys, values], dim=1)

    def _rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor, kv_heads: int) -> Tensor:
        queries_and_keys, values = qkv.split([qkv.shape[1] - kv_heads, kv_heads], dim=1)
        first, second = queries_and_keys.chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)
        return torch.cat([rotated.to(qkv.dtype), values], dim=1)

    def attend(
        self, qkv: Tensor, tree: PrefixTree, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> Tensor:
        """Attention from each node of a prefix tree to itself and its ancestors.

        A node in a range of `tree.two_way` also attends to the rest of that range.
        qkv is [T, heads + 2 kv_heads, head_dim], and the result is [T, heads * head_dim].
        """
        if not qkv.requires_grad:
            return attend_branches(*spec.split(qkv), tree, spec, sinks)
        # Autograd would keep a copy of the prompt's keys and values for every branch.
        return checkpoint(attend_branches, *spec.split(qkv), tree, spec, sinks, use_reentrant=False)

    def convolve(self, x: Tensor, taps: Tensor, conv: Convolution) -> Tensor:
        """A causal convolution [T, channels] over the rows of x that `Segments.taps` names."""
        return _recomputed(recurrent.convolve, x, taps, conv)

    def convolve_step(self, x: Tensor, conv: Convolution, pool: StatePool, slots: Tensor) -> Tensor:
        """`convolve` for one new token of each sequence. `slots` is as in `scan_step`."""
        window = torch.cat([pool.states[slots[0]], x[:, None]], dim=1)
        pool.states[slots[1]] = window[:, 1:]
        taps = torch.arange(len(x) * conv.width, device=x.device).view(len(x), -1)
        return recurrent.convolve(window.flatten(0, 1), taps, conv)

    def scan(self, inputs: ScanInputs, segments: Segments, states: Tensor | None = None) -> Tensor:
        """Run the recurrence of `ScanInputs` over the segments, to [T, heads, value_dim].

        Roots start from zero, or from their row of `states` [segments, heads, key_dim, value_dim].
        Every row of that becomes its segment's last state, and then there are no gradients.
        """
        return _recomputed(recurrent.scan, inputs, segments, states)

    def scan_step(self, inputs: ScanInputs, pool: StatePool, slots: Tensor) -> Tensor:
        """`scan` for one new token of each of B sequences.

        `slots` [2, B] are the rows of the pool that the states are read from, and written to.
        """
        outputs, pool.states[slots[1]] = recurrent.scan_step(inputs, pool.states[slots[0]])
        return outputs

    def logprobs(self, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        """Float32 log-probabilities of targets [n, k] under logits [n, vocabulary].

        The caller must not use the logits again.
        """
        everything = (logits.float() / temperature).log_softmax(-1)
        chosen = everything.gather(1, targets.clamp(min=0))
        return chosen.masked_fill(targets == NO_TOKEN, -torch.inf)

    def find_cutoff(self, logits: Tensor, sampling: Sampling) -> Tensor:
        """[n, 1] float32: the lowest of the logits [n, vocabulary] that top-k and top-p keep.

        The learner truncates with this, so it must agree with `sample`.
        """
        return find_cutoff(logits, sampling)

    def sample(
        self,
        logits: Tensor,
        uniforms: Tensor,
        sampling: Sampling,
        top_logprobs: int,
        seen: Tensor | None = None,
    ) -> SampledTokens:
        """Apply the penalty, top-k and top-p, and sample by inverting the CDF in id order.

        Temperature 0 takes the likeliest token, and reports the probabilities of temperature 1.

        logits: [B, vocabulary], which may hold -inf.
        uniforms: [B] float64 in [0, 1), on the logits' device, or on the CPU if that is MPS.
        top_logprobs: the k of the top-k head, at most the vocabulary's size.
        seen: [B, vocabulary] bool, the tokens that the repetition penalty applies to.
        """
        if sampling.reshapes:
            logits = reshape(logits, sampling, seen)
        if sampling.truncates:
            kept = (logits > -torch.inf).sum(-1)
        else:
            kept = torch.full((len(logits),), UNTRUNCATED, device=logits.device)
        return self._draw(logits, uniforms, sampling.temperature, top_logprobs, kept)

    def _draw(
        self, logits: Tensor, uniforms: Tensor, temperature: float, top_logprobs: int, kept: Tensor
    ) -> SampledTokens:
        """`sample`, from logits that are already penalised and truncated."""
        logprobs = (logits.float() / (temperature or 1.0)).log_softmax(-1)
        probs = logprobs.exp()
        if temperature == 0:
            tokens = logprobs.argmax(-1, keepdim=True)
        else:
            tokens = _invert_cdf(probs, uniforms)
        head_logprobs, head_ids = logprobs.topk(top_logprobs)
        return SampledTokens(
            tokens[:, 0],
            logprobs.gather(1, tokens)[:, 0],
            -(probs * logprobs.clamp(min=-1e4)).sum(-1),
            head_ids.masked_fill(head_logprobs == -torch.inf, NO_TOKEN),
            head_logprobs,
            kept,
        )


def _recomputed(function: Callable[..., Tensor], *inputs: object) -> Tensor:
    """Call a function whose intermediate results are too large to keep for the backward pass."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    # `checkpoint` holds a tensor inside a tuple for good, but frees one that is an argument.
    leaves, structure = tree_flatten(inputs)

    def call(*leaves: object) -> Tensor:
        return function(*tree_unflatten(leaves, structure))

    return checkpoint(call, *leaves, use_reentrant=False, preserve_rng_state=False)


def _invert_cdf(probs: Tensor, uniforms: Tensor) -> Tensor:
    # Integer sums are exact on every device, so a token of probability 0 is never drawn.
    cdf = (probs * 2.0**60).long().cumsum(-1)
    fractions = (uniforms * 2.0**30).long().to(probs.device)[:, None]
    thresholds = (cdf[:, -1:] >> 30) * fractions
    return torch.searchsorted(cdf, thresholds, right=True).clamp(max=probs.shape[1] - 1)
