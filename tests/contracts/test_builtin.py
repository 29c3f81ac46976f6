"""The built-in sampler and learner, on both paths, with an adapter and without."""

import pytest

from tests.contracts.harness import Offer
from tests.contracts.learner import LearnerContract, StartContract
from tests.contracts.sampler import SamplerContract

MODELS = {
    "fast-lora": ("llama", 4),
    "fast-all": ("qwen3", 0),
    "modules-lora": ("gpt2", 4),
    "general-lora": ("bloom", 4),
    "modules-all": ("gemma2", 0),
}


@pytest.fixture(scope="class", params=MODELS)
def offer(request, tiny_model):
    family, rank = MODELS[request.param]
    return Offer(tiny_model(family), {"lora": {"rank": rank}})


class TestBuiltin(SamplerContract, LearnerContract):
    pass


class TestBuiltinStart(StartContract):
    pass
