"""The vLLM back end: servers that are reached over HTTP, as a sampler or a teacher.

vLLM is never imported. `sampler.py` sends requests through `pool.py` to each server's `client.py`,
`weight_sync.py` updates the servers' weights, and `launch.py` starts and checks servers.
"""

from contextlib import ExitStack
from dataclasses import replace

import torch

from covey.backends.spec import Backend, BackendSpec
from covey.backends.vllm.launch import probe_tokens
from covey.backends.vllm.sampler import VllmSampler
from covey.errors import InputError
from covey.types import TrainSequence

_MAX_LOGPROB_GAP = 0.3
"""The mean gap that shows another model. Rounding, or a quantised server, stays well under this."""


def attach(backend: Backend, spec: BackendSpec, resources: ExitStack) -> Backend:
    """Replace a back end's sampler with vLLM, and check that each server has the learner's model.

    Evaluation still samples from the learner.
    """
    sampler = VllmSampler(spec, resources)
    sampler.load(backend.learner.weights(0))
    tokens = probe_tokens(spec.source)
    probe = TrainSequence(tokens, [0] + [1] * (len(tokens) - 1), torch.tensor(tokens[1:])[:, None])
    [expected] = backend.learner.logprobs([probe])
    for server, found in sampler.score_on_each_server(probe.tokens, probe.mask).items():
        if (gap := (found - expected.untruncated).abs().mean()) > _MAX_LOGPROB_GAP:
            raise InputError(
                f"sampler: {server} does not compute the model that is being trained: with the "
                f"same weights, its log-probabilities are off by {gap:.2f} on average. Start it "
                f"with {spec.source.name}."
            )
    return replace(
        backend,
        sampler=sampler,
        summary={**backend.summary, "sampler": sampler.describe()},
        metrics=lambda: {**backend.metrics(), **sampler.metrics()},
    )
