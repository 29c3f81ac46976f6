"""Validate merged settings, and explain a mistake in one message with its place, cause and fix.

An unknown key from TRL or verl is answered with covey's name for it, from `COUNTERPARTS`.
"""

import reprlib
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from covey.config.schema import ABSENT, Key, Layer, SettingType, all_keys, dotted, lookup
from covey.config.settings import Settings
from covey.errors import InputError, suggest

_WRONG_TYPE = ("_type", "_parsing", "literal_error", "int_from_float", "is_instance_of")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def validate(values: dict[str, Any], layers: Sequence[Layer]) -> Settings:
    """Build `Settings` from merged values. `layers` tell where a bad value was set."""
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        key, cause = _explain(error.errors(), values)
        raise _error_at(key, cause, layers) from None
    if boolean := next(_booleans_taken_for_numbers(values, settings, ()), None):
        raise _error_at(boolean, _wrong_type(boolean, lookup(values, boolean)), layers)
    return settings


def describe_type(expected: SettingType) -> str:
    """A setting's type in words, such as "'all' or a whole number"."""
    options = [repr(choice) for choice in expected.choices]
    options += [words for kind, words in _KINDS.items() if kind in expected]
    if expected.sequence:
        options.append("a list")
    if expected.fields or dict in expected:
        options.append("a table")
    return " or ".join(options)


def _error_at(key: Key, cause: str, layers: Sequence[Layer]) -> InputError:
    """An error that starts with the place where the key, or a table that holds it, was set."""
    place = next((layer.place(key) for layer in reversed(layers) if layer.has(key)), None)
    if place is None and len(key) > 1:
        return _error_at(key[:-1], cause, layers)
    return InputError(f"{place}: {cause}" if place and key else cause)


def _booleans_taken_for_numbers(given: Any, checked: Any, key: Key) -> Iterator[Key]:
    """Yield the keys where pydantic read `true` as 1. Strict mode would refuse NumPy numbers."""
    if given is checked:
        return
    if isinstance(given, bool) and isinstance(checked, int | float):
        yield key
    elif isinstance(given, dict) and isinstance(checked, BaseModel):
        for name, value in given.items():
            yield from _booleans_taken_for_numbers(value, getattr(checked, name), (*key, name))
    elif isinstance(given, list) and isinstance(checked, list | tuple):
        for index, pair in enumerate(zip(given, checked, strict=False)):
            yield from _booleans_taken_for_numbers(*pair, (*key, index))


def _explain(errors: list[ErrorDetails], values: dict[str, Any]) -> tuple[Key, str]:
    """Choose the most relevant of pydantic's errors. Returns its key and a message."""

    # A misspelt key explains a missing one. A union fails once for each of its types, and the
    # one that got furthest is the one that was meant.
    def relevance(error: ErrorDetails) -> tuple[bool, bool, int, bool]:
        kind = error["type"]
        depth = len(_key_of(error, values))
        return kind == "extra_forbidden", kind != "missing", depth, not kind.endswith(_WRONG_TYPE)

    error = max(errors, key=relevance)
    key, kind = _key_of(error, values), error["type"]
    if kind == "extra_forbidden":
        return _first_leaf(key, values), _unknown_key(key, values)
    if kind == "missing":
        return key, _missing_key(key, error["loc"][-1])
    if kind.endswith(_WRONG_TYPE):
        return key, _wrong_type(key, error["input"])
    if kind in ("value_error", "assertion_error"):
        return key, str(error["ctx"]["error"])
    rule = error["msg"].partition(" ")[2].replace("should", "must", 1)
    rule = rule.partition(" after validation")[0]
    return key, f"{dotted(key)} {rule}, but is {_shown(error['input'])}."


def _key_of(error: ErrorDetails, values: dict[str, Any]) -> Key:
    """An error's key: pydantic's location, without the names of union members."""
    key: Key = ()
    for part in error["loc"]:
        if lookup(values, (*key, part)) is not ABSENT:
            key = (*key, part)
    return key


def _first_leaf(key: Key, values: dict[str, Any]) -> Key:
    """Extend a table's key down to the first value inside that table."""
    while isinstance(value := lookup(values, key), dict) and value:
        key = (*key, next(iter(value)))
    return key


def _unknown_key(key: Key, values: dict[str, Any]) -> str:
    """The message for an unknown key, with the setting that was most likely meant."""
    whole = _first_leaf(key, values)
    if hint := _counterpart_hint(whole):
        return f"unknown setting {dotted(whole)!r}. {hint}"
    name, table = str(key[-1]).lower(), key[:-1]
    beside = {field: dotted((*table, field)) for field in SettingType.at(table).fields}
    anywhere = {full.rpartition(".")[2]: full for full in reversed(list(all_keys()))}
    leaf = str(whole[-1]).lower().rpartition(".")[2]
    nearest = (
        beside.get(name)
        or _closest(name, beside, 0.8)
        or anywhere.get(leaf)
        or _closest(name, beside, 0.6)
        or _closest(leaf, anywhere, 0.8)
    )
    hint = f"Did you mean {nearest!r}?" if nearest else suggest(name, beside)
    return f"unknown setting {dotted(key)!r}. {hint}"


