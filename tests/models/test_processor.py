import json
import pickle
from pathlib import Path

import pytest

from covey.config import load
from covey.errors import InputError
from covey.run.record import build_record, experiment_changes
from covey.training.components import model_source
from tests import tiny, tiny_vision


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    families = ("smolvlm", "qwen2_5_vl", "gemma3")
    return {name: tiny_vision.save(tmp_path_factory.mktemp(name), name) for name in families}


def source_of(model, **settings):
    return model_source(load({"model": model, **settings}))


def shapes(processor):
    picture = tiny_vision.picture(0, (48, 16))
    inputs = processor(text=processor.image_token, images=[picture], return_tensors="pt")
    return inputs["input_ids"].shape, inputs["pixel_values"].shape


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("smolvlm", {"do_image_splitting": False}),
        ("qwen2_5_vl", {"max_pixels": 100}),
        ("qwen2_5_vl", {"size": {"shortest_edge": 16, "longest_edge": 100}}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
    ],
)
def test_options_take_effect_here_and_in_another_process(folders, family, options):
    source = source_of(folders[family], processor=options)
    plain = shapes(source_of(folders[family]).processor)
    assert plain == shapes(tiny_vision.processor(family))
    assert shapes(source.processor) != plain
    assert shapes(pickle.loads(pickle.dumps(source)).processor) == shapes(source.processor)


def test_a_size_overrules_saved_bounds_and_video_settings_are_saved_again(tmp_path):
    folder = Path(tiny_vision.save(tmp_path / "model", "qwen2_5_vl"))
    file = folder / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 256}))
    (folder / "video_preprocessor_config.json").write_text('{"fps": 7}')
    size = {"shortest_edge": 16, "longest_edge": 100}
    source_of(str(folder), processor={"size": size}).processor.save_pretrained(tmp_path / "out")
    saved = json.loads((tmp_path / "out" / "processor_config.json").read_text())
    assert saved["image_processor"]["size"] == size
    assert saved["video_processor"]["fps"] == 7
    assert saved["processor_class"] == "Qwen2_5_VLProcessor"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do_image_spliting": False}, "Did you mean 'do_image_splitting'"),
        ({"max_pixels": 100}, "processor.max_pixels: Idefics3Processor has no such option"),
        ({"revision": "x"}, "processor.revision"),
        ({"do_image_splitting": "no"}, "processor.do_image_splitting cannot be 'no'"),
    ],
)
def test_a_bad_option_is_refused(folders, options, message):
    with pytest.raises(InputError, match=message):
        source_of(folders["smolvlm"], processor=options)


def test_a_model_without_a_tower_or_a_processor_is_named(tmp_path):
    text = tiny.save(tmp_path / "text")
    with pytest.raises(InputError, match="text has no vision tower"):
        source_of(str(text), processor={"do_resize": False})
    folder = tiny_vision.save(tmp_path / "bare")
    for file in Path(folder).glob("*processor_config.json"):
        file.unlink()
    source = source_of(folder)
    with pytest.raises(InputError, match="bare has no processor"):
        _ = source.processor


def test_a_loaded_model_takes_its_processor_in_place_of_a_tokenizer():
    model, processor = tiny_vision.model("smolvlm"), tiny_vision.processor("smolvlm")
    assert source_of(model, tokenizer=processor).processor is processor
    with pytest.raises(InputError, match="needs its processor"):
        _ = source_of(model, tokenizer=processor.tokenizer).processor


def test_a_resume_compares_the_options_and_an_older_record_has_none(folders):
    def record(**settings):
        loaded = load({"model": folders["smolvlm"], **settings})
        return build_record(loaded, algorithm={}, steps=1, data_fingerprint="")

    older = {key: value for key, value in record().items() if key != "processor"}
    assert experiment_changes(older, record()) == []
    changed = record(processor={"do_image_splitting": False})
    assert experiment_changes(older, changed) == [
        "processor.do_image_splitting: was null, is false"
    ]
