"""Whole runs with images on ranks, vLLM and Tinker. Ray's are in `ray/test_images.py`."""

import pytest

from covey.errors import InputError
from tests import runs, serving, tiny_vision
from tests.backends.distributed import support
from tests.backends.distributed.support import layout
from tests.backends.vllm.test_images import SIZES, WHOLE, serving_vllm
from tests.backends.vllm.test_sampler import REAL
from tests.image_runs import IN_ENV, TOWER, WITH_IMAGES

TINKER = {"sampler": {"backend": "tinker"}, "learner": {"backend": "tinker"}}
# A family, its settings, and layouts that each resume the one before.
CASES = {
    "ddp and deepspeed, with the tower": ("smolvlm", TOWER, [layout(2), layout(2, "deepspeed")]),
    "fsdp and tp": ("qwen3_vl", {"algorithm": {"kl": 0.1}}, [layout(2, "fsdp"), layout(2, tp=2)]),
}


@pytest.mark.backends
@pytest.mark.parametrize("name", CASES)
def test_ranks_match_one_process(tmp_path, name):
    family, case, layouts = CASES[name]
    model = tiny_vision.save(tmp_path / "model", family)
    support.assert_like_one_process(model, tmp_path, support.settings(WITH_IMAGES, case), layouts)


@pytest.mark.parametrize("kind", [pytest.param("stand-in", marks=pytest.mark.backends), REAL])
def test_vllm_keeps_its_gap_small_across_weight_syncs(tmp_path, kind):
    model = tiny_vision.save(tmp_path / "model", **SIZES)
    with serving_vllm(kind, model, tmp_path, WHOLE) as url:
        remote = {"sampler": {"backend": "vllm", "urls": [url]}, "processor": WHOLE}
        remote |= {"steps": 3, "rollout": {"prompts": 2}}
        with pytest.raises(InputError, match=r'sampler\.sync = "merged"'):
            support.train(model, tmp_path / "refused", WITH_IMAGES, remote, TOWER)
        only_tower = {"lora": {"targets": ["vision_model"]}, "sampler": {"sync": "merged"}}
        for name, case in {"adapter": {}, "merged": only_tower}.items():
            run = support.train(model, tmp_path / name, WITH_IMAGES, remote, case)
            assert all(line["gap/abs_mean"] < 1e-3 < line["grad_norm"] for line in run.metrics)


def test_tinker_refuses_rows_with_images_before_it_connects(tmp_path):
    with serving.aimed_at("http://127.0.0.1:9"), pytest.raises(InputError, match="only text"):
        runs.train(tiny_vision.save(tmp_path / "model"), tmp_path / "run", **WITH_IMAGES, **TINKER)


@pytest.mark.backends
def test_tinker_refuses_an_observations_image(tmp_path):
    model = tiny_vision.save(tmp_path / "model")
    with (
        serving.server(model, tmp_path / "served") as url,
        serving.aimed_at(url),
        pytest.raises(InputError, match="only text"),
    ):
        runs.train(model, tmp_path / "run", **IN_ENV, **TINKER)