def _closest(name: str, keys: dict[str, str], cutoff: float) -> str | None:
    return next((keys[match] for match in get_close_matches(name, keys, 1, cutoff)), None)


def _missing_key(key: Key, name: str | int) -> str:
    if isinstance(name, int):
        return f"{dotted(key)} has too few items."
    if not key and name == "model":
        return "No model is set. Name a config or a recipe, or set model to a hub id or a folder."
    return f"{dotted(key)} needs a {name}."


def _wrong_type(key: Key, value: Any) -> str:
    expected = SettingType.at(key)
    message = f"{dotted(key)} must be {describe_type(expected)}, not {_shown(value)}."
    choices = [choice for choice in expected.choices if isinstance(choice, str)]
    if isinstance(value, str) and (near := get_close_matches(value.lower(), choices, 1)):
        return f"{message} Did you mean {near[0]!r}?"
    if expected.fields:
        return f"{message} Its keys are: {', '.join(expected.fields)}."
    return message


def _shown(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return reprlib.repr(value)


class Counterpart(NamedTuple):
    """The covey setting that does the job of some settings of TRL or verl."""

    names: str
    """The other trainers' names, separated by spaces. A name also matches the end of a dotted
    key."""
    setting: str | None
    """None where covey has no such setting."""
    note: str = ""
    """How the value differs, or why there is no setting."""


COUNTERPARTS = [
    Counterpart("model_name_or_path model_name model.path", "model"),
    Counterpart("processing_class", "tokenizer"),
    Counterpart("mm_processor_kwargs processor_kwargs", "processor"),
    Counterpart("output_dir default_local_dir", "out"),
    Counterpart("max_steps", "steps", "A step is one round of sampling, with all its updates."),
    Counterpart("total_training_steps", "steps"),
    Counterpart("num_train_epochs total_epochs", "epochs"),
    Counterpart("bf16 fp16 torch_dtype model_dtype", "dtype", "It takes a name, such as bfloat16."),
    Counterpart("use_cpu no_cuda", "device", "It takes a name, such as cpu."),
    Counterpart("load_in_4bit", "quantize", "Set it to nf4."),
    Counterpart("reward_funcs custom_reward_function reward_model", "rewards"),
    Counterpart("reward_weights", "rewards", "Give each reward as {name=..., weight=...}."),
    Counterpart("train_dataset dataset_name train_files", "data.train"),
    Counterpart("eval_dataset val_files", "data.eval"),
    Counterpart("prompt_key", "data.columns.prompt"),
    Counterpart("shuffle_dataset", "data.shuffle"),
    Counterpart("max_prompt_length", "data.max_prompt_tokens"),
    Counterpart("filter_overlong_prompts truncation", "data.overlong"),
    Counterpart("chat_template_kwargs apply_chat_template_kwargs enable_thinking", "data.thinking"),
    Counterpart("train_batch_size", "rollout.prompts"),
    Counterpart("generation_batch_size", "rollout.prompts", "It counts prompts, not completions."),
    Counterpart("num_generations rollout.n", "rollout.group_size"),
    Counterpart("max_completion_length max_response_length max_new_tokens", "rollout.max_tokens"),
    Counterpart("environment_factory", "env"),
    Counterpart("max_tool_calling_iterations max_assistant_turns", "rollout.max_turns"),
    Counterpart("beta kl_loss_coef kl_coef", "algorithm.kl"),
    Counterpart("use_kl_loss", "algorithm.kl", "It is the coefficient, and 0 turns the term off."),
    Counterpart("use_kl_in_reward", "algorithm.kl_in_reward"),
    Counterpart("use_bias_correction_kl", "algorithm.kl_bias_correction"),
    Counterpart("num_iterations ppo_epochs", "algorithm.epochs"),
    Counterpart("steps_per_generation", "algorithm.minibatches", "It counts updates in a step."),
    Counterpart("ppo_mini_batch_size", "algorithm.minibatches", "It counts updates in a step."),
    Counterpart("loss_type loss_mode", "algorithm.preset"),
    Counterpart("adv_estimator", "algorithm.advantage"),
    Counterpart(
        "scale_rewards norm_adv_by_std_in_grpo multi_objective_aggregation", "algorithm.scale"
    ),
    Counterpart(
        "epsilon clip_ratio clip_ratio_low",
        "algorithm.weight.low",
        "It and algorithm.weight.high are the ends of the clip range, such as 0.8 and 1.2.",
    ),
    Counterpart(
        "epsilon_high clip_ratio_high",
        "algorithm.weight.high",
        "It is the top of the clip range, such as 1.28.",
    ),
    Counterpart("importance_sampling_level", "algorithm.weight.level"),
    Counterpart("sapo_temperature_pos", "algorithm.weight.tau_positive"),
    Counterpart("sapo_temperature_neg", "algorithm.weight.tau_negative"),
    Counterpart("delta clip_ratio_c", "algorithm.dual_clip"),
    Counterpart("loss_agg_mode", "algorithm.reduce"),
    Counterpart(
        "vllm_importance_sampling_correction vllm_importance_sampling_mode rollout_correction",
        "algorithm.mismatch",
    ),
    Counterpart("vllm_importance_sampling_clip_min", "algorithm.mismatch.low"),
    Counterpart(
        "vllm_importance_sampling_clip_max vllm_importance_sampling_cap", "algorithm.mismatch.high"
    ),
    Counterpart("filter_groups", "algorithm.dynamic_sampling"),
    Counterpart("mask_truncated_completions", "algorithm.mask_truncated"),
    Counterpart("use_peft peft_config", "lora"),
    Counterpart("lora_r lora_rank lora.r", "lora.rank"),
    Counterpart("lora_alpha", "lora.alpha"),
    Counterpart("lora_target_modules target_modules", "lora.targets"),
    Counterpart("learning_rate optim.lr", "optimizer.lr"),
    Counterpart("grad_clip clip_grad", "optimizer.max_grad_norm"),
    Counterpart("adam_beta1 adam_beta2 optimizer.beta", "optimizer.betas", "It takes both."),
    Counterpart("adam_epsilon optimizer.epsilon", "optimizer.eps"),
    Counterpart("lr_scheduler_type warmup_style", "optimizer.schedule"),
    Counterpart(
        "warmup_steps warmup_ratio lr_warmup_steps lr_warmup_steps_ratio", "optimizer.warmup"
    ),
    Counterpart("use_vllm vllm_mode rollout.name", "sampler.backend"),
    Counterpart("vllm_server_base_url vllm_server_host vllm_server_port", "sampler.urls"),
    Counterpart("n_gpus_per_node nnodes", "learner.workers", "It counts all machines' workers."),
    Counterpart("deepspeed fsdp fsdp_config actor.strategy", "learner.strategy"),
    Counterpart("eval_steps eval_strategy test_freq", "eval.every"),
    Counterpart("eval_on_start val_before_train", "eval.at_start"),
    Counterpart("num_generations_eval val_kwargs.n", "eval.samples"),
    Counterpart("val_kwargs.temperature", "eval.temperature"),
    Counterpart("save_steps save_strategy save_freq", "checkpoint.every"),
    Counterpart("save_total_limit max_actor_ckpt_to_keep", "checkpoint.keep"),
    Counterpart("report_to trainer.logger", "log.trackers"),
    Counterpart("project_name", "log.project"),
    Counterpart("run_name experiment_name", "log.name"),
    Counterpart(
        "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps "
        "ppo_micro_batch_size ppo_micro_batch_size_per_gpu log_prob_micro_batch_size_per_gpu "
        "use_dynamic_bsz ppo_max_token_len_per_gpu",
        None,
        "It fits micro-batches to memory. A step has rollout.prompts × rollout.group_size replies.",
    ),
    Counterpart(
        "gradient_checkpointing gradient_checkpointing_kwargs enable_gradient_checkpointing "
        "use_remove_padding vllm_gpu_memory_utilization gpu_memory_utilization",
        None,
        "It plans its use of memory by itself.",
    ),
    Counterpart(
        "resume_from_checkpoint resume_mode", None, "The same command resumes a run in its folder."
    ),
    Counterpart("logging_steps log_completions", None, "It records every step."),
    Counterpart("remove_unused_columns", None, "Reward functions can ask for any column."),
    Counterpart("critic critic_warmup", None, "It trains no critic."),
]
_BY_NAME = {name: entry for entry in COUNTERPARTS for name in entry.names.split()}


def _counterpart_hint(key: Key) -> str | None:
    """What to write in place of another trainer's key, or None if the key is no such name.

    The longest name that fits wins. Failing that, the name of a table that holds the key does.
    """
    parts = dotted(key).lower().lstrip("+-").replace("-", "_").split(".")
    for end in range(len(parts), 0, -1):
        for start in range(end):
            if entry := _BY_NAME.get(".".join(parts[start:end])):
                if entry.setting is None:
                    return f"covey needs no such setting, so remove it. {entry.note}"
                return f"covey's setting is {entry.setting!r}. {entry.note}".rstrip()
    return None
