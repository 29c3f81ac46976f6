"""Find a multimodal model's text decoder, and leave out its frozen towers.

A tower is a part that text never reaches, such as a vision or audio encoder or its projector. The
model keeps its checkpoint's class, so that every trained weight keeps its name. Only the towers'
weights go. An export reads them from the checkpoint again, and so does `fast/tower.py` for images.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from covey.errors import InputError
from covey.kernels.hardware import is_out_of_memory
from covey.models.lora import unwrap
from covey.runtime.plugins import explain


def text_decoder(model: Any) -> Any:
    """The text backbone: the module from `input_ids` and `position_ids` to `last_hidden_state`.

    It is the innermost `transformers` model that holds the token embeddings, whatever a plain or
    multimodal class calls it. A model with no such part is returned whole.
    """
    model = unwrap(model)
    if not isinstance(model, PreTrainedModel):
        return model
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:
        return model
    holders = (
        module
        for module in model.modules()
        if isinstance(module, PreTrainedModel) and embeddings in module.modules()
    )
    return min(holders, key=lambda holder: len(list(holder.modules())), default=model)


def name_in(model: Any, module: Any) -> str:
    """A module's dotted name within a model."""
    return str(next(name for name, each in model.named_modules() if each is module))


def find_towers(model: Any) -> list[str]:
    """The names of a multimodal model's towers, also of removed ones. A text model has none."""
    beside = _beside_decoder(model := unwrap(model))
    # Gemma 3n, for one, embeds some of its token ids with a module of its vision part.
    called = _called_before(text_decoder(model), model, beside.values())
    return [name for name, module in beside.items() if module not in called]


def trained_towers(model: Any) -> list[str]:
    """The names of the towers that `lora.targets` gave adapters. These stay in the model."""
    adapted = [
        name
        for name, module in _beside_decoder(unwrap(model)).items()
        if any("lora_" in key and p.requires_grad for key, p in module.named_parameters())
    ]
    return [name for name in find_towers(model) if name in adapted] if adapted else []


def _beside_decoder(model: Any) -> dict[str, nn.Module]:
    """By name, a multimodal model's parts with weights, other than its decoder and output layer."""
    if not isinstance(model, PreTrainedModel) or model.config.get_text_config() is model.config:
        return {}
    decoder = text_decoder(model)
    output = model.get_output_embeddings()
    beside = {}
    for name, parent in model.named_modules():
        if parent is not decoder and decoder in parent.modules():
            for key, child in parent.named_children():
                is_text = key == "lm_head" or {decoder, output} & set(child.modules())
                if not is_text and (isinstance(child, RemovedTower) or list(child.parameters())):
                    beside[f"{name}.{key}".lstrip(".")] = child
    return beside


def remove_towers(model: Any, towers: Iterable[str]) -> None:
    """Free the towers' weights, and refuse a model that cannot run without them."""
    model, stand_ins = unwrap(model), [RemovedTower(name) for name in towers]
    for stand_in in stand_ins:
        model.set_submodule(stand_in.name, stand_in)
    if stand_ins:
        _called_before(text_decoder(model), model, stand_ins)


@contextmanager
def with_towers(model: Any, towers: Mapping[str, nn.Module]) -> Iterator[None]:
    """Within this block, the model has these towers in place of their stand-ins."""
    stand_ins = {name: model.get_submodule(name) for name in towers}
    try:
        for name, tower in towers.items():
            model.set_submodule(name, tower)
        yield
    finally:
        for name, stand_in in stand_ins.items():
            model.set_submodule(name, stand_in)


def cannot_take_images(model: Any, reason: str) -> InputError:
    return InputError(
        f"model: covey cannot give images to a {type(model).__name__}, since {reason}. Use a model "
        "such as SmolVLM or Qwen3-VL, or leave the images out."
    )


def removed_towers(model: Any) -> list[str]:
    """The names of the towers that are gone. Unlike `find_towers`, this runs nothing."""
    return [module.name for module in model.modules() if isinstance(module, RemovedTower)]


def text_only_name(name: str) -> str:
    """The name that a multimodal class's tensor has in the text-only class of its family."""
    return re.sub(r"(?<![^.])language_model\.", "", name, count=1)


class RemovedTower(nn.Module):
    """Stands in for a tower. A model that needs the tower might skip a None unnoticed."""

    _empty: torch.Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self.register_buffer("_empty", torch.empty(0), persistent=False)

    @property
    def device(self) -> torch.device:
        """Qwen2-Audio asks for it, even if there is no audio."""
        return self._empty.device

    def forward(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise InputError(
            f"model: it needs its {self.name} for text, and covey runs text without it."
        )


class _DecoderReached(Exception):
    """Ends a forward pass early."""


def _called_before(decoder: Any, model: Any, modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Which of `modules` a forward pass on text calls before it reaches the decoder.

    The decoder itself is not run: it may be large, and its kernels may need another device.
    """
    called: set[nn.Module] = set()
    if not (modules := list(modules)):
        return called

    def stop(*_: Any) -> NoReturn:
        raise _DecoderReached

    with ExitStack() as hooks, torch.no_grad(), suppress(_DecoderReached):
        hooks.enter_context(decoder.register_forward_pre_hook(stop))
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda m, _: called.add(m)))
        try:
            model(input_ids=torch.tensor([[5, 9]], device=decoder.device), use_cache=False)
        except (AttributeError, RuntimeError, TypeError, ValueError) as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"model: a {type(model).__name__} does not run on text alone.\n{explain(error)}"
            ) from None
    return called
