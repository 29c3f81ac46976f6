"""Inspect a model before its weights load: its config, tokenizer, processor and identity.

A model is a hub id, a folder, or a module that the user built in Python.
"""

import copy
import json
import logging
import re
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MULTIMODAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMultimodalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from covey.errors import InputError
from covey.models import hub, identity
from covey.models.identity import Identity, labelled
from covey.models.processor import load_processor, saved_files
from covey.runtime import plugins


@dataclass(frozen=True)
class ModelSource:
    """Where a model comes from, and all that is known of it before its weights load."""

    name: str
    """A hub id or an absolute folder. For a model built in Python, `<class digest>`."""
    adapters: tuple[str, ...]
    """The saved adapters to merge into the model, in order."""
    config: Any
    tokenizer: Any
    end_tokens: frozenset[int]
    module: Any = None
    """The model itself, if it was built in Python."""
    trust_remote_code: bool = False
    commits: Mapping[str, str | None] = field(default_factory=dict)
    """By name, the commit of the model and of each adapter that is on the hub."""
    quantize_experts: bool = True
    """Whether nf4, if it is asked for, includes fused experts."""
    processor_options: Mapping[str, Any] = field(default_factory=dict)
    """The `[processor]` table."""
    given_processor: Any = None
    """The processor, if one was given from Python in place of a tokenizer."""

    def __getstate__(self) -> dict[str, Any]:
        # A processor without its video part is of a class that no other process can import.
        return {key: value for key, value in vars(self).items() if key != "processor"}

    @cached_property
    def processor(self) -> Any:
        """The model's processor under `processor_options`. Raises if the model takes no images."""
        if getattr(self.config, "vision_config", None) is None:
            raise InputError(
                f"model: {self.name} has no vision tower, so it cannot take images. Use a "
                "vision-language model, such as HuggingFaceTB/SmolVLM-256M-Instruct."
            )
        if self.given_processor is not None:
            if self.processor_options:
                raise InputError("processor: set these options on the processor that you pass.")
            return self.given_processor
        if self.module is not None:
            raise InputError(
                f"tokenizer: {self.name} needs its processor to take images. Give the processor "
                "in place of the tokenizer."
            )
        name = self.processor_holder
        return load_processor(
            name,
            self.commits.get(name),
            self.config,
            self.tokenizer,
            self.processor_options,
            trust_remote_code=self.trust_remote_code,
        )

    @property
    def processor_holder(self) -> str:
        """The last adapter that was saved with the processor it was trained under, or the model."""
        return [self.name, *filter(saved_files, self.adapters)][-1]

    @property
    def commit(self) -> str | None:
        """The model's commit, if it is on the hub."""
        return self.commits.get(self.name)

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes, if it has a limit."""
        config = self.config.get_text_config()
        names = ("max_position_embeddings", "max_seq_len", "max_target_positions")
        limit = next((getattr(config, name) for name in names if hasattr(config, name)), None)
        if not limit or limit < 0:
            return None
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this its frequencies change for the whole batch, so a token's probability would
            # depend on what it is batched with.
            return int(rope.get("original_max_position_embeddings") or limit)
        if rope.get("rope_type") in ("yarn", "linear"):
            # Scaled positions reach further than the config's own figure says.
            trained = rope.get("original_max_position_embeddings") or limit
            return max(limit, int(trained * (rope.get("factor") or 1)))
        return int(limit)

    @property
    def vocabulary(self) -> int:
        """How many ids the model has, padding included."""
        return int(getattr(self.config.get_text_config(), "vocab_size", 0) or len(self.tokenizer))

    @cached_property
    def fingerprint(self) -> str:
        """A quick digest of samples of the weights, which run folders and servers store."""
        return "+".join(map(hub.fingerprint, (self.name, *self.adapters)))

    @cached_property
    def identity(self) -> Identity:
        """A table of all in the model, its adapters and its tokenizer that decides results."""
        table = self.weights_identity("model")
        table["model: end tokens"] = identity.short(self.end_tokens)
        if self.given_processor is not None:
            table["processor"] = identity.short(self.given_processor.to_dict())
        elif files := saved_files(self.processor_holder):
            table["processor"] = identity.short([file.read_bytes().split() for file in files])
        return table | labelled("tokenizer", identity.of_tokenizer(self.tokenizer))

    def weights_identity(self, owner: str) -> Identity:
        """The part of `identity` that decides the logits. `owner` begins the labels."""
        if self.module is None:
            table = identity.of_saved_model(self.name, self.commit, self.config)
        else:
            table = identity.of_loaded_model(self.module)
        table = labelled(owner, table | {"number of adapters": str(len(self.adapters))})
        prefix = "" if owner == "model" else f"{owner}."
        for index, name in enumerate(self.adapters):
            adapter = identity.of_adapter(name, self.commits.get(name))
            table |= labelled(f"{prefix}adapters[{index}]", adapter)
        return table

    def decode(self, tokens: Sequence[int], keep: Container[int] = ()) -> str:
        """Decode tokens to text, dropping unknown ids and the special tokens not in `keep`."""
        return self._text([token for token in tokens if token in self._visible or token in keep])

    def decode_tail(self, tokens: Sequence[int], count: int) -> str:
        """Decode the last `count` tokens that `decode` would not drop."""
        visible = (token for token in reversed(tokens) if token in self._visible)
        return self._text(list(islice(visible, count))[::-1])

    def _text(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {token: entry.content for token, entry in added if entry.special}

    @cached_property
    def _visible(self) -> set[int]:
        return set(self.tokenizer.get_vocab().values()) - self.special_tokens.keys()


def inspect_model(
    model: Any,
    tokenizer: Any = None,
    adapters: Sequence[str] = (),
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> ModelSource:
    """Resolve and check a model. `model` and `tokenizer` are each a name or a loaded object.

    A loaded processor may take the tokenizer's place.
    """
    if isinstance(model, str):
        model, _ = split_variant(model)
    if (
        isinstance(model, str)
        and ":" in model
        and not Path(model).drive
        and not Path(model).exists()
    ):
        model, tokenizer = build(model)
    if isinstance(model, str):
        model = hub.locate(model, "model")
    hub.refuse_revision(model, revision)
    if isinstance(tokenizer, str):
        name = hub.locate(tokenizer, "tokenizer")
        commit = hub.commit_of(name, revision if name == model else None)
        tokenizer = _load_tokenizer(name, commit, trust_remote_code)
    processor = tokenizer if isinstance(tokenizer, ProcessorMixin) else None
    if processor is not None:
        tokenizer = copy.copy(processor.tokenizer)
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if not isinstance(model, str):
        module = adopt(model, tokenizer)
        _, chain, pins = hub.resolve(None, adapters)
        ends = _end_tokens(tokenizer, module.config, getattr(module, "generation_config", None))
        label = model_label(module)
        return ModelSource(
            label,
            tuple(chain),
            module.config,
            tokenizer,
            ends,
            module,
            commits=pins,
            given_processor=processor,
        )

    name, chain, pins = hub.resolve(model, adapters, revision)
    with hub.explained(name):
        config = AutoConfig.from_pretrained(
            name, revision=pins[name], trust_remote_code=trust_remote_code
        )
    if not auto_classes(config):
        raise InputError(f"model: {name!r} is a {config.model_type}, no causal language model.")
    for adapter in chain:
        if vocabulary := hub.adapter_vocabulary(adapter, pins[adapter]):
            config.get_text_config().vocab_size = vocabulary
    if tokenizer is None:
        # An adapter may have been trained with a template or an end token of its own.
        with_tokenizer = [link for link in chain if Path(link, "tokenizer_config.json").is_file()]
        holder = [name, *with_tokenizer][-1]
        tokenizer = _load_tokenizer(holder, pins[holder], trust_remote_code)
    generation = None
    with suppress(OSError):
        generation = GenerationConfig.from_pretrained(name, revision=pins[name] or "main")
    ends = _end_tokens(tokenizer, config, generation)
    return ModelSource(
        name,
        tuple(chain),
        config,
        tokenizer,
        ends,
        None,
        trust_remote_code,
        pins,
        given_processor=processor,
    )


def split_variant(name: str) -> tuple[str, str]:
    """Split a name such as `owner/model:peft:262144` into the model and Tinker's variant of it.

    A variant has the same weights, with another context length. A plain name has the variant "".
    """
    variant = re.search(r":peft:\d+(:[\w-]+)*$", name)
    return (name[: variant.start()], variant[0]) if variant else (name, "")


def auto_classes(config: Any) -> list[Any]:
    """The `transformers` auto classes that can load a checkpoint for text, its own class first."""
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return [AutoModelForCausalLM]
    classes = []
    if type(config) in MODEL_FOR_MULTIMODAL_LM_MAPPING and not config.is_encoder_decoder:
        classes.append(AutoModelForMultimodalLM)
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        classes.append(AutoModelForCausalLM)
    return classes


def _load_tokenizer(name: str, commit: str | None, trust_remote_code: bool) -> Any:
    with hub.explained(name):
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=commit, trust_remote_code=trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"model: {name!r} has no tokenizer. Save one there, or set `tokenizer`.")
    if not tokenizer.chat_template:
        # Some multimodal checkpoints keep their template only in their processor's file.
        with hub.explained(name):
            if file := hub.optional_file(name, commit, "chat_template.json"):
                tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer


def _end_tokens(tokenizer: Any, config: Any, generation: Any) -> frozenset[int]:
    # A chat model often ends its turn with a token that only its generation config names.
    holders = (tokenizer, config.get_text_config(), generation)
    ids = [getattr(holder, "eos_token_id", None) for holder in holders]
    lists = [entry if isinstance(entry, list) else [entry] for entry in ids]
    return frozenset(token for entry in lists for token in entry if token is not None)


class PlainModel(nn.Module):
    """Gives the `transformers` interface to a module from ids [B, T] to logits [B, T, vocab]."""

    def __init__(self, module: nn.Module, tokenizer: Any) -> None:
        super().__init__()
        self.module = module
        # Only the memory budget reads the sizes, and a transformer's are a fair guess.
        widths = [m.embedding_dim for m in module.modules() if isinstance(m, nn.Embedding)]
        hidden = max(widths, default=1024)
        context = tokenizer.model_max_length
        self.config = PreTrainedConfig(
            vocab_size=len(tokenizer),
            hidden_size=hidden,
            num_hidden_layers=max(1, self.num_parameters() // (12 * hidden**2)),
            max_position_embeddings=context if context < 2**31 else None,
        )

    def forward(self, input_ids: Tensor, **_: Any) -> SimpleNamespace:
        try:
            output = self.module(input_ids)
        except IndexError as error:
            raise InputError(
                f"model: it fails on {input_ids.shape[1]} ids of up to {int(input_ids.max())}. "
                "It must take all of the tokenizer's ids, and `tokenizer.model_max_length` of "
                f"them.\n{plugins.explain(error)}"
            ) from None
        logits = getattr(output, "logits", output[0] if isinstance(output, tuple) else output)
        if not (isinstance(logits, Tensor) and logits.shape[:-1] == input_ids.shape):
            raise InputError("model: it must map ids [B, T] to logits [B, T, vocabulary].")
        return SimpleNamespace(logits=logits)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def get_output_embeddings(self) -> None:
        return None


def build(spec: str) -> tuple[Any, Any]:
    """Call the user's `file.py:name`, seeded so that a resumed run starts from the same weights."""
    function = plugins.load(spec, "model")
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            built = function()
    except Exception as error:
        raise InputError(f"model: {spec} failed.\n{plugins.explain(error)}") from None
    if not (isinstance(built, tuple) and len(built) == 2):
        raise InputError(f"model: {spec} must return a module and its tokenizer.")
    return built


