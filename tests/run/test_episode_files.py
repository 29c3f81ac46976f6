import json
import math
from dataclasses import MISSING, asdict, fields
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file

from covey.run import episode_files
from covey.run.image_store import ImageStore
from covey.types import Episode, ImageSpan, ReplyParts, TopK, Turn
from tests.run.folders import picture, showing


@pytest.fixture
def images(tmp_path):
    return ImageStore(tmp_path / "images")


def full_episode(**changes):
    def floats(*shape):
        return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))

    values = {
        "tokens": [5, 6, 70_000, 8],
        "mask": [0, 0, 1, 1],
        "logprobs": floats(2),
        "entropy": floats(2).abs(),
        "head": TopK(torch.tensor([[1, -1], [3, 4]]), floats(2, 2), torch.tensor([True, False])),
        "text": "é \ud800 \x00",
        "finish": "stop",
        "version": 3,
        "rewards": {"a": 0.1, "b": None},
        "reward": 1 / 3,
        "old_logprobs": floats(2, 3)[:, 0],
        "old_untruncated": floats(2),
        "reference_logprobs": torch.tensor([-math.inf, -1.0]),
        "advantage": -0.25,
        "token_advantages": floats(2).double(),
        "teacher_logprobs": torch.tensor([math.nan, -1.0]),
        "routes": torch.arange(12, dtype=torch.int16).reshape(3, 2, 2),
        "turns": [Turn(1, 0.5), Turn(1, 1.0, "length", done=True)],
        "messages": [{"role": "tool", "content": "{}"}, *showing(picture(1))],
        "env_info": {"at": (1, 2), "seen": {3}, 4: [b"\xff", math.inf], "tensor": {"dict": []}},
        "tools": [{"type": "function", "function": {"name": "add"}}],
        "failure": "it fell over",
        "errors": {"b": "time-out"},
        "skipped": True,
        "parts": ReplyParts("4", "2 + 2", reasoned_first=True),
        "earlier_replies": [{"role": "assistant", "content": "", "reasoning_content": "hm"}],
        "branch_starts": [3],
        "branch_order": [1, 0],
        "first_request": [{"role": "user", "content": "a"}],
        "last_turn": 0,
        "images": (ImageSpan(picture(1), 0, 2),),
        "branch_messages": [[{"role": "user", "content": "a"}], [{"role": "user", "content": "b"}]],
    }
    return Episode(**values | changes)


def test_every_field_comes_back_exactly(tmp_path, images):
    full = full_episode()
    failed = Episode([], [], torch.empty(0), None, None, "", "stop", 0, failure="no reset")
    for field in fields(Episode):  # A new field must be added above.
        if field.name == "trl":  # It holds a live object, only for the rewards.
            continue
        default = field.default if field.default_factory is MISSING else field.default_factory()
        assert repr(getattr(full, field.name)) != repr(default), field.name
    episode_files.write(tmp_path / "file", [[full, failed], [], [full]], images, {"seconds": 2})

    groups, about = episode_files.read(tmp_path / "file", images)
    image = groups[0][0].images[0].image
    assert (image.size, image.read()) == (picture(1).size, picture(1).read())
    assert (list(map(len, groups)), about) == ([2, 0, 1], {"seconds": 2})
    for found, written in zip([*groups[0], *groups[2]], [full, failed, full], strict=True):
        for name, value in vars(written).items():
            loaded = getattr(found, name)
            if isinstance(value, TopK):
                loaded, value = asdict(loaded), asdict(value)
            elif not isinstance(value, torch.Tensor):
                assert loaded == value and type(loaded) is type(value)
                continue
            torch.testing.assert_close(loaded, value, atol=0, rtol=0, equal_nan=True)


def test_an_object_is_never_pickled(tmp_path, images):
    info = {"path": Path("x"), "board": numpy.eye(2), "count": numpy.int64(3)}
    episode_files.write(tmp_path / "file", [[full_episode(env_info=info)]], images)
    [[found]], _ = episode_files.read(tmp_path / "file", images)
    assert found.env_info == {"path": repr(Path("x")), "board": [[1, 0], [0, 1]], "count": 3}


def test_a_file_that_is_cut_or_changed_anywhere_is_refused(tmp_path, images):
    episode_files.write(file := tmp_path / "file", [[full_episode()]], images)
    whole = file.read_bytes()
    data = 8 + int.from_bytes(whole[:8], "little")
    changed = (
        whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(data, len(whole), 7)
    )
    for content in [b"", whole[:-1], whole[:data], *changed]:
        file.write_bytes(content)
        with pytest.raises(episode_files.DamagedFile):
            episode_files.read(file, images)


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"")])
def test_a_lost_image_is_named_and_the_next_write_mends_it(tmp_path, images, damage):
    episode_files.write(file := tmp_path / "file", [[full_episode()]], images)
    [stored] = images.path.iterdir()
    damage(stored)
    with pytest.raises(episode_files.DamagedFile, match=stored.name):
        episode_files.read(file, images)
    episode_files.write(file, [[full_episode()]], ImageStore(images.path))
    assert stored.read_bytes() == picture(1).read()


def test_the_names_in_a_file_are_those_of_format_1(tmp_path, images):
    def first_episode(path):
        groups = json.loads(load_file(path)["json"].numpy().tobytes())["groups"]
        return groups[0][0]["Episode"]

    episode_files.write(tmp_path / "new", [[full_episode()]], images)
    [released] = (Path(__file__).parent / "format-1").rglob("episodes-*.safetensors")
    old, new = first_episode(released), first_episode(tmp_path / "new")
    assert old.keys() <= new.keys()
    assert old["turns"][0]["Turn"].keys() == new["turns"][0]["Turn"].keys()
    assert new["head"]["Head"].keys() == {"ids", "logprobs", "complete"}
