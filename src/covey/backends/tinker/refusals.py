"""The settings that the Tinker API has no way to honour."""

from covey.backends.spec import BackendSpec
from covey.config.settings import LoraSettings
from covey.errors import InputError
from covey.types import Sampling

_PARTS = {
    "train_attn": {"q_proj", "k_proj", "v_proj", "o_proj"},
    "train_mlp": {"gate_proj", "up_proj", "down_proj"},
}


def refuse_what_it_lacks(needs: BackendSpec) -> None:
    settings = needs.settings
    lora, sampler, learner = settings.lora, settings.sampler, settings.learner
    both = 'samples only from weights that it trained itself. Set both back ends to "tinker".'
    own_machines = "chooses its own machines. Unset it."
    rules = [
        ("sampler.backend", sampler.backend != "tinker", both),
        ("learner.backend", learner.backend != "tinker", both),
        ("model", needs.source.module is not None, "has only its own models. Name one of those."),
        ("revision", settings.revision, "chooses its models' revisions. Unset it."),
        ("adapters", needs.source.adapters, "starts only from a base model. Name one, alone."),
        ("quantize", settings.quantize, "chooses its own precision. Unset it."),
        ("sampler.precision", sampler.precision == "int8", "chooses its own. Unset it."),
        ("lora.rank", not lora.rank, "trains only LoRA. Set a rank above 0."),
        ("lora.alpha", lora.alpha is not None, "scales adapters in its own way. Unset it."),
        ("lora.merge", lora.merge, "cannot change its base model. Turn it off."),
        ("optimizer.name", settings.optimizer.name != "adamw", 'has no SGD. Use "adamw".'),
        ("algorithm.router_replay", needs.routes, "does not report experts. Turn it off."),
        ("sampler.urls", sampler.urls, "is found by TINKER_BASE_URL. Set that instead."),
        ("sampler.launch", sampler.launch, own_machines),
        ("sampler.workers", sampler.workers > 1, own_machines),
        ("learner.workers", learner.workers > 1, own_machines),
        ("learner.address", learner.address, own_machines),
        ("learner.strategy", learner.strategy != "auto", own_machines),
    ]
    for key, plain in vars(Sampling()).items():
        changed = any(getattr(sampling, key) != plain for sampling in needs.samplings)
        why = f"scores tokens only under the model's plain distribution. Leave it at {plain:g}."
        rules.append((f"rollout.{key}", changed, why))
    if faults := [f"{key}: Tinker {why}" for key, is_set, why in rules if is_set]:
        raise InputError("\n".join(faults))
    adapted_parts(lora)


def adapted_parts(lora: LoraSettings) -> dict[str, bool]:
    """`lora.targets`, in the SDK's terms."""
    targets = set.union(*_PARTS.values()) if lora.targets == "all-linear" else set(lora.targets)
    chosen = {part: names for part, names in _PARTS.items() if names <= targets}
    if not chosen or targets != set.union(*chosen.values()):
        attention, mlp = (", ".join(sorted(names)) for names in _PARTS.values())
        raise InputError(
            f"lora.targets: Tinker adapts all of the attention ({attention}), all of the MLP "
            f'({mlp}), or both ("all-linear").'
        )
    return {part: part in chosen for part in _PARTS} | {"train_unembed": False}
