"""What the fast path needs of a forward pass. `fused.py` and `modules.py` each have one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from transformers import logging

from covey.errors import CollectiveError
from covey.kernels.attention import Attend, AttentionSpec
from covey.kernels.hardware import is_out_of_memory
from covey.kernels.kv_cache import KVCache
from covey.kernels.linear import Linear
from covey.kernels.reference import Kernels
from covey.kernels.state_cache import Recurrence
from covey.models.fast.routes import Routing

DecodeStep = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A whole decode step: tokens [B], positions [B] and `DecodeRow`s to hidden states [B, hidden]."""


class Unsupported(Exception):
    """The model cannot run this way. The message is the reason, for the start-up summary."""


@contextmanager
def probing(what: str) -> Iterator[None]:
    """Keep `transformers` quiet, and turn a failure of the model's code into `Unsupported`."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # It warns of slow reference code, which only the probe runs.
    try:
        yield
    except (Unsupported, CollectiveError):
        raise
    except Exception as error:  # A model's code can fail in any way on what it does not expect.
        if is_out_of_memory(error):
            raise
        detail = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise Unsupported(f"it fails on {what} ({detail})") from error
    finally:
        logging.set_verbosity(verbosity)


@dataclass(frozen=True)
class ImageRows:
    """The rows of a pass that stand for parts of images."""

    rows: Tensor
    """[n], ascending."""
    features: Tensor
    """[levels, n, hidden]. Level 0 replaces the rows' embeddings. Any others are Qwen3-VL's
    DeepStack features, which are added to the outputs of the first layers."""

    def merge(self, embeddings: Tensor) -> Tensor:
        """The embeddings [T, hidden], with the images' features in their rows."""
        return embeddings.index_copy(0, self.rows, self.features[0].to(embeddings.dtype))

    def deepstack(self, tokens: int) -> dict[str, Any]:
        """The arguments by which a `transformers` decoder takes the levels after the first."""
        if len(self.features) == 1:
            return {}
        mask = self.rows.new_zeros(1, tokens, dtype=torch.bool).index_fill_(1, self.rows, True)
        return {"visual_pos_masks": mask, "deepstack_visual_embeds": list(self.features[1:])}


@dataclass(frozen=True)
class ForwardContext:
    """What differs between a training pass, a prefill and a decode step."""

    attend: Attend
    recurrence: Recurrence
    """The convolutions and scans of a hybrid model."""
    routing: Routing | None = None
    """Under router replay, the experts to choose, and where to record those chosen."""
    images: ImageRows | None = None


class Decoder(Protocol):
    """A model's forward pass over packed tokens, with one policy's tensors bound to it."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    """`covey serve` replaces `output`, to add a client's adapter."""

    @property
    def attention(self) -> Sequence[AttentionSpec]:
        """The attention layers, in the order of the indices that `Attend` takes."""

    @property
    def kernels(self) -> Kernels: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def hidden_size(self) -> int: ...

    @property
    def output(self) -> Linear:
        """The output layer."""

    def __call__(
        self, tokens: Tensor, positions: Tensor, context: ForwardContext, *, recompute: bool = False
    ) -> Tensor:
        """Map tokens [T] at positions [T] to the last hidden states [T, hidden].

        Multimodal positions are [3, T]. `recompute` turns on activation checkpointing.
        """

    def logits(self, hidden_states: Tensor) -> Tensor:
        """The output layer, and whatever the model applies after it, such as a soft cap."""

    def weights(self) -> list[Tensor]:
        """Every tensor that is computed from trained weights, in a fixed order."""

    def fuse(self, cache: KVCache) -> DecodeStep | None:
        """A decode step as one kernel call, if there is such a kernel for this decoder."""
