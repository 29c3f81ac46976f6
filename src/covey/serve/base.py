"""The frozen model that all clients share, and how an adapter of any shape runs on it.

The engine is built with a blank adapter of rank 1 on every inner linear layer. A client's tensors
stand in for as much of that as they cover.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
from peft.tuners import lora as peft_lora
from torch import Tensor

from covey.config.serve import ServeSettings
from covey.config.settings import LoraSettings
from covey.engine.assembly import Engine
from covey.errors import InputError
from covey.kernels import reference
from covey.models.fast import FastPolicy
from covey.models.general import GeneralNetwork
from covey.models.loading import trained_parameters
from covey.models.lora import seeded, unwrap
from covey.models.network import Network, Policy
from covey.models.source import inspect_model
from covey.serve.adapter import Adapter, Shape, down_name, up_name

_TOKENS_IF_UNLIMITED = 32_768
_OUTPUT_SCALE = "output scale"


class Base:
    def __init__(self, settings: ServeSettings) -> None:
        source = self.source = inspect_model(settings.model, None, (), settings.trust_remote_code)
        self.name = (source.name, *source.adapters)[-1]
        self._names = {self.name, settings.model, *settings.aliases}
        self._alpha = settings.lora.alpha
        limits = [limit for limit in (settings.limits.tokens, source.context) if limit]
        self.longest = min(limits, default=_TOKENS_IF_UNLIMITED)
        self.engine = Engine(
            source,
            LoraSettings(rank=1),
            longest=self.longest,
            device=settings.device,
            dtype=settings.dtype,
            precision=settings.sampler.precision,
            quantize=settings.quantize,
        )
        model = unwrap(self.engine.model)
        self.vocabulary = int(source.config.get_text_config().vocab_size)
        self._blank = {name: torch.zeros_like(p) for name, p in trained_parameters(model).items()}
        output = model.get_output_embeddings()
        self._layers = {
            name: module
            for name, module in model.named_modules()
            if type(module) is not peft_lora.ParamWrapper
            and isinstance(module, peft_lora.LoraLayer)
        }
        self._output = next((name for name, m in model.named_modules() if m is output), "")
        if isinstance(output, torch.nn.Linear):
            self._layers[self._output] = output
            if isinstance(self.engine.network, GeneralNetwork):
                self._hook_output(self.engine.network, output)

    def require(self, name: str | None) -> None:
        """That a client means this model, if it names one."""
        try:
            known = name is None or name in self._names or Path(name).samefile(self.name)
        except (OSError, ValueError):
            known = False
        if not known:
            raise InputError(
                f"This server has {self.name}, not {name}. To serve it under that name too, start "
                f"the server with aliases={name}."
            )

    def new_adapter(self, rank: int, seed: int, *, attn: bool, mlp: bool, unembed: bool) -> Adapter:
        """With the seed of a built-in run, it starts as that run's adapter does."""
        parameters = {}
        with seeded(seed, 0):
            for name, layer in self._layers.items():
                inner = attn if "attn" in name or "attention" in name else mlp
                if unembed if name == self._output else inner:
                    # PEFT builds both matrices, and then draws the first again.
                    down = torch.nn.Linear(layer.in_features, rank, bias=False)
                    up = torch.nn.Linear(rank, layer.out_features, bias=False)
                    down.reset_parameters()
                    parameters[down_name(name)] = down.weight.detach()
                    parameters[up_name(name)] = torch.zeros_like(up.weight)
        if not parameters:
            raise InputError("train_attn, train_mlp and train_unembed leave no layer to adapt.")
        return Adapter(Shape(rank, self._alpha or rank, attn, mlp, unembed), parameters)

    def network(self, shape: Shape | None) -> Network:
        """For adapters of this shape, or for none."""
        scale = shape.alpha / shape.rank if shape else 1.0
        return cast(Network, _AdaptedNetwork(self.engine.network, self._blank, self._output, scale))

    def _hook_output(self, network: GeneralNetwork, layer: torch.nn.Linear) -> None:
        """The general path swaps a policy's tensors into its slots, so the output gets some."""
        down, up = down_name(self._output), up_name(self._output)
        sizes = {down: (1, layer.in_features), up: (layer.out_features, 1), _OUTPUT_SCALE: ()}
        held = {name: layer.weight.new_zeros(size) for name, size in sizes.items()}
        self._blank |= held
        network.slots += [(held, name, name) for name in held]
        layer.register_forward_hook(
            lambda _, inputs, y: y + (inputs[0] @ held[down].T * held[_OUTPUT_SCALE]) @ held[up].T
        )


@dataclass(frozen=True)
class _AdaptedNetwork:
    shared: Network
    blank: Mapping[str, Tensor]
    output: str
    scale: float

    def __getattr__(self, name: str) -> Any:
        return getattr(self.shared, name)

    def bind(self, tensors: Mapping[str, Tensor], **options: Any) -> Policy:
        down, up = down_name(self.output), up_name(self.output)
        given = dict(tensors)
        for name, tensor in tensors.items():
            if self.scale != 1 and ".lora_B." in name and name != up:
                given[name] = reference.scaled(tensor, self.scale)
        if _OUTPUT_SCALE in self.blank:
            given[_OUTPUT_SCALE] = self.blank[_OUTPUT_SCALE] + self.scale
        policy = self.shared.bind({**self.blank, **given}, **options)
        if not (isinstance(policy, FastPolicy) and up in tensors):
            return policy
        own = reference.LoraWeights(tensors[down], tensors[up], self.scale, 0)
        output = policy.decoder.output.with_lora([own])
        return replace(policy, decoder=replace(policy.decoder, output=output))
