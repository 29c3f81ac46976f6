"""Sample and learn on the Tinker service, or on `covey serve`, through the official SDK."""

from contextlib import ExitStack
from importlib.util import find_spec

from covey.backends.spec import Backend, BackendSpec
from covey.backends.tinker.refusals import adapted_parts, refuse_what_it_lacks
from covey.errors import missing_extra
from covey.types import Metrics


def start(needs: BackendSpec, resources: ExitStack) -> Backend:
    refuse_what_it_lacks(needs)
    if find_spec("tinker") is None:
        raise missing_extra("The tinker back end", "tinker")
    from covey.backends.tinker.connection import Connection
    from covey.backends.tinker.learner import TinkerLearner
    from covey.backends.tinker.sampler import TinkerSampler

    settings, source = needs.settings, needs.source
    connection = resources.enter_context(Connection(settings.learner.timeout))
    parts = adapted_parts(settings.lora)
    learner = TinkerLearner(
        connection, source.name, settings.lora.rank, parts, settings.optimizer, settings.seed
    )
    sampler = TinkerSampler(source.end_tokens, settings.sampler.timeout)

    def exact_sampler(version: int) -> TinkerSampler:
        own = TinkerSampler(source.end_tokens, settings.sampler.timeout)
        own.load(learner.weights(version))
        return own

    def metrics() -> Metrics:
        return sampler.metrics() | learner.metrics()

    facts = {"path": "tinker", "service": connection.address}
    summary = {"service": connection.address, "trainable": f"LoRA of rank {settings.lora.rank}"}
    return Backend(sampler, learner, exact_sampler, facts, summary, metrics)
