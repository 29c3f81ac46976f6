"""A reward model: a sequence classifier from `transformers` that scores conversations."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from covey.errors import InputError
from covey.images import text_of
from covey.models import hub, identity
from covey.replies import REASONING_KEYS, generic_calls
from covey.rewards.arguments import ORM
from covey.types import Message

_BATCH_TOKENS = 4096


class RewardModel(ORM):
    """Scores a conversation, without its reasoning, by the model's one logit.

    The weights load at the first call.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        device: str | None = None,
        revision: str | None = None,
    ) -> None:
        """`model` and `tokenizer` are each a folder, a hub id, or already loaded."""
        self._source = model
        self._device = device
        name = model if isinstance(model, str) else model.name_or_path
        hub.refuse_revision(model, revision)
        self._commit = hub.commit_of(model, revision) if isinstance(model, str) else None
        try:
            if isinstance(model, str):
                config = AutoConfig.from_pretrained(model, revision=self._commit)
            else:
                config = model.config
            if tokenizer is None or isinstance(tokenizer, str):
                holder = tokenizer or name
                commit = self._commit if holder == model else hub.commit_of(holder, None)
                tokenizer = AutoTokenizer.from_pretrained(holder, revision=commit)
        except (OSError, ValueError) as error:
            raise InputError(
                f"rewards: cannot read the reward model {name!r} and its tokenizer. Give a folder "
                f"or a hub id, or set `tokenizer` in its `options`.\n{error}"
            ) from None
        kinds = config.architectures or [] if isinstance(model, str) else [type(model).__name__]
        if config.num_labels != 1 or any(kind.endswith("CausalLM") for kind in kinds):
            raise InputError(
                f"rewards: {name!r} is no reward model. It must be a sequence classifier with one "
                "output. To use another kind of model, call it from a function of your own."
            )
        self._config = config
        self._tokenizer = tokenizer
        config = config.get_text_config()
        self._pad = getattr(config, "pad_token_id", None)
        positions = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
        self._context = min(positions, tokenizer.model_max_length)

    def __call__(
        self,
        completions: Sequence[str],
        messages: Sequence[list[Message]],
        parsed_messages: Sequence[list[Message]],
    ) -> list[float]:
        conversations = map(_without_reasoning, messages, parsed_messages)
        rows = [self._ids(conversation) for conversation in conversations]
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        scores: dict[int, float] = {}
        while len(scores) < len(rows):
            longest = len(rows[order[len(scores)]])
            # A decoder finds each row's last token by the padding id, if it has one.
            size = 1 if self._pad is None else max(_BATCH_TOKENS // longest, 1)
            batch = order[len(scores) : len(scores) + size]
            scores.update(zip(batch, self._logits([rows[i] for i in batch]), strict=True))
        return [scores[index] for index in range(len(rows))]

    def identity(self) -> identity.Identity:
        """All about the model and its tokenizer that decides the scores, to check a resume."""
        if isinstance(self._source, str):
            table = identity.of_saved_model(self._source, self._commit, self._config)
        else:
            table = identity.of_loaded_model(self._source)
        table["context"] = str(self._context)
        table["chat template"] = identity.short(self._tokenizer.chat_template)
        return table | identity.labelled("tokenizer", identity.of_tokenizer(self._tokenizer))

    def _ids(self, messages: list[Message]) -> list[int]:
        """Tokenize a conversation, and cut it on the left to fit the model's context."""
        if self._tokenizer.chat_template:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False)
        else:
            text = "".join(message["content"] for message in messages)
        special = not self._tokenizer.chat_template
        ids = self._tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
        # An encoder reads its score at the first token, and the reply is at the other end.
        return ids if len(ids) <= self._context else [ids[0], *ids[1 - self._context :]]

    def _logits(self, rows: Sequence[list[int]]) -> list[float]:
        """Score one padded batch. The longest row must come first."""
        width, device = len(rows[0]), self._model.device
        ids = torch.tensor([row + [self._pad] * (width - len(row)) for row in rows], device=device)
        mask = torch.arange(width) < torch.tensor([len(row) for row in rows])[:, None]
        with torch.inference_mode():
            logits = self._model(input_ids=ids, attention_mask=mask.long().to(device)).logits
        return list(logits[:, 0].float().tolist())

    @cached_property
    def _model(self) -> Any:
        if not isinstance(self._source, str):
            return (self._source.to(self._device) if self._device else self._source).eval()
        device = self._device or ("cuda" if torch.cuda.is_available() else "cpu")
        dtype = "float32" if device == "cpu" else "auto"
        # Left to itself, `transformers` may download kernels from the hub and run them.
        model = AutoModelForSequenceClassification.from_pretrained(
            self._source, revision=self._commit, dtype=dtype, use_kernels=False
        )
        return model.to(device).eval()


def _without_reasoning(messages: list[Message], parsed: list[Message]) -> list[Message]:
    """The conversation up to the last reply, without its reasoning and images."""
    last = max(index for index, each in enumerate(messages) if each["role"] == "assistant")
    return [
        {key: value for key, value in message.items() if key not in REASONING_KEYS}
        | {"content": _content(message, apart)}
        for message, apart in zip(messages[: last + 1], parsed, strict=False)
    ]


def _content(message: Message, parsed: Message) -> str:
    """A message's content. Tool calls that were in its text stay there, in the generic format."""
    in_text = () if message.get("tool_calls") else parsed.get("tool_calls") or ()
    calls = generic_calls([call["function"] for call in in_text])
    return "\n".join(filter(None, [text_of(parsed["content"]), calls]))


def reward_model(model: Any, options: Mapping[str, Any]) -> RewardModel:
    """Build a `RewardModel` from an entry of `rewards`, refusing any unknown option."""
    if unknown := options.keys() - {"tokenizer", "device", "revision"}:
        raise InputError(
            f"rewards: a reward model has no option {min(unknown)!r}. "
            "Choose from: device, revision, tokenizer."
        )
    return RewardModel(model, **options)
