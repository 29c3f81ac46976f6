"""The start-up probe: choose how to run a model, by comparing it with its plain forward pass.

No list of families is trusted. The fused block is tried first, then the model's own modules. A
candidate must give the plain logits on a prefix tree, in decode steps, and in a second turn.

A short comparison cannot see what happens only far into a sequence, and bfloat16's rounding can
hide a small error. So `tracing.py` and `_check_branches` make exact checks as well.

A split model is probed by all its ranks together. It has no fused block, and does not decode.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from covey.kernels import cuda_graphs, prefix_tree
from covey.kernels.kv_cache import NewPage
from covey.kernels.prefix_tree import Tokens
from covey.models.dtensors import local_shard
from covey.models.experts import find_experts, without_adapters
from covey.models.fast import FastNetwork, FastPolicy
from covey.models.fast.decoder import Unsupported, probing
from covey.models.fast.expected import ExpectedLogits
from covey.models.fast.fused import FusedBackbone
from covey.models.fast.hybrid import has_unknown_scan, state_bytes
from covey.models.fast.image_probe import probe_prompt
from covey.models.fast.modules import ModuleBackbone
from covey.models.fast.projection import Packing
from covey.models.fast.routes import ForcedTopK, RouteShape, Routing
from covey.models.fast.tower import Tower
from covey.models.fast.tracing import Trace, trace
from covey.models.loading import trained_parameters
from covey.models.logits import PROBE, identity
from covey.models.multimodal import text_decoder, with_towers
from covey.models.network import CacheCapacity, DecodeSequence
from covey.models.sharding import fsdp
from covey.types import Request

_TEXT = "Tom has three red apples and a pear, and he buys two more at the market today."
"""On tokens that it never saw together, a real model in bfloat16 can differ from itself by half."""
_PROMPT_TOKENS, _REPLY_TOKENS = 3, 5
_UNKNOWN_MIXER = "it mixes tokens outside attention, in a way that covey does not know"


def choose(model: Any, tokenizer: Any, packing: Packing, longest: int) -> FastNetwork:
    """The fastest network that matches the model on up to `longest` tokens, not yet packed.

    Raises `Unsupported` if there is none. The model is left able to run, with the same weights.
    """
    with probing("packed tokens"), _trial(model, packing):
        return _choose(model, _sequences(model, tokenizer), packing, longest)


def check_image(model: Any, network: FastNetwork, packing: Packing, tower: Tower) -> None:
    """Raise `Unsupported` unless a network that is not yet packed matches on an image."""
    tokens, span, inputs = probe_prompt(tower)
    with _trial(model, packing), with_towers(model, tower.frozen):
        eager = _needs_eager(network.backbone.trace)
        expected = ExpectedLogits(model, [tokens], packing.dtype, eager=eager, inputs=inputs)
        policy = _bind(model, network)
        hidden_states, [nodes] = policy.hidden_states([tokens], images=[[span]])
        places = [(0, place) for place in range(span.start, len(tokens))]
        if not expected.match(policy.logits(hidden_states[nodes[span.start :]]), places):
            raise Unsupported("its logits differ on a prompt with an image")


@contextmanager
def _trial(model: Any, packing: Packing) -> Iterator[None]:
    ranks = fsdp.trial(model) if packing.sharded else nullcontext()
    with ranks, torch.no_grad(), _nonzero_adapters(model), _same_experts(model):
        yield


def unsupported_reason(model: Any, dtype: torch.dtype, longest: int) -> str | None:
    """Why `choose` will refuse a model, if that shows without its weights. They may be hollow."""
    try:
        with probing("packed tokens"):
            backbone, _ = _traced_backbone(model, dtype, longest, weightless=True)
    except Unsupported as reason:
        return str(reason)
    return _UNKNOWN_MIXER if has_unknown_scan(backbone) else None


def _sequences(model: Any, tokenizer: Any) -> list[Tokens]:
    # A small tokenizer may drop what it does not know.
    vocabulary = len(model.get_input_embeddings().weight)
    tokens = (token % vocabulary for token in (*tokenizer.encode(_TEXT), *PROBE, *PROBE))
    prompt = tuple(islice(tokens, _PROMPT_TOKENS))
    return [(*prompt, *islice(tokens, _REPLY_TOKENS)) for _ in range(2)]


def _traced_backbone(
    model: Any, dtype: torch.dtype, longest: int, *, weightless: bool
) -> tuple[Any, Trace]:
    backbone = text_decoder(model)
    if backbone is model:
        raise Unsupported(f"{type(model).__name__} has no `transformers` decoder inside it")
    for name, module in model.named_modules(prefix="model"):
        if _is_customised(module):
            raise Unsupported(f"its module {name} is replaced or hooked")
    longest = max(longest, _PROMPT_TOKENS + _REPLY_TOKENS)
    traced = trace(backbone, dtype, longest, sharded=weightless)
    if not traced.attention:
        raise Unsupported("it does not call `transformers`' attention interface")
    return backbone, traced


def _choose(model: Any, sequences: list[Tokens], packing: Packing, longest: int) -> FastNetwork:
    backbone, traced = _traced_backbone(model, packing.dtype, longest, weightless=packing.sharded)
    expected = ExpectedLogits(model, sequences, packing.dtype, eager=_needs_eager(traced))

    def probed(candidate: FusedBackbone | ModuleBackbone) -> FastNetwork:
        network = FastNetwork(model, candidate, packing)
        policy = _bind(model, network)
        if not network.is_fused:
            _check_branches(policy, backbone.get_input_embeddings())
        if packing.sharded:
            policy = _bind(model, network)  # After a backward pass, FSDP2 frees the output layer.
        elif not network.is_fused:
            network.state_bytes = state_bytes(policy.decoder)
        _check_tree(policy, expected)
        if packing.routes:
            network.route_shape = _check_routes(policy, backbone, sequences)
            policy = replace(policy, route_shape=network.route_shape)
        if packing.sharded:
            return network
        wants_graphs = packing.kernels.capturable and cuda_graphs.enabled()
        network.graphs = _check_decoding(policy, expected, wants_graphs=wants_graphs)
        return network

    may_fuse = expected.transform is identity and not packing.sharded
    if may_fuse and FusedBackbone.suits(backbone, traced):
        with suppress(Unsupported):
            return probed(FusedBackbone(backbone, traced, packing))
    return probed(ModuleBackbone(backbone, traced, packing, expected.transform))


def _needs_eager(traced: Trace) -> bool:
    """PyTorch's attention, the default, rounds less than the model's own but has no soft cap."""
    return any(spec.softcap for spec in traced.attention)


def _bind(model: Any, network: FastNetwork) -> FastPolicy:
    fsdp.gather_root(model)
    with torch.enable_grad():
        return network.bind(trained_parameters(model))


def _check_branches(policy: FastPolicy, embeddings: Any) -> None:
    """Check that a branch depends on no other. A gradient shows that exactly, in any dtype."""
    inputs = []

    def differentiate(_module: Any, _tokens: Any, embedded: Tensor) -> Tensor:
        inputs.append(embedded.detach().requires_grad_())
        return inputs[-1].clone()

    first, *forks, last = (token % len(embeddings.weight) for token in range(5, 10))
    branches = [(first, fork, last) for fork in sorted(forks)]
    # A policy's copy of a module has the module's hooks.
    with torch.enable_grad(), embeddings.register_forward_hook(differentiate):
        hidden_states, nodes = policy.hidden_states(branches)
        [gradient] = torch.autograd.grad(hidden_states[nodes[1]].float().sin().sum(), inputs[:1])
    sizes = gradient.flatten(0, -2).float().norm(dim=1)
    if not sizes.index_fill(0, nodes[1], 0).max() <= 1e-6 * sizes.max():
        raise Unsupported(_UNKNOWN_MIXER)


def _check_tree(policy: FastPolicy, expected: ExpectedLogits) -> None:
    hidden_states, nodes = policy.hidden_states(expected.sequences)
    logits = policy.logits(hidden_states)[torch.cat(nodes)]
    places = [(index, n) for index, rows in enumerate(nodes) for n in range(len(rows))]
    if not expected.match(logits, places):
        raise Unsupported("its logits differ when sequences are packed")


def _check_routes(policy: FastPolicy, backbone: Any, sequences: list[Tokens]) -> RouteShape:
    """Check that every router can be made to choose any experts, and return the routes' shape."""
    tree = prefix_tree.pack(sequences, backbone.device)
    policy.run(tree, free := Routing())
    routes = free.recorded()
    experts = min(without_adapters(each).num_experts for each in find_experts(backbone).values())
    shifts = torch.arange(len(routes), device=routes.device)[:, None, None] * (experts // 8 or 1)
    others = ((routes + shifts) % experts).to(routes.dtype)
    policy.run(tree, forced := Routing(others))
    # A router that masks the scores of the groups that it rejects gives such experts no weight.
    has_gates = all(
        bool((gates.isfinite() & (gates != 0)).all()) for gates in forced.gates.values()
    )
    if not (has_gates and torch.equal(forced.recorded(), others)):
        raise Unsupported("its routers cannot be made to choose given experts")
    return routes.shape[1], routes.shape[2]


def _check_decoding(policy: FastPolicy, expected: ExpectedLogits, *, wants_graphs: bool) -> bool:
    """Check a prefill, a second turn and decode steps. Returns whether to use CUDA graphs."""
    decoding = policy.decoding(CacheCapacity(running=2, seqs=2, pages=3))
    decoding.assign([NewPage(slot, 0, slot) for slot in (1, 2, 3)])
    prompt = expected.sequences[0][:_PROMPT_TOKENS]
    seqs = [DecodeSequence(Request(prompt, 0, 5, 0), [], slot, 1) for slot in (2, 3)]
    found, places = [], []

    def step(new_prompts: dict[int, Tokens]) -> None:
        logits = decoding.logits(decoding.advance(new_prompts, seqs))
        for seq, row in zip(seqs, logits, strict=True):
            index, length = seq.slot - 2, len(prompt) + seq.length
            found.append(row)
            places.append((index, length - 1))
            seq.cached = seq.length
            seq.tokens.append(expected.sequences[index][length])

    step({1: prompt})
    step({})
    # The first episode's environment adds a token, and its next turn joins the other's decode step.
    first = seqs.pop(0)
    turn = Request(expected.sequences[0][: len(prompt) + 3], 0, 5, 0, shared_prefix_len=len(prompt))
    seqs.append(DecodeSequence(turn, [], first.slot, first.prompt_slot, first.cached))
    step({})
    # The earlier steps have compiled the kernels, which may wait.
    graphs = wants_graphs and _never_waits(lambda: step({}))
    if not expected.match(torch.stack(found), places):
        raise Unsupported("its logits differ when it decodes from covey's KV cache")
    return graphs


def _never_waits(step: Callable[[], None]) -> bool:
    """Whether a step runs without waiting for the GPU or uploading to it, as a graph's must."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    except RuntimeError as error:
        if "synchroniz" not in str(error):
            raise
        return False
    finally:
        torch.cuda.set_sync_debug_mode(before)
    return True


def _is_customised(module: Any) -> bool:
    """Whether a module has a replaced `forward`, or a hook that is the user's."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    hooks = [hook for hook in hooks if not fsdp.is_hook(hook)]
    libraries = {getattr(hook, "__module__", "").partition(".")[0] for hook in hooks}
    return "forward" in vars(module) or bool(libraries - {"transformers"})


def _same_experts(model: Any) -> AbstractContextManager[Any]:
    """Have every router pick the same experts. Rounding can flip a free choice, and the logits."""
    counts = {without_adapters(each).num_experts for each in find_experts(model).values()}

    def spread(scores: Tensor, free: Tensor) -> Tensor:
        if (experts := scores.shape[-1]) not in counts:
            return free
        top_k = free.shape[-1]
        return torch.zeros_like(free) + torch.arange(top_k, device=free.device) * (experts // top_k)

    return ForcedTopK(spread) if counts else nullcontext()


@contextmanager
def _nonzero_adapters(model: Any) -> Iterator[None]:
    """Fill the half of a new adapter that starts at zero, and so would hide any fault in it."""
    adapters = [matrix for name, matrix in trained_parameters(model).items() if ".lora_" in name]
    blank = [(local_shard(m), min(m.shape)) for m in adapters if not local_shard(m).any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for matrix, rank in blank:
            noise = torch.randn(matrix.shape, generator=generator)
            matrix.copy_(noise * 0.05 / rank**0.5)
        yield
    finally:
        for matrix, _ in blank:
            matrix.zero_()
