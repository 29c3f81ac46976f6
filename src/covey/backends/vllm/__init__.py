"""The vLLM back end: servers that are reached over HTTP, as a sampler or a teacher.

vLLM is never imported. `sampler.py` and `teacher.py` send `completions.py`'s requests through
`pool.py` to each server's `client.py`. `launch.py` starts servers, and `requirements.py` checks
them. `weight_sync.py` updates their weights, from `publisher.py`'s files or over `nccl.py`.
`images.py` converts the requests that have images.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

import torch

from covey.backends.spec import Backend, BackendSpec
from covey.backends.vllm.images import probe_prompt, processor_flag
from covey.backends.vllm.learner import VllmLearner
from covey.backends.vllm.requirements import probe_tokens
from covey.backends.vllm.sampler import VllmSampler, samples_ahead
from covey.contracts import Sampler
from covey.errors import InputError
from covey.types import TrainSequence

_MAX_LOGPROB_GAP = 0.3
"""The mean gap that shows another model. Rounding, or a quantised server, stays well under this."""


def start(spec: BackendSpec, resources: ExitStack, start_learner: Callable[[], Backend]) -> Backend:
    """Start vLLM as the sampler of any learner, and check that each server has its model.

    Evaluation samples from the learner where that holds a whole model, and else from the servers.
    """
    sleeps = spec.settings.sampler.sleep
    # Servers that share the GPUs fall asleep first, since the learner budgets what it finds free.
    sampler = VllmSampler(spec, resources, sleeps=sleeps)
    backend = start_learner()
    sampler.before_waking = backend.release_memory
    resources.callback(sampler.leave_awake)
    # NCCL needs a GPU for each end, and the learner to stand still until the servers are free.
    live = _has_nccl(backend) and not sleeps and not samples_ahead(spec.settings)
    dtype = getattr(torch, backend.facts["dtype"])
    learner = VllmLearner(backend.learner, sampler, dtype, live=live)
    _check_servers(spec, learner, sampler)

    def exact_sampler(version: int) -> Sampler:
        if backend.exact_sampler:
            sampler.sleep()
            return backend.exact_sampler(version)
        sampler.load(learner.weights(version))
        return sampler

    return replace(
        backend,
        sampler=sampler,
        learner=learner,
        exact_sampler=exact_sampler,
        summary={**backend.summary, "sampler": sampler.describe()},
        metrics=lambda: {**backend.metrics(), **sampler.metrics()},
    )


def _has_nccl(backend: Backend) -> bool:
    return bool(backend.facts["device"] == "cuda")


def _check_servers(spec: BackendSpec, learner: VllmLearner, sampler: VllmSampler) -> None:
    """Give the servers the learner's weights, and compare their scores of a short text with its.

    If the rows have images, the text follows one of them.
    """
    text, flags = probe_tokens(spec.source), ""
    probe = TrainSequence(text, [0] + [1] * (len(text) - 1), torch.tensor(text[1:])[:, None])
    if spec.first_image:
        tokens, span = probe_prompt(spec.first_image, text, spec.source)
        mask = [*[0] * (len(tokens) - len(text)), *probe.mask]
        probe = replace(probe, tokens=tokens, mask=mask, images=(span,))
        flags = processor_flag(spec.source)
    [expected] = learner.logprobs([probe])
    sampler.load(learner.weights(0))
    for server, found in sampler.score_on_each_server(probe).items():
        if (gap := (found - expected.untruncated).abs().mean()) > _MAX_LOGPROB_GAP:
            raise InputError(
                f"sampler: {server} does not compute the model that is being trained: with the "
                f"same weights, its log-probabilities are off by {gap:.2f} on average. Start it "
                f"with {spec.source.name} {flags}".rstrip()
                + "."
            )
