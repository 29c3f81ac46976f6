"""vLLM servers as a sampler or a teacher. They are reached over HTTP; vLLM is never imported."""

from contextlib import ExitStack
from dataclasses import replace

import torch

from covey.backends.spec import Backend, BackendSpec
from covey.backends.vllm.flags import probe_tokens
from covey.backends.vllm.remote import VllmSampler
from covey.errors import InputError
from covey.types import TrainSequence

_LARGEST_GAP = 0.3
"""In the mean log-probability. Rounding, or a quantised server, leaves well under this."""


def attach(backend: Backend, needs: BackendSpec, resources: ExitStack) -> Backend:
    """`backend`, with vLLM in place of its sampler. Evaluation stays with the learner."""
    remote = VllmSampler(needs, resources)
    remote.load(backend.learner.weights(0))
    tokens = probe_tokens(needs.source)
    probe = TrainSequence(tokens, [0] + [1] * (len(tokens) - 1), torch.tensor(tokens[1:])[:, None])
    [expected] = backend.learner.logprobs([probe])
    for server, found in remote.score_everywhere(probe.tokens, probe.mask).items():
        if (gap := (found - expected.untruncated).abs().mean()) > _LARGEST_GAP:
            raise InputError(
                f"sampler: {server} does not compute the model that is being trained: with the "
                f"same weights, its log-probabilities are off by {gap:.2f} on average. Start it "
                f"with {needs.source.name}."
            )
    return replace(
        backend,
        sampler=remote,
        summary={**backend.summary, "sampler": remote.describe()},
        metrics=lambda: {**backend.metrics(), **remote.metrics()},
    )
