"""Load and run a model's vision tower, which turns an image into rows of features.

A frozen tower is no part of the model that is trained, split and saved. It is read from the
checkpoint into a copy of the model that has no text decoder. A tower that `lora.targets` names
stays in the trained model, and the copy shares it.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.modeling_layers import GradientCheckpointingLayer

from covey.images import Image
from covey.kernels import prefix_tree
from covey.kernels.attention import AttentionSpec
from covey.kernels.native import NativeKernels
from covey.kernels.prefix_tree import PrefixTree
from covey.models.fast.binding import Binding, Pass, run_as, running
from covey.models.fast.decoder import Unsupported
from covey.models.fast.images import ImageGrid
from covey.models.fast.overrides import linear_overrides
from covey.models.fast.projection import Lookup, Packing
from covey.models.fast.tracing import Trace
from covey.models.multimodal import find_towers, name_in, text_decoder
from covey.models.source import ModelSource
from covey.models.start import open_start

_NAME = "covey_tower"
_NO_CONTEXT: Any = None
"""A tower has no KV cache and no recurrent state."""


class Tower:
    """A model's vision tower and projector, with the processor that prepares their images."""

    def __init__(
        self, source: ModelSource, model: Any, trained: Sequence[str], packing: Packing
    ) -> None:
        """Take the `trained` towers from `model`, and read the others from the checkpoint."""
        self._processor = source.processor
        self._packing = packing = Packing(packing.kernels, packing.dtype)
        self.device = text_decoder(model).device
        start = open_start(source, packing.dtype)
        self.model = start.model
        """The model's own class, around the towers and a `DecoderStub`."""
        self.frozen: dict[str, nn.Module] = {}
        for name in find_towers(self.model):
            if name in trained:
                self.model.set_submodule(name, model.get_submodule(name))
                continue
            self.frozen[name] = tower = self.model.get_submodule(name)
            keys = tower.state_dict().keys()
            weights = {key: start.read(f"{name}.{key}").to(self.device, copy=True) for key in keys}
            tower.load_state_dict(weights, assign=True)
            tower.requires_grad_(False).to(self.device)
        decoder = text_decoder(self.model)
        path = name_in(self.model, decoder)
        self.decoder = DecoderStub(decoder.config, packing.dtype)
        self.model.set_submodule(path, self.decoder)
        self.model.set_output_embeddings(nn.Identity())
        self._owner = self.model.get_submodule(path.rpartition(".")[0])
        if not (hasattr(self._owner, "get_image_features") and (self.frozen or trained)):
            raise Unsupported("it has no vision tower with a `get_image_features`")
        self.placeholder: int = self.model.config.image_token_id
        self.has_grids = hasattr(self._owner, "get_rope_index")
        self.is_two_way = False
        """`check_decoder_inputs` sets it, from the model's attention masks."""
        linears = [[layer] for tower in self.frozen.values() for layer in _block_linears(tower)]
        self._overrides = linear_overrides(self._owner, Trace(projections=linears), packing)

    def prepare(self, image: Image, before: str = "", after: str = "") -> dict[str, Tensor]:
        """The model's arguments, on the CPU, for an image between two texts."""
        text = before + self._processor.image_token + after
        inputs = self._processor(text=[text], images=[[image.open()]], return_tensors="pt")
        return {
            name: value.to(self._packing.dtype) if value.is_floating_point() else value
            for name, value in inputs.items()
            if name != "attention_mask"
        }

    def grid(self, prepared: Mapping[str, Tensor]) -> ImageGrid:
        """The multimodal positions of an image, from what `prepare` returned for it."""
        positions, _ = _call(self._owner.get_rope_index, prepared)
        positions = positions[:, prepared["input_ids"] == self.placeholder]
        positions = positions - positions.min()
        return ImageGrid(positions, int(positions.max()) + 1 - positions.shape[1])

    def pack(self) -> None:
        """Hand the frozen weights to the kernels. The `transformers` tower may no longer run."""
        for override in self._overrides.values():
            override.pack()

    def bind(self, lookup: Lookup) -> "BoundTower":
        """The tower with one policy's tensors."""
        attention, packing = self.model.config.vision_config._attn_implementation, self._packing
        if attention == "sdpa" and isinstance(packing.kernels, NativeKernels):
            attention = _NAME
        binding = Binding(lookup, packing.dtype, self._overrides, attention)
        return BoundTower(binding.module(self._owner), binding.weights, packing, self.device)


@dataclass(frozen=True)
class BoundTower:
    modules: Any
    weights: Sequence[Tensor]
    """What the copy computed from trained weights."""
    packing: Packing
    device: torch.device

    def __call__(self, prepared: Mapping[str, Tensor]) -> Tensor:
        """One image's features [levels, placeholders, hidden], as in `ImageRows.features`.

        Images are never batched, since the rounding would then depend on the other images.
        """
        inputs = {name: value.to(self.device) for name, value in prepared.items()}
        # The memory budget knows nothing of a tower's activations, so few of them are kept.
        recompute = torch.is_grad_enabled()
        with run_as(Pass(_NO_CONTEXT, self.packing.kernels, recompute)):
            output = _call(self.modules.get_image_features, inputs)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        rows = [torch.cat([part.reshape(-1, part.shape[-1]) for part in each]) for each in levels]
        return torch.stack(rows).to(self.packing.dtype)


class DecoderCall(Exception):
    """Ends a forward pass at a `DecoderStub`, with the arguments that the decoder would get."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments


class DecoderStub(nn.Module):
    """Stands in for a text decoder, without its weights. Its embeddings are made up."""

    def __init__(self, config: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.config, self.dtype = config, dtype

    def get_input_embeddings(self) -> Callable[[Tensor], Tensor]:
        return self.embed

    def embed(self, tokens: Tensor) -> Tensor:
        columns = torch.arange(self.config.hidden_size, device=tokens.device)
        return (tokens[..., None] + columns).sin().to(self.dtype)

    def forward(self, **arguments: Any) -> NoReturn:
        raise DecoderCall(arguments)


def _call(function: Callable[..., Any], inputs: Mapping[str, Tensor]) -> Any:
    """Call one of a model's methods with those of the processor's outputs that it names."""
    names = inspect.signature(function).parameters
    return function(**{name: value for name, value in inputs.items() if name in names})


def _block_linears(tower: nn.Module) -> list[nn.Module]:
    """The linear layers of a tower's repeated blocks, which do nearly all of its arithmetic."""
    blocks = (each for each in tower.modules() if isinstance(each, GradientCheckpointingLayer))
    return [layer for block in blocks for layer in block.modules() if type(layer) is nn.Linear]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """A tower's attention in C, which is faster than PyTorch's. See `modules._attention`."""
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if attention_mask is not None or is_causal or not query.shape == key.shape == value.shape:
        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    tiles, heads, patches, head_dim = query.shape
    spec = AttentionSpec(heads, heads, head_dim, options.get("scaling") or head_dim**-0.5)
    qkv = torch.cat([part.transpose(1, 2) for part in (query, key, value)], dim=2).flatten(0, 1)
    mixed = running.current.kernels.attend(qkv, _two_way_tree(tiles, patches), spec)
    return mixed.view(tiles, patches, heads, head_dim), None


@lru_cache(maxsize=16)
def _two_way_tree(tiles: int, patches: int) -> PrefixTree:
    """A tree in which each patch sees all those of its own tile."""
    tree = prefix_tree.pack([(tile,) * patches for tile in range(tiles)], torch.device("cpu"))
    return replace(tree, two_way=[range(n * patches, (n + 1) * patches) for n in range(tiles)])


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