def adopt(module: Any, tokenizer: Any) -> Any:
    """Check a user's module and tokenizer, and wrap a plain module in a `PlainModel`."""
    if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
        raise InputError("model: it must be a torch.nn.Module with weights, a hub id or a folder.")
    if not isinstance(tokenizer, PreTrainedTokenizerBase):
        raise InputError("tokenizer: a loaded model needs its `transformers` tokenizer beside it.")
    if not all(parameter.is_floating_point() for parameter in module.parameters()):
        raise InputError("model: it is quantised. Give its name instead, and set `quantize`.")
    if isinstance(module, PreTrainedModel) and not module.can_generate():
        raise InputError(
            f"model: a {type(module).__name__} has no output layer. Load it with "
            "AutoModelForCausalLM."
        )
    return module if hasattr(module, "get_output_embeddings") else PlainModel(module, tokenizer)


def warn_if_partly_frozen(model: Any) -> None:
    if len({parameter.requires_grad for parameter in model.parameters()}) > 1:
        logging.getLogger("covey").warning(
            "lora.rank = 0 trains all of the model's weights, also those that you have frozen."
        )


def private_copy(model: Any, dtype: torch.dtype, *, writable: bool) -> Any:
    """Copy a user's model, so that it never changes. Unless `writable`, weights may be shared."""
    copies = {
        id(p): nn.Parameter(p.detach().to(dtype, copy=writable), requires_grad=False)
        for p in model.parameters()
    }
    return copy.deepcopy(model, copies)


def model_label(model: Any) -> str:
    """A name for a loaded model: its class, and a digest of samples of its weights.

    A resumed run compares it, to tell one model from another.
    """
    digest = blake2b(digest_size=4)
    for parameter in model.parameters():
        sample = parameter.detach().flatten()[:: max(1, parameter.numel() // 64)]
        digest.update(repr(sample.tolist()).encode())
    return f"<{type(getattr(model, 'module', model)).__name__} {digest.hexdigest()}>"
