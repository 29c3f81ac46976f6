"""All that can be known of a model before its weights load."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from covey.engine import hub, identity, own_model
from covey.engine.identity import Identity, labelled
from covey.errors import InputError


@dataclass(frozen=True)
class ModelSource:
    name: str
    """A hub id or an absolute folder; for a model built in Python, `<its class and a digest>`."""
    adapters: tuple[str, ...]
    """To be merged into it, in order."""
    config: Any
    tokenizer: Any
    end_tokens: frozenset[int]
    module: Any = None
    """The model itself, if it was built in Python."""
    trust_remote_code: bool = False
    commits: Mapping[str, str | None] = field(default_factory=dict)
    """By name, the commit of the model and of each adapter that is on the hub."""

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
        """All of the model, its adapters and its tokenizer that decides results, by label."""
        table = self.weights_identity("model")
        table["model: end tokens"] = identity.short(self.end_tokens)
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
        """Ids that the tokenizer lacks, and special tokens not in `keep`, decode to nothing."""
        return self._text([token for token in tokens if token in self._visible or token in keep])

    def decode_tail(self, tokens: Sequence[int], count: int) -> str:
        """The text of the last `count` tokens that have any."""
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
    """`model` and `tokenizer` are each a name or the thing itself."""
    if (
        isinstance(model, str)
        and ":" in model
        and not Path(model).drive
        and not Path(model).exists()
    ):
        model, tokenizer = own_model.build(model)
    if isinstance(model, str):
        model = hub.locate(model, "model")
    hub.refuse_revision(model, revision)
    if isinstance(tokenizer, str):
        name = hub.locate(tokenizer, "tokenizer")
        commit = hub.commit_of(name, revision if name == model else None)
        tokenizer = _load_tokenizer(name, commit, trust_remote_code)
    if not isinstance(model, str):
        module = own_model.adopt(model, tokenizer)
        _, chain, pins = hub.resolve(None, adapters)
        ends = _end_tokens(tokenizer, module.config, getattr(module, "generation_config", None))
        label = own_model.label(module)
        return ModelSource(
            label, tuple(chain), module.config, tokenizer, ends, module, commits=pins
        )

    name, chain, pins = hub.resolve(model, adapters, revision)
    with hub.explained(name):
        config = AutoConfig.from_pretrained(
            name, revision=pins[name], trust_remote_code=trust_remote_code
        )
    remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not remote:
        raise InputError(f"model: {name!r} is a {config.model_type}, no causal language model.")
    if tokenizer is None:
        # An adapter may have been trained with a template or an end token of its own.
        own = [link for link in chain if Path(link, "tokenizer_config.json").is_file()]
        holder = [name, *own][-1]
        tokenizer = _load_tokenizer(holder, pins[holder], trust_remote_code)
    generation = None
    with suppress(OSError):
        generation = GenerationConfig.from_pretrained(name, revision=pins[name] or "main")
    ends = _end_tokens(tokenizer, config, generation)
    return ModelSource(name, tuple(chain), config, tokenizer, ends, None, trust_remote_code, pins)


def _load_tokenizer(name: str, commit: str | None, trust_remote_code: bool) -> Any:
    with hub.explained(name):
        tokenizer = AutoTokenizer.from_pretrained(
            name, revision=commit, trust_remote_code=trust_remote_code
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise InputError(f"model: {name!r} has no tokenizer. Save one there, or set `tokenizer`.")
    return tokenizer


def _end_tokens(tokenizer: Any, config: Any, generation: Any) -> frozenset[int]:
    # A chat model often ends its turn with a token that only its generation config names.
    holders = (tokenizer, config.get_text_config(), generation)
    ids = [getattr(holder, "eos_token_id", None) for holder in holders]
    lists = [entry if isinstance(entry, list) else [entry] for entry in ids]
    return frozenset(token for entry in lists for token in entry if token is not None)
