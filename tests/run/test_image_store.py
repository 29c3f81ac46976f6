"""A run folder holds each image once, and only for as long as a log refers to it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from covey.run import RunFolder, logs, resuming
from covey.run.image_store import ImageStore
from covey.types import Evaluation
from tests.run.folders import (
    contents,
    group_with_images,
    lines,
    names,
    picture,
    record,
    train,
    write_weights,
)

HELD_OUT, ALWAYS, *BY_STEP = map(picture, range(5))


def three_steps(path, **keywords):
    with resuming.open_run(RunFolder(path), record(**keywords)) as folder:
        folder.add_evaluation(Evaluation(0, 0.5, {}, [group_with_images(HELD_OUT)]))
        for step, image in enumerate(BY_STEP, 1):
            folder.commit(step, [group_with_images(ALWAYS, image, ALWAYS)] * 2, {}, [])
            folder.save_checkpoint(step, {}, write_weights)


def files_of(*images):
    return {f"{image.digest}.png": image.read() for image in images}


def test_logs_refer_to_one_copy_by_a_path_that_survives_a_move(tmp_path):
    three_steps(tmp_path / "run")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert contents(moved / "images") == files_of(HELD_OUT, ALWAYS, *BY_STEP)

    first = lines(moved / "rollouts/step-000002.jsonl")[0]
    link = first["prompt"][0]["content"][0]["image"]
    assert (moved / "rollouts" / link).read_bytes() == ALWAYS.read()
    assert first["image_spans"] == [{"image": link, "start": 0, "end": 1}]
    observed = first["messages"][2]["content"][0]["image"]
    assert (moved / "rollouts" / observed).read_bytes() == BY_STEP[1].read()
    [link] = lines(moved / "evals/step-000000.jsonl")[0]["images"]
    assert (moved / "evals" / link).read_bytes() == HELD_OUT.read()


def test_an_image_goes_with_the_last_log_that_has_it(tmp_path):
    three_steps(tmp_path / "one", checkpoint={"keep_rollouts": 1})
    assert contents(tmp_path / "one/images") == files_of(HELD_OUT, ALWAYS, BY_STEP[-1])


def test_an_image_that_was_pruned_is_stored_again(tmp_path):
    store = ImageStore(tmp_path)
    store.add(ALWAYS)
    store.prune([])
    assert not names(tmp_path)
    assert store.add(ALWAYS).read_bytes() == ALWAYS.read()


def test_a_run_on_text_has_no_folder_of_images(tmp_path):
    train(tmp_path, [1, 2], [2], checkpoint={"keep_rollouts": 1})
    assert "images" not in names(tmp_path)


def test_a_run_that_fails_before_its_first_step_leaves_no_image(tmp_path):
    with pytest.raises(KeyError), resuming.open_run(RunFolder(tmp_path / "run"), record()) as run:
        run.add_evaluation(Evaluation(0, 0.5, {}, [group_with_images(HELD_OUT)]))
        raise KeyError
    assert not names(tmp_path)


def test_several_writers_may_add_one_image_at_once(tmp_path):
    image = picture(0, (400, 400))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: ImageStore(tmp_path).add(image), range(32)))
    assert contents(tmp_path) == files_of(image)


@pytest.mark.parametrize(("kind", "suffix"), [("JPEG", "jpg"), ("WEBP", "webp"), ("TIFF", "tiff")])
def test_completions_outside_a_run_have_their_images_beside_them(tmp_path, kind, suffix):
    image = picture(0, kind=kind)
    logs.save_completions(Evaluation(0, 1, {}, [group_with_images(image)]), tmp_path / "a.jsonl")
    [link] = lines(tmp_path / "a.jsonl")[0]["images"]
    assert link == f"a-images/{image.digest}.{suffix}"
    assert (tmp_path / link).read_bytes() == image.read()
