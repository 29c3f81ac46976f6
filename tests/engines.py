"""Build the built-in sampler and learner on a model folder, and their plain counterpart."""

import asyncio
from copy import deepcopy
from dataclasses import replace
from types import SimpleNamespace

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from covey.config.settings import LoraSettings, OptimizerSettings
from covey.engine.assembly import Engine
from covey.models.fast import probe
from covey.models.loading import trained_parameters
from covey.models.source import inspect_model
from covey.types import Sampling, TrainSequence


def build(folder, *, rank=4, optimizer=None, stir=True, dtype="float32", device="cpu", **options):
    """A sampler at version 0, a learner (plain SGD, unclipped) and their trained `parameters`.

    `stir` moves the trained weights off their start, which stays as the reference. A new adapter
    is zero on one side, and would hide faults on the other.
    """
    adapted = {name: options.pop(name) for name in ("experts", "targets") if name in options}
    lora = LoraSettings(rank=rank, alpha=2 * rank or None, **adapted)
    source = replace(inspect_model(folder), processor_options=options.pop("processor", {}))
    options = {"longest": 128, "dtype": dtype, "device": device} | options
    engine = Engine(source, lora, **options)
    optimizer = optimizer or OptimizerSettings(name="sgd", max_grad_norm=0)
    sampler, learner = engine.sampler(), engine.learner(optimizer, reference=True)
    parameters = trained_parameters(engine.model)
    generator = torch.Generator().manual_seed(1)
    for parameter in parameters.values() if stir else ():
        parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator).to(device)
    sampler.load(learner.weights(0))
    return SimpleNamespace(
        engine=engine, sampler=sampler, learner=learner, parameters=parameters, rank=rank
    )


def plain_twin(folder, built):
    """Stock `transformers` and PEFT with the same weights: the model, and its trained tensors."""
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    if built.rank:
        config = LoraConfig(r=built.rank, lora_alpha=2 * built.rank, target_modules="all-linear")
        if model.config.model_type in ("nemotron_h", "falcon_h1"):
            config.exclude_modules = {"out_proj"}  # PEFT refuses to adapt it.
        if (used := built.engine.model.peft_config["default"]).target_parameters:
            config = deepcopy(used)  # For fused experts, PEFT's `all-linear` is not covey's.
        model = get_peft_model(model, config).get_base_model()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for name, parameter in trained.items():
        parameter.data.copy_(built.parameters[name].data)
    return model.eval(), trained


def plain_logprobs(model, tokens, mask, temperature=1.0):
    """[masked tokens, vocabulary], from one unpadded forward pass."""
    logits = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    return (logits[torch.tensor(mask[1:], dtype=torch.bool)] / temperature).log_softmax(-1)


def sample(sampler, requests):
    async def everything():
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(everything())


def trace(prompt, completion, sampling=None):
    mask = [0] * len(prompt) + [1] * len(completion)
    targets = torch.tensor(completion)[:, None]
    return TrainSequence([*prompt, *completion], mask, targets, sampling or Sampling())


def spy(monkeypatch, owner, name):
    """The positional and keyword arguments of each call of a method, from now on."""
    calls, original = [], getattr(owner, name)

    def recorded(self, *args, **kwargs):
        calls.append((args, kwargs))
        return original(self, *args, **kwargs)

    monkeypatch.setattr(owner, name, recorded)
    return calls


def spy_after_probe(monkeypatch, owner, name):
    """Like `spy`, but it forgets the calls up to the end of a start-up probe."""
    calls, choose = spy(monkeypatch, owner, name), probe.choose

    def forgetting(*args):
        network = choose(*args)
        calls.clear()
        return network

    monkeypatch.setattr(probe, "choose", forgetting)
    return calls


def flat(tensors):
    return torch.cat([tensor.detach().cpu().flatten() for tensor in tensors])


def gradient(parameters):
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in parameters.values())
