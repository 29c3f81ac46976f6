"""The start-up probe: choose how to run a model, by comparing it with its plain forward pass.

No list of families is trusted. The fused block is tried first, then the model's own modules. A
candidate must give the plain logits on a prefix tree, in decode steps, and in a second turn.

A short comparison cannot see what happens only far into a sequence, and bfloat16's rounding can
hide a small error. So `tracing.py` and `_check_branches` make exact checks as well.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, logging

from covey.kernels import cuda_graphs, prefix_tree
from covey.kernels.hardware import is_out_of_memory
from covey.kernels.kv_cache import NewPage
from covey.models.experts import find_experts, without_adapters
from covey.models.fast import FastNetwork, FastPolicy
from covey.models.fast.decoder import Unsupported
from covey.models.fast.fused import FusedBackbone
from covey.models.fast.hybrid import state_bytes
from covey.models.fast.modules import ModuleBackbone
from covey.models.fast.projection import Packing, is_plain_linear
from covey.models.fast.routes import RouteShape, Routing
from covey.models.fast.tracing import trace
from covey.models.loading import trained_parameters
from covey.models.logits import Transform, agree, identity, plain_pass
from covey.models.multimodal import text_decoder
from covey.models.network import CacheCapacity, DecodeSequence
from covey.types import Request

_PROMPT = (5, 9, 4)
_REPLIES = ((6, 11, 7, 10, 8), (7, 8, 4, 6, 11))
_SEQUENCES = [(*_PROMPT, *reply) for reply in _REPLIES]


def choose(model: Any, packing: Packing, longest: int) -> FastNetwork:
    """The fastest network that matches the model on up to `longest` tokens, not yet packed.

    Raises `Unsupported` if there is none. The model is left able to run, with the same weights.
    """
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It warns of slow reference code, which only the probe runs.
    try:
        with torch.no_grad(), _eager_attention(model), _nonzero_adapters(model):
            return _choose(model, packing, max(longest, len(_SEQUENCES[0])))
    except Unsupported:
        raise
    except Exception as error:  # A model's code can fail in any way on what it does not expect.
        if is_out_of_memory(error):
            raise
        detail = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise Unsupported(f"it fails on packed tokens ({detail})") from error
    finally:
        logging.set_verbosity(verbosity)


def _choose(model: Any, packing: Packing, longest: int) -> FastNetwork:
    backbone = text_decoder(model)
    if backbone is model:
        raise Unsupported(f"{type(model).__name__} has no `transformers` decoder inside it")
    for name, module in model.named_modules(prefix="model"):
        if _is_customised(module):
            raise Unsupported(f"its module {name} is replaced or hooked")
    traced = trace(backbone, packing.dtype, longest)
    if not traced.attention:
        raise Unsupported("it does not call `transformers`' attention interface")
    expected, transform = _plain_logits(model, backbone)

    def probed(candidate: FusedBackbone | ModuleBackbone) -> FastNetwork:
        network = FastNetwork(model, candidate, packing)
        with torch.enable_grad():
            policy = network.bind(trained_parameters(model))
        if not network.is_fused:
            _check_branches(policy, backbone.get_input_embeddings())
            network.state_bytes = state_bytes(policy.decoder)
        _check_tree(policy, expected)
        if packing.routes:
            network.route_shape = _check_routes(policy, backbone)
            policy = replace(policy, route_shape=network.route_shape)
        wants_graphs = packing.kernels.capturable and cuda_graphs.enabled()
        network.graphs = _check_decoding(policy, expected, wants_graphs=wants_graphs)
        return network

    if transform is identity and FusedBackbone.suits(backbone, traced):
        with suppress(Unsupported):
            return probed(FusedBackbone(backbone, traced, packing))
    return probed(ModuleBackbone(backbone, traced, packing, transform))


def _plain_logits(model: Any, backbone: Any) -> tuple[Tensor, Transform]:
    """The model's logits [sequences, tokens, vocabulary] for `_SEQUENCES`, and its transform."""
    outputs = []
    with backbone.register_forward_hook(lambda _, __, output: outputs.append(output[0])):
        plain = plain_pass(model, _SEQUENCES)
    if plain is None or not is_plain_linear(model.get_output_embeddings()):
        raise Unsupported("its logits are not a plain linear layer's")
    if len(outputs) != 1 or not torch.equal(outputs[0], plain.hidden_states):
        raise Unsupported("it changes the hidden states between its decoder and its output layer")
    return plain.logits, plain.transform


