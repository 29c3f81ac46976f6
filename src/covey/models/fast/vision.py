"""A network's images: its tower, loaded at the first image, and a cache of the tower's results.

Sampler, learner and reference share a frozen tower's features, so it runs once for each image. A
trained tower's belong to one policy, and are computed in each pass that reads them.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from covey.errors import InputError
from covey.images import Image
from covey.kernels import hardware
from covey.kernels.transfers import upload
from covey.models.fast.decoder import Unsupported, probing
from covey.models.fast.image_probe import check_decoder_inputs
from covey.models.fast.images import ImageGrid
from covey.models.fast.projection import Lookup, Packing
from covey.models.fast.tower import BoundTower, Tower
from covey.models.multimodal import cannot_take_images, trained_towers
from covey.models.source import ModelSource

_MAX_CACHE_BYTES = 8 * 2**30
_CACHE_SHARE = 1 / 16
"""Of the main memory that is free when the tower loads."""
_MAX_GRIDS = 4096


class Vision:
    """The part of a network that reads images. A run on text alone never loads its tower."""

    def __init__(self, source: ModelSource, model: Any, packing: Packing) -> None:
        self._trained = [] if packing.sharded else trained_towers(model)
        self.is_trained = bool(self._trained)
        self._source, self._model, self._packing = source, model, packing
        self._lock = threading.RLock()  # The sampler and the learner may each have a thread.
        self._tower: Tower | None = None
        self._frozen: BoundTower
        self._refusal: InputError | None = None
        self._cache: OrderedDict[str, Tensor] = OrderedDict()
        """By digest, a frozen tower's features on the CPU. The least recently used come first."""
        self._room = 0
        self._grids: OrderedDict[str, ImageGrid] = OrderedDict()
        self._last_prepared: tuple[str, dict[str, Tensor]] = ("", {})

    def load(self, probe: Callable[[Tower], None] = lambda _: None) -> Tower:
        """The tower, which the first call loads and checks. `probe` is a further check."""
        with self._lock:
            if self._refusal:
                raise self._refusal
            if self._tower is None:
                with hardware.needed_for("loading the vision tower"), torch.no_grad():
                    self._load(probe)
            assert self._tower is not None
            return self._tower

    def _load(self, probe: Callable[[Tower], None]) -> None:
        _ = self._source.processor  # If there is none, its error says what to do.
        free = hardware.free_memory(torch.device("cpu"))
        self._room = min(_MAX_CACHE_BYTES, int(free * _CACHE_SHARE))
        try:
            with probing("an image"):
                self._tower = tower = Tower(self._source, self._model, self._trained, self._packing)
                self._frozen = tower.bind(Tensor.detach)
                check_decoder_inputs(tower, self.bind(Tensor.detach))
                probe(tower)
            tower.pack()
            self._frozen = tower.bind(Tensor.detach)
        except BaseException as error:
            self._tower = None
            if isinstance(error, Unsupported):
                self._refusal = cannot_take_images(self._model, str(error))
                raise self._refusal from None
            raise

    def bind(self, lookup: Lookup) -> "PolicyVision":
        return PolicyVision(self, self.load().bind(lookup) if self.is_trained else None)

    def prepare(self, image: Image) -> dict[str, Tensor]:
        """`Tower.prepare`. The last result is kept, since an image's grid follows its features."""
        with self._lock:
            if self._last_prepared[0] != image.digest:
                self._last_prepared = image.digest, self.load().prepare(image)
            return self._last_prepared[1]

    def grid(self, image: Image) -> ImageGrid:
        with self._lock:
            grid = self._grids.pop(image.digest, None) or self.load().grid(self.prepare(image))
            self._grids[image.digest] = grid
            if len(self._grids) > _MAX_GRIDS:
                self._grids.popitem(last=False)
            return grid

    def frozen_features(self, image: Image) -> Tensor:
        with self._lock, torch.no_grad():
            tower = self.load()
            if image.digest in self._cache:
                self._cache.move_to_end(image.digest)
                return upload(self._cache[image.digest], tower.device)
            features = self._frozen(self.prepare(image))
            if tower.has_grids:
                self.grid(image)
            self._cache[image.digest] = features.cpu()
            self._room -= features.nbytes
            while self._room < 0 and len(self._cache) > 1:
                self._room += self._cache.popitem(last=False)[1].nbytes
            return features


@dataclass(frozen=True)
class PolicyVision:
    """One policy's `ImageEncoder`."""

    shared: Vision
    trained: BoundTower | None

    @property
    def placeholder(self) -> int:
        return self.shared.load().placeholder

    @property
    def has_grids(self) -> bool:
        return self.shared.load().has_grids

    @property
    def is_two_way(self) -> bool:
        return self.shared.load().is_two_way

    def grid(self, image: Image) -> ImageGrid:
        return self.shared.grid(image)

    def features(self, image: Image) -> Tensor:
        if self.trained:
            return self.trained(self.shared.prepare(image))
        return self.shared.frozen_features(image)

    def weights(self) -> Sequence[Tensor]:
        return self.trained.weights if self.trained else ()
