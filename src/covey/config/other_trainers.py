"""What TRL's and verl's settings are called in covey, for the message about an unknown key."""

from typing import NamedTuple

from covey.config.schema import Key, dotted


class Counterpart(NamedTuple):
    """covey's answer to some names from other trainers."""

    names: str
    """Separated by spaces. A name also matches the end of a longer dotted key."""
    setting: str | None
    """None where covey has no such setting."""
    note: str = ""
    """How the value differs, or why there is no setting."""


COUNTERPARTS = [
    Counterpart("model_name_or_path model_name model.path", "model"),
    Counterpart("processing_class", "tokenizer"),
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


def hint(key: Key) -> str | None:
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