def _check_branches(policy: FastPolicy, embeddings: Any) -> None:
    """Check that a branch depends on no other. A gradient shows that exactly, in any dtype."""
    inputs = []

    def differentiate(_module: Any, _tokens: Any, embedded: Tensor) -> Tensor:
        inputs.append(embedded.detach().requires_grad_())
        return inputs[-1].clone()

    # A policy's copy of a module has the module's hooks.
    with torch.enable_grad(), embeddings.register_forward_hook(differentiate):
        hidden_states, nodes = policy.hidden_states([(5, 6, 9), (5, 7, 9), (5, 8, 9)])
        [gradient] = torch.autograd.grad(hidden_states[nodes[1]].float().sin().sum(), inputs[:1])
    sizes = gradient.flatten(0, -2).float().norm(dim=1)
    if not sizes.index_fill(0, nodes[1], 0).max() <= 1e-6 * sizes.max():
        raise Unsupported("it mixes tokens outside attention, in a way that covey does not know")


def _check_tree(policy: FastPolicy, expected: Tensor) -> None:
    hidden_states, nodes = policy.hidden_states(_SEQUENCES)
    logits = policy.logits(hidden_states)[torch.stack(nodes)]
    if not agree(logits, expected, policy.decoder.output.dtype):
        raise Unsupported("its logits differ when sequences are packed")


def _check_routes(policy: FastPolicy, backbone: Any) -> RouteShape:
    """Check that every router can be made to choose any experts, and return the routes' shape."""
    tree = prefix_tree.pack(_SEQUENCES, backbone.device)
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


def _check_decoding(policy: FastPolicy, expected: Tensor, *, wants_graphs: bool) -> bool:
    """Check a prefill, a second turn and decode steps. Returns whether to use CUDA graphs."""
    decoding = policy.decoding(CacheCapacity(running=2, seqs=2, pages=3))
    decoding.assign([NewPage(slot, 0, slot) for slot in (1, 2, 3)])
    seqs = [DecodeSequence(Request(_PROMPT, 0, 5, 0), [], slot, 1) for slot in (2, 3)]
    found, wanted = [], []

    def step(new_prompts: dict[int, tuple[int, ...]]) -> None:
        logits = decoding.logits(decoding.advance(new_prompts, seqs))
        for seq, row in zip(seqs, logits, strict=True):
            found.append(row)
            wanted.append(expected[seq.slot - 2, len(_PROMPT) + seq.length - 1])
            seq.cached = seq.length
            seq.tokens.append(_REPLIES[seq.slot - 2][seq.length])

    step({1: _PROMPT})
    step({})
    # The first episode's environment adds a token, and its next turn joins the other's decode step.
    first = seqs.pop(0)
    turn = Request(_SEQUENCES[0][: len(_PROMPT) + 3], 0, 5, 0, shared_prefix_len=len(_PROMPT))
    seqs.append(DecodeSequence(turn, [], first.slot, first.prompt_slot, first.cached))
    step({})
    # The earlier steps have compiled the kernels, which may wait.
    graphs = wants_graphs and _never_waits(lambda: step({}))
    if not agree(torch.stack(found), torch.stack(wanted), policy.decoder.output.dtype):
        raise Unsupported("its logits differ when it decodes from covey's KV cache")
    return graphs


def _never_waits(step: Callable[[], None]) -> bool:
    """Whether a step runs without waiting for the GPU or uploading to it, as a graph's must."""
    before = torch.cuda.get_sync_debug_mode()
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
    """Whether a module has a replaced `forward`, or a hook that is not `transformers`' own."""
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    libraries = {getattr(hook, "__module__", "").partition(".")[0] for hook in hooks}
    return "forward" in vars(module) or bool(libraries - {"transformers"})


@contextmanager
def _eager_attention(model: Any) -> Iterator[None]:
    """Run the model's own attention code. PyTorch's, the default, leaves out a soft cap."""
    configs = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation_internal = "eager"
        yield
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation_internal = name


@contextmanager
def _nonzero_adapters(model: Any) -> Iterator[None]:
    """Fill the half of a new adapter that starts at zero, and so would hide any fault in it."""
    trained = trained_parameters(model).items()
    blank = [matrix for name, matrix in trained if ".lora_" in name and not matrix.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for matrix in blank:
            noise = torch.randn(matrix.shape, generator=generator)
            matrix.copy_(noise * 0.05 / min(matrix.shape) ** 0.5)
        yield
    finally:
        for matrix in blank:
            matrix.zero_()
