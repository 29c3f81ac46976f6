"""Prompts with images for the engine, and what plain `transformers` computes for them."""

from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from peft import get_peft_model
from transformers import AutoModelForMultimodalLM

from covey.images import ImageSpan, as_image
from covey.types import Request
from tests import engines, tiny_vision

FAMILIES = ["smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "gemma3"]
"""Those that covey gives images to."""
ENDLESS = {"end_tokens": frozenset()}


@dataclass(frozen=True)
class Prompt:
    """Tokens with images among them. Adding text, an image or tokens gives a longer prompt."""

    family: str
    tokens: tuple[int, ...] = ()
    spans: tuple[ImageSpan, ...] = ()

    @property
    def placeholder(self):
        return tiny_vision.tokenizer(self.family).image_token_id

    def add(self, *parts):
        """Each part is a string, a PIL image or a list of tokens."""
        tokens, spans, placeholder = self.tokens, self.spans, self.placeholder
        for part in parts:
            if not isinstance(part, list):
                ids = tiny_vision.plain_inputs(self.family, [part]).input_ids[0].tolist()
                if places := [len(tokens) + i for i, t in enumerate(ids) if t == placeholder]:
                    spans += (ImageSpan(as_image(part), places[0], places[-1] + 1),)
            tokens += tuple(part if isinstance(part, list) else ids)
        return Prompt(self.family, tokens, spans)

    def request(self, seed, max_tokens, version=0, **options):
        options = ENDLESS | options
        return Request(self.tokens, seed, max_tokens, version, images=self.spans, **options)

    def trace(self, completion):
        return replace(engines.trace(self.tokens, completion), images=self.spans)


def plain_twin(folder, built):
    """As `engines.plain_twin`, in the checkpoint's own class and with its tower."""
    model = AutoModelForMultimodalLM.from_pretrained(folder, attn_implementation="eager")
    if built.rank:
        config = deepcopy(built.engine.model.peft_config["default"])
        model = get_peft_model(model, config).get_base_model()
    trained = {name: model.get_parameter(name) for name in built.parameters}
    for name, parameter in trained.items():
        parameter.data.copy_(built.parameters[name].data)
    return model.eval(), trained


def plain_logprobs(model, family, seq):
    """The log-probability of each trained token, from one plain pass with the images' pixels."""
    ids = torch.tensor([seq.tokens])
    is_image = torch.zeros_like(ids, dtype=torch.bool)
    for span in seq.images:
        is_image[0, span.start : span.end] = True
    is_placeholder = ids == model.config.image_token_id
    inputs = {}
    if seq.images:
        inputs = dict(tiny_vision.plain_inputs(family, [span.image.open() for span in seq.images]))
        del inputs["input_ids"], inputs["attention_mask"]
        inputs |= {name: (is_image & is_placeholder).long() for name in inputs if "type" in name}
    # `transformers` would take a sampled placeholder for an image's, so only the embedding sees it.
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: ids):
        hidden = ids.masked_fill(is_placeholder & ~is_image, 0)
        logits = model(input_ids=hidden, use_cache=False, **inputs).logits[0, :-1]
    table = logits[torch.tensor(seq.mask[1:], dtype=torch.bool)].log_softmax(-1)
    return table.gather(1, seq.targets)[:, 0]


def assert_sampled_as_plain(plain, prompt, completion, atol=1e-4):
    """Returns the completion, as a sequence to learn from."""
    seq = prompt.trace(completion.tokens)
    expected = plain_logprobs(plain, prompt.family, seq)
    torch.testing.assert_close(completion.logprobs, expected, atol=atol, rtol=0)
    return seq


def assert_step_is_plain(folder, family, built, version=0, error=1e-3):
    """Sample groups whose prompts differ only in their images, and learn from them."""
    plain, trained = plain_twin(folder, built)
    start, picture = Prompt(family).add("see "), tiny_vision.picture
    prompts = [
        start.add(picture(0), " how many?"),
        start.add(picture(1), " how many?"),
        start.add(picture(0), " or ", picture(2, (9, 30)), "?"),
        start.add("nothing"),
    ]
    prompts = [prompt for prompt in prompts for _ in range(2)]
    requests = [prompt.request(seed, 4, version) for seed, prompt in enumerate(prompts)]
    completions = engines.sample(built.sampler, requests)
    batch = [
        assert_sampled_as_plain(plain, prompt, completion, error)
        for prompt, completion in zip(prompts, completions, strict=True)
    ]
    batch.append(prompts[0].trace([5, start.placeholder, 7]))
    weights = torch.linspace(-1, 2, len(batch))
    scores = built.learner.backward(batch, lambda i, found: weights[i] * found.logprobs.sum())
    loss = 0
    for seq, weight, found in zip(batch, weights, scores, strict=True):
        expected = plain_logprobs(plain, family, seq)
        torch.testing.assert_close(found.logprobs[:, 0], expected, atol=error, rtol=0)
        loss += weight * expected.sum()
    loss.backward()
    ours, theirs = engines.gradient(built.parameters), engines.gradient(trained)
    assert (ours - theirs).norm() <= error * theirs.norm() > 0
    return batch, trained
