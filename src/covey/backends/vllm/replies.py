"""What `/v1/completions` is asked, and whether its reply can be trained on."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from covey.backends.vllm.server import Fault
from covey.models.source import ModelSource
from covey.types import NO_TOKEN, Completion, Request, Sampling, TopK

MASKED = -9999.0
"""JSON has no infinity, so vLLM writes this for a token that truncation removed."""

_ROUNDING = 1e-5

Body = dict[str, Any]


def parameters(sampling: Sampling) -> Body:
    """Every one is given, so that none falls to a default of the server's."""
    return {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "repetition_penalty": sampling.repetition_penalty,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "watermarking": False,
    }


def sampling_body(request: Request, source: ModelSource) -> Body:
    specials = (token for token, text in source.special_tokens.items() if text in request.stop)
    return parameters(request.sampling) | {
        "prompt": list(request.prompt),
        "max_tokens": request.max_tokens,
        "seed": request.seed,
        "logprobs": min(request.head_size, source.vocabulary),
        # The end tokens are the student's, whichever model the server was started with.
        "ignore_eos": True,
        "stop_token_ids": sorted({*source.end_tokens, *specials}),
        "stop": list(request.stop),
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }


def scoring_body(tokens: Sequence[int], mask: Sequence[int]) -> Body:
    end = max(at for at, scored in enumerate(mask) if scored) + 1
    prompt = list(tokens[:end])
    return {"prompt": prompt, "max_tokens": 1, "prompt_logprobs": 0, "return_token_ids": True}


def completion(reply: Any, body: Body, request: Request, source: ModelSource) -> Completion:
    with readable():
        choice = _choice(reply, body)
        tokens, recorded = choice["token_ids"], choice["logprobs"]
        _require(all(type(t) is int and 0 <= t < source.vocabulary for t in tokens), "unknown ids")
        _require(len(tokens) == reply["usage"]["completion_tokens"], "too few ids")
        _require(_ends_rightly(choice, body, source), "a completion that breaks off or runs on")
        _require(recorded["tokens"] == [f"token_id:{t}" for t in tokens], "others' probabilities")
        logprobs = _logprobs(recorded["token_logprobs"], len(tokens))
        _require(bool(logprobs.isfinite().all()), "a sampled token that has no probability")
        head = None
        if request.head_size:
            head = _head(recorded["top_logprobs"], tokens, body["logprobs"], request)
            _require(int(head.ids.max()) < source.vocabulary, "unknown ids")
        return Completion(tokens, logprobs, None, head, choice["finish_reason"], request.version)


def scores(reply: Any, body: Body, mask: Sequence[int]) -> Tensor:
    with readable():
        rows = zip(_choice(reply, body)["prompt_logprobs"], body["prompt"], strict=True)
        asked = (pair for pair, scored in zip(rows, mask, strict=False) if scored)
        return _logprobs([row[str(token)]["logprob"] for row, token in asked], sum(mask))


@contextmanager
def readable() -> Iterator[None]:
    """Any way in which a reply's shape can be wrong is the server's fault."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise Fault(f"its reply is malformed ({type(error).__name__}: {error})") from None


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Fault(f"its reply has {otherwise}")


def _choice(reply: Any, body: Body) -> Any:
    [choice] = reply["choices"]
    _require(reply["model"] == body["model"], "the name of other weights")
    _require(choice["prompt_token_ids"] == body["prompt"], "another prompt")
    return choice


def _ends_rightly(choice: Any, body: Body, source: ModelSource) -> bool:
    tokens, ends, most = choice["token_ids"], set(body["stop_token_ids"]), body["max_tokens"]
    if not 0 < len(tokens) <= most or not ends.isdisjoint(tokens[:-1]):
        return False
    if choice["finish_reason"] != "stop":
        return choice["finish_reason"] == "length" and len(tokens) == most
    if tokens[-1] in ends:
        return True
    # Decoded apart from its prompt, a completion may lose a leading space.
    return (stop := choice["stop_reason"]) in body["stop"] and stop.strip() in source.decode(tokens)


def _logprobs(values: Sequence[Any], count: int) -> Tensor:
    logprobs = torch.tensor(values, dtype=torch.float32)
    _require(len(logprobs) == count, "too few or too many log-probabilities")
    _require(bool((logprobs <= _ROUNDING).all()), "values that are no log-probabilities")
    return logprobs.masked_fill(logprobs <= MASKED, -torch.inf)


def _head(
    rows: Sequence[Mapping[str, float]], tokens: Sequence[int], asked: int, request: Request
) -> TopK:
    ids, values = [], []
    for row, token in zip(rows, tokens, strict=True):
        # A row also holds the sampled token, where that is not among the likeliest.
        extra = f"token_id:{token}" if len(row) > asked else None
        names = [name for name in row if name != extra]
        _require(len(names) == asked, "a head of the wrong size")
        ids.append([int(name.removeprefix("token_id:")) for name in names])
        values.append([row[name] for name in names])
    logprobs, order = _logprobs(values, len(tokens)).sort(dim=1, descending=True, stable=True)
    likeliest = torch.tensor(ids).gather(1, order)
    _require(int(likeliest.min()) >= 0, "unknown ids")
    empty = (0, request.head_size - asked)
    holds_all = logprobs[:, -1].isinf() | (logprobs.double().exp().sum(1) > 1 - _ROUNDING)
    return TopK(
        functional.pad(likeliest.masked_fill(logprobs.isinf(), NO_TOKEN), empty, value=NO_TOKEN),
        functional.pad(logprobs, empty, value=-torch.inf),
        holds_all & request.sampling.truncates,
    )
