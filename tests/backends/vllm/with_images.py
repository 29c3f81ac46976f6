"""Run a vision-language model with `transformers` alone, on tokens that a policy has sampled."""

import torch


class WithImages:
    """Calls like a text model, and shows `model` the `pictures` (PIL images) of a prompt."""

    def __init__(self, model, processor, pictures):
        self._model = model
        text = processor.image_token * len(pictures)
        self._inputs = dict(processor(text=[text], images=[pictures], return_tensors="pt"))
        self._count = int((self._inputs["input_ids"] == model.config.image_token_id).sum())

    def __call__(self, ids, **options):
        is_placeholder = ids == self._model.config.image_token_id
        is_image = is_placeholder & (is_placeholder.cumsum(1) <= self._count)
        inputs = self._inputs | {name: is_image.long() for name in self._inputs if "type" in name}
        # Any later placeholder was sampled, and only the embedding may see it.
        inputs["input_ids"] = ids.masked_fill(is_placeholder & ~is_image, 0)
        inputs["attention_mask"] = torch.ones_like(ids)
        with self._model.get_input_embeddings().register_forward_pre_hook(lambda *_: ids):
            return self._model(**inputs, **options)
