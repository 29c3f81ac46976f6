"""The fast path: any `transformers` decoder, on covey's attention, KV cache and linear layers.

- `decoder.py` says what a forward pass must do. `modules.py` does it with the model's own modules,
  and `fused.py` with one fused block, for Llama-like models.
- `hybrid.py` runs the layers that mix tokens outside attention.
- `experts.py` runs a mixture of experts, and `routes.py` records and replays its routing.
- `decoding.py` is prefill and decode.
- `tower.py` turns an image into features, `vision.py` caches them, and `images.py` places them.
- `probe.py` chooses at start-up, by comparing each with the model's plain forward pass, which
  `expected.py` runs. `image_probe.py` does so for images.
"""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from covey.images import keyed
from covey.kernels import hardware, prefix_tree
from covey.kernels.prefix_tree import Bundle, PrefixTree, Tokens
from covey.kernels.state_cache import TreeRecurrence
from covey.models.fast.decoder import Decoder, ForwardContext
from covey.models.fast.decoding import FastDecoding
from covey.models.fast.fused import FusedBackbone
from covey.models.fast.images import DecoderInputs, ImageEncoder, tree_inputs
from covey.models.fast.modules import ModuleBackbone
from covey.models.fast.projection import Packing, Projection, base_layer
from covey.models.fast.routes import RouteShape, Routing, pack_with_routes
from covey.models.fast.vision import Vision
from covey.models.network import CacheCapacity, Images, Routes


class FastNetwork:
    """The fast path's `Network`. `probe.choose` builds it."""

    lock: AbstractContextManager[Any] = nullcontext()

    def __init__(
        self, model: Any, backbone: FusedBackbone | ModuleBackbone, packing: Packing
    ) -> None:
        self.kernels = packing.kernels
        self.backbone = backbone
        self.is_fused = isinstance(backbone, FusedBackbone)
        self.graphs = False
        """Whether decode steps are CUDA graphs."""
        self.route_shape: RouteShape | None = None
        """Set if the network records and replays routes."""
        self.state_bytes = 0
        """The size of one sequence's recurrent states, in a hybrid model."""
        self.vision: Vision | None = None
        """Set once the probe has chosen this network."""
        self._is_sharded = packing.sharded
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        output = model.get_output_embeddings()
        weights = [weight for _, weight in model.named_parameters(remove_duplicate=False)]
        is_tied = sum(weight is base_layer(output).weight for weight in weights) > 1
        self._output = Projection([output], replace(packing, keep_originals=is_tied))

    @property
    def has_routes(self) -> bool:
        return self.route_shape is not None

    def pack(self) -> None:
        """Hand the frozen weights to the kernels. The `transformers` model may no longer run."""
        for parameter in self._names:
            # One view into the mapped weights file would keep all of it resident.
            is_mapped = parameter.is_cpu and not parameter.untyped_storage().resizable()
            if is_mapped and not parameter.requires_grad and parameter.is_floating_point():
                parameter.data = parameter.data.clone()
        self.backbone.pack()
        self._output.pack()

    def load_tower(self) -> None:
        assert self.vision is not None
        self.vision.load()

    def refresh(self) -> None:
        self.backbone.pack()

    def bind(self, tensors: Mapping[str, Tensor], *, int8: bool = False) -> "FastPolicy":
        def lookup(parameter: Tensor) -> Tensor:
            if self._is_sharded or not parameter.requires_grad:
                return parameter  # `ShardedPolicy` puts its tensors in the model itself.
            return tensors[self._names[parameter]]

        decoder = self.backbone.bind(lookup, self._output.bind(lookup, int8), int8=int8)
        encoder = self.vision.bind(lookup) if self.vision else None
        return FastPolicy(decoder, self.graphs, self.route_shape, encoder)

    def split(self, bundles: Sequence[Bundle], *, limit: int, enough: int) -> list[list[int]]:
        return prefix_tree.split(bundles, limit=limit, enough=enough)

    def count_tokens(self, sequences: Sequence[Tokens]) -> int:
        return prefix_tree.count_nodes(sequences)


@dataclass(frozen=True)
class FastPolicy:
    """The fast path's `Policy`: a `Decoder` that runs on prefix trees."""

    decoder: Decoder
    graphs: bool = False
    route_shape: RouteShape | None = None
    encoder: ImageEncoder | None = None

    def hidden_states(
        self,
        sequences: Sequence[Tokens],
        *,
        recompute: bool = False,
        routes: Routes = (),
        images: Images = (),
    ) -> tuple[Tensor, list[Tensor]]:
        device = self.decoder.device
        hardware.make_current(device)
        keys = list(map(keyed, sequences, images)) if images else sequences
        if routes:
            tree, routing = pack_with_routes(keys, routes, self.route_shape, device)
        else:
            tree, routing = prefix_tree.pack(keys, device), None
        inputs = None
        if images:
            assert self.encoder is not None
            inputs = tree_inputs(self.encoder, tree, sequences, images)
        return self.run(tree, routing, inputs, recompute=recompute), tree.nodes

    def run(
        self,
        tree: PrefixTree,
        routing: Routing | None,
        inputs: DecoderInputs | None = None,
        *,
        recompute: bool = False,
    ) -> Tensor:
        """The last hidden states [T, hidden] of a prefix tree's nodes. Images need `inputs`."""
        decoder = self.decoder
        tokens, positions, images, two_way = inputs or DecoderInputs(tree.tokens, tree.positions)
        tree = replace(tree, two_way=two_way)

        def attend(layer: int, qkv: Tensor, sinks: Tensor | None = None) -> Tensor:
            return decoder.kernels.attend(qkv, tree, decoder.attention[layer], sinks)

        context = ForwardContext(attend, TreeRecurrence(decoder.kernels, tree), routing, images)
        return decoder(tokens, positions, context, recompute=recompute)

    def logits(self, hidden_states: Tensor) -> Tensor:
        return self.decoder.logits(hidden_states)

    def decoding(self, capacity: CacheCapacity) -> FastDecoding:
        return FastDecoding(
            self.decoder, capacity, self.encoder, graphs=self.graphs, route_shape=self.route_shape
        )

    def weights(self) -> list[Tensor]:
        return [*self.decoder.weights(), *(self.encoder.weights() if self.encoder else ())]
