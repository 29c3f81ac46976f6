"""Runs with images on a real Ray, which covey starts on this machine."""

import pytest

from covey.errors import InputError
from tests import tiny_vision
from tests.backends.distributed import support
from tests.image_runs import IN_ENV, TOWER, WITH_IMAGES

pytestmark = pytest.mark.backends


def test_ranks_and_a_replica_match_one_process_on_images_in_observations(tmp_path):
    model = tiny_vision.save(tmp_path / "model", "qwen2_5_vl")
    on_ray = {"learner": {"backend": "ray"}, "sampler": {"backend": "ray"}}
    case, layout = support.settings(WITH_IMAGES, IN_ENV), support.merge(support.layout(2), on_ray)
    support.assert_like_one_process(model, tmp_path, case, [layout])


def test_a_tower_that_a_merged_sync_would_leave_out_is_refused(tmp_path):
    model = tiny_vision.save(tmp_path / "model")
    merged = {"sampler": {"backend": "ray", "sync": "merged"}}
    with pytest.raises(InputError, match=r"sampler\.sync: .*vision_model"):
        support.train(model, tmp_path / "run", WITH_IMAGES, TOWER, merged)
    assert not (tmp_path / "run").exists()
