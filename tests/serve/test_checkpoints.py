"""The keys of `checkpoint.json`, which earlier versions of the server wrote too."""

import json

import pytest

pytestmark = pytest.mark.backends

SAVED = {
    "path": "tinker://ab12:train:0/weights/one",
    "base_model": "owner/model",
    "fingerprint": "f00d",
    "shape": {"rank": 4, "alpha": 4, "train_attn": True, "train_mlp": True, "train_unembed": False},
    "time": 1700000000.5,
    "expires": None,
    "user_metadata": {"step": "1"},
}


def test_a_saved_checkpoint_is_read_and_written_with_the_same_keys(tmp_path):
    from covey.serve.checkpoints import SavedWeights

    file = tmp_path / "ab12-train-0" / "weights" / "one" / "checkpoint.json"
    file.parent.mkdir(parents=True)
    file.write_text(json.dumps(SAVED))
    store = SavedWeights(tmp_path)
    [info] = store.infos()
    assert (info.spec.rank, info.spec.train_unembed, info.kind) == (4, False, "weights")
    store.delete(info.path)
    store.save(info, lambda folder: None)
    assert json.loads(file.read_text()) == SAVED
