"""The built-in back end: covey's engine samples and learns in this process."""

from typing import Any

from covey.backends.spec import Backend, BackendSpec
from covey.config.settings import Settings
from covey.engine.assembly import Engine
from covey.kernels import hardware
from covey.models.experts import expert_weights
from covey.models.lora import unwrap
from covey.models.quantization import is_packed, is_quantized


def start(spec: BackendSpec) -> Backend:
    """Load the model once, for both the sampler and the learner."""
    loaded = engine(spec)
    learner = loaded.learner(spec.settings.optimizer, reference=spec.reference)
    lines = summary(spec.settings, loaded, loaded)
    return Backend(
        loaded.sampler(),
        learner,
        loaded.exact_sampler,
        loaded.describe(),
        lines,
        release_memory=hardware.release_memory,
    )


def engine(spec: BackendSpec, **options: Any) -> Engine:
    """Load the model into an `Engine`. A distributed worker adds `options` for its role."""
    settings = spec.settings
    options.setdefault("overlaps", overlaps(settings))
    return Engine(
        spec.source,
        settings.lora,
        longest=spec.longest,
        device=settings.device,
        dtype=settings.dtype,
        precision=spec.precision,
        quantize=settings.quantize,
        seed=settings.seed,
        memory=spec.memory,
        routes=spec.routes,
        images=spec.images,
        **options,
    )


def overlaps(settings: Settings) -> bool:
    """Whether the built-in sampler will run while the learner does, so that both need memory."""
    rollouts = [settings.rollout, *(stage.rollout for stage in settings.stages if stage.rollout)]
    return settings.sampler.backend == "builtin" and any(each.max_staleness for each in rollouts)


def summary(settings: Settings, loaded: Engine, sampling: Engine) -> dict[str, str]:
    """The start-up summary's lines about the device, the model path and the trained weights.

    `sampling` is the engine that samples, which is `loaded` unless that one is split between ranks.
    """
    facts = loaded.describe()
    device = [facts["device"], facts["dtype"]]
    if facts["device"] == "cpu":
        device.append(f"{facts['threads']} threads" if facts["threads"] > 1 else "1 thread")
    if settings.quantize:
        device.append(f"{settings.quantize} base")
    model = unwrap(loaded.model)
    experts = list(expert_weights(model))
    if is_quantized(model) and (dense := sum(not is_packed(weight) for _, weight in experts)):
        device.append(f"{dense} of the experts' {len(experts)} tensors not in 4 bits")
    if sampling.int8:
        device.append("int8 sampler")
    why = f"since {facts['reason']}" if facts["reason"] else f"{facts['kernels']} kernels"
    if facts["device"] == "cuda" and settings.sampler.backend == "builtin":
        why += ", CUDA graphs" if sampling.describe()["cuda_graphs"] else ", no CUDA graphs"
    how = f"LoRA of rank {settings.lora.rank}" if settings.lora.rank else "all weights"
    if settings.lora.rank and (bare := sum(adapter is None for adapter, _ in experts)):
        how += f"; none on {bare} of the experts' {len(experts)} tensors"
    return {
        "device": ", ".join(device),
        "path": f"{facts['path']}, {why}",
        "trainable": f"{loaded.trained_weights:,} of {loaded.all_weights:,} weights ({how})",
    }
