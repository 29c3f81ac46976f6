"""Rows with images: their forms, their places in the prompt, and their part in a row's identity."""

import base64
import io
import json
import shutil
import zipfile

import PIL.Image
import pytest

from covey import data
from covey.cli import main
from covey.config.sections import DataSettings
from covey.data import downloads, row_images
from covey.errors import InputError
from covey.images import as_pil, images_in
from tests import tiny_vision
from tests.stand_in import serving

COLOURS = {"red": (255, 0, 0), "blue": (0, 0, 255)}


def png(colour):
    PIL.Image.new("RGB", (4, 3), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


RED, BLUE = png("red"), png("blue")
RED_URL = f"data:image/png;base64,{base64.b64encode(RED).decode()}"
BARE = {"type": "image"}


def text(words):
    return {"type": "text", "text": words}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def read(rows, **settings):
    return data.training_rows(DataSettings(train=rows, **settings), 0)


def shown(example):
    """The prompt with `[red]` for a red image, and `|` between messages."""
    names = {value: name for name, value in COLOURS.items()}

    def spelt(part):
        if part["type"] == "text":
            return part["text"]
        return f"[{names[part['image'].open().getpixel((0, 0))]}]"

    contents = (message["content"] for message in example.messages)
    return "|".join(
        each if isinstance(each, str) else "".join(map(spelt, each)) for each in contents
    )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set" / "pictures").mkdir(parents=True)
    for name in COLOURS:
        (tmp_path / "set" / "pictures" / f"{name}.png").write_bytes(png(name))
    return tmp_path / "set"


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": "Q", "image": RED}, "[red]Q"),
        ({"prompt": "Q", "Images": [RED, None, {"bytes": BLUE, "path": None}]}, "[red][blue]Q"),
        ({"prompt": "Q", "images": [{"image": RED_URL}], "image_url": "elsewhere"}, "[red]Q"),
        (
            {"prompt": "Q", "image": PIL.Image.new("RGB", (2, 2), "blue"), "system": "Be brief."},
            "Be brief.|[blue]Q",
        ),
        ({"prompt": "Is <image> as <image>?", "images": [RED, BLUE]}, "Is [red] as [blue]?"),
        ({"prompt": "What is <image>?", "images": [], "image": ""}, "What is <image>?"),
        ({"prompt": "Q", "image": {"bytes": None, "path": None}}, "Q"),
        (
            {"prompt": user(text("A"), BARE, text("B"), BARE), "images": [RED, BLUE]},
            "A[red]B[blue]",
        ),
        ({"prompt": user(BARE | {"text": None, "image": None}), "image": RED}, "[red]"),
        ({"prompt": user(BARE | {"image": BLUE}, BARE), "image": RED}, "[blue][red]"),
        ({"prompt": user(BARE | {"url": RED_URL}, text("A"), text("B"))}, "[red]A\nB"),
        ({"messages": user({"type": "image_url", "image_url": {"url": RED_URL}})}, "[red]"),
        ({"messages": user({"type": "input_image", "image_url": RED_URL})}, "[red]"),
        ({"messages": user({"image": RED}, {"text": "Q"})}, "[red]Q"),
        ({"conversations": [{"from": "human", "value": "<image>\nQ"}], "image": RED}, "[red]\nQ"),
        ({"instruction": user(BARE, text("Q")), "input": "I", "image": RED}, "[red]Q\n\nI"),
        ({"query": "Q", "history": [["A", "B"]], "image": RED}, "[red]A|B|Q"),
        ({"prompt": user(BARE | {"index": 1}, BARE), "images": [RED, BLUE]}, "[blue][red]"),
        ({"prompt": user(BARE | {"index": 0}, BARE | {"index": 0}), "image": RED}, "[red][red]"),
    ],
)
def test_each_usual_form_is_read(row, expected):
    assert shown(*read([row])) == expected


@pytest.mark.parametrize(
    ("row", "settings", "expected"),
    [
        ({"prompt": "Q", "image": RED}, {"template": "T {prompt} U"}, "[red]T Q U"),
        ({"prompt": user(BARE, text("Q")), "image": RED}, {"template": "T {prompt}"}, "[red]T Q"),
        ({"prompt": user(text("Q"), BARE), "image": RED}, {"template": "T {prompt}!"}, "T Q[red]!"),
        ({"prompt": user(text("Q"), BARE), "image": RED, "x": 1}, {"template": "{x}"}, "[red]1"),
        (
            {"image": RED, "x": "dots"},
            {"template": "Count {x} in {image}."},
            "Count dots in [red].",
        ),
        ({"prompt": user(BARE, text("Q")), "image": RED}, {"system": "On {prompt}"}, "On Q|[red]Q"),
        (
            {"prompt": user(BARE, text("Q")), "image": RED, "c": "C"},
            {"columns": {"context": "c"}},
            "[red]C\n\nQ",
        ),
        (
            {"prompt": "Q", "a": RED, "b": {"c": BLUE}},
            {"columns": {"images": ["b.c", "a"]}},
            "[blue][red]Q",
        ),
        ({"x": {"y": user(BARE)}, "image": RED}, {"columns": {"prompt": "x.y"}}, "[red]"),
        ({"prompt": "Q", "image": "missing.png"}, {"columns": {"ignore": "image"}}, "Q"),
    ],
)
def test_images_keep_their_place_under_the_settings(row, settings, expected):
    assert shown(*read([row], **settings)) == expected


@pytest.mark.parametrize(
    ("prompt", "settings", "expected"),
    [
        ("Q", {"template": "B {b} A {a}"}, "B [blue] A [red]"),
        ("Q", {"template": "{prompt} {a}"}, "[blue]Q [red]"),
        ("Is <image> it?", {"template": "B {b} {prompt}"}, "B [blue] Is [red] it?"),
        (user(text("Q"), BARE), {"template": "A {a} {prompt}"}, "A [red] Q[blue]"),
        ("Q", {"template": "{b} <image> {prompt}"}, "[blue] [red] Q"),
        ("Q", {"system": "Map {b}"}, "Map [blue]|[red]Q"),
        (
            [{"role": "system", "content": "S"}, *user(text("Q"))],
            {"system": "{b}"},
            "S|[red][blue]Q",
        ),
    ],
)
def test_a_field_shows_its_own_image_and_the_rest_are_placed(prompt, settings, expected):
    row = {"prompt": prompt, "a": RED, "b": BLUE}
    assert shown(*read([row], columns={"images": ["a", "b"]}, **settings)) == expected


def test_a_field_without_images_is_empty_and_another_list_is_text():
    rows = [{"prompt": "Q", "images": cell, "hints": []} for cell in ([RED], [], "[]", None)]
    examples = read(rows, template="{images}{prompt}{hints}")
    assert [*map(shown, examples)] == ["[red]Q[]", "Q[]", "Q[]", "Q[]"]


@pytest.mark.parametrize("prompt", ["<image>Q", user(BARE, text("Q"))])
def test_one_image_with_two_places_is_refused(prompt):
    with pytest.raises(InputError, match=r"has 0 images .* besides 1"):
        read([{"prompt": prompt, "image": RED}], template="See {image}: {prompt}")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "image": "missing.png"}, "in 'image', there is no image file"),
        ({"prompt": user(BARE | {"image": RED[:-30]})}, "in 'prompt', the image is damaged"),
        ({"prompt": "Q", "images": [{"name": "x"}]}, "is not an image"),
        ({"prompt": "<image><image>", "image": RED}, "2 of <image>, and the row has 1 image"),
        ({"prompt": user(BARE), "images": [RED, BLUE]}, "the row has 2 images"),
        ({"prompt": user(BARE | {"image": BLUE}), "image": RED}, "no place for"),
        ({"prompt": "Q", "image": RED, "images": [BLUE]}, "could both"),
        ({"prompt": "<image>Q", "image": None}, "1 of <image>, and the row has 0 images"),
        ({"prompt": "Q", "board": tiny_vision.picture(0)}, "data.columns.images=board"),
        ({"prompt": "Q", "scans": [RED]}, "data.columns.images=scans"),
        ({"prompt": "Q", "plot": {"bytes": RED, "path": None}}, "data.columns.images=plot"),
        ({"prompt": "Q", "file_name": "0001.JPG"}, "data.columns.images=file_name"),
        ({"prompt": "Q", "photo": RED_URL}, "data.columns.images=photo"),
        ({"prompt": "Q", "board": RED_URL}, "data.columns.images=board"),
        ({"prompt": "Q", "b64": [None, RED_URL.partition(",")[2]]}, "data.columns.images=b64"),
        ({"prompt": "Q", "imagePath": "gone.png"}, "data.columns.images=imagePath"),
        ({"prompt": user(BARE | {"index": 1}), "image": RED}, '"index" 1'),
        ({"prompt": "Q", "image": RED, "mask": {"bytes": RED[:-30], "path": None}}, "in 'mask'"),
        ({"prompt": "Q", "image_1": RED, "image_2": None}, "data.columns.images=image_1,image_2"),
        ({"prompt": "Q", "image": RED, "image_2": BLUE}, "data.columns.images=image,image_2"),
        (
            {"prompt": [*user(text("Q")), {"role": "assistant", "content": [{"image": RED}]}]},
            "cannot write an image",
        ),
    ],
)
def test_a_bad_row_is_refused_with_its_place(row, cause):
    fine = {"prompt": "Q", "image": RED}
    with pytest.raises(InputError, match=r"^data\.train: row 71: ") as caught:
        read([*[fine] * 70, row, *[fine] * 70])
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("row", "columns", "prompt"),
    [
        ({"prompt": "Q", "board": RED}, {"images": ["board"]}, "[red]Q"),
        ({"prompt": "Q", "board": RED}, {"ignore": ["board"]}, "Q"),
        ({"prompt": "Q", "image": RED, "mask": BLUE}, {}, "[red]Q"),
        ({"prompt": "Q", "answer": "a.png", "file_name": "a.py", "blob": b"abc"}, {}, "Q"),
        ({"prompt": "Is <image> a tag of SVG?"}, {}, "Is <image> a tag of SVG?"),
        ({"prompt": "Add an <image> tag", "file": "logo.png"}, {}, "Add an <image> tag"),
        ({"prompt": "Q", "files": [{"path": "a.png", "bytes": 9}]}, {}, "Q"),
        ({"prompt": "Q", "files": [{"path": "a.png", "bytes": None}]}, {}, "Q"),
        ({"prompt": "Q", "picked": "a.png", "filenames": ["a.py", "b.png"]}, {}, "Q"),
        ({"prompt": "Q", "icon": "data:image/svg+xml,%3Csvg/%3E", "answer": RED_URL}, {}, "Q"),
        ({"prompt": "Q", "image": {"bytes": RED[:-30], "path": None}}, {"ignore": ["image"]}, "Q"),
    ],
)
def test_a_row_that_loses_no_image_is_read(row, columns, prompt):
    [example] = read([row], columns=columns)
    assert shown(example) == prompt and example.columns.keys() == row.keys()


@pytest.mark.parametrize(
    ("prompt", "path"), [("Q", "pictures/red.png"), ("<image>\nQ", "elsewhere/red.png")]
)
def test_an_images_path_is_noticed_under_any_name(folder, prompt, path):
    with pytest.raises(InputError, match=r"data\.columns\.images=xray"):
        read(write(folder / "a.jsonl", {"prompt": prompt, "xray": path}))


def test_a_usual_column_is_not_lost_beside_a_chosen_one():
    rows = [{"prompt": "Q", "photo": RED}, {"prompt": "Q", "image": BLUE}]
    with pytest.raises(InputError, match=r"(?s)row 2: .*images=photo,image"):
        read(rows, columns={"images": ["photo"]})
    assert [*map(shown, read(rows, columns={"images": ["photo", "image"]}))] == [
        "[red]Q",
        "[blue]Q",
    ]


def test_an_image_is_no_context():
    with pytest.raises(InputError, match=r"'board' holds an image.*data\.columns\.images"):
        read([{"prompt": "Q", "board": tiny_vision.picture(0)}], columns={"context": "board"})


@pytest.mark.parametrize(
    "row_of",
    [
        lambda level: {"image": PIL.Image.new("RGB", (2, 2), (level, 0, 0))},
        lambda level: {"prompt": "Q", "info": {"masks": [PIL.Image.new("I;16", (2, 2), level)]}},
    ],
)
def test_an_environments_rows_differ_by_their_pil_images(row_of):
    def split(*levels, **settings):
        rows = [*map(row_of, levels)]
        return data.split_rows(DataSettings(train=rows, **settings), 0, needs_prompt=False)

    first, again, other = (data.fingerprint(split(level)[0]) for level in (1, 1, 2))
    assert first == again != other
    assert [*map(len, split(1, 2, 3, holdout=1))] == [2, 1]


def test_an_image_in_a_zip_file_is_read(folder):
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        archive.writestr("in/red.png", RED)
    cell = {"bytes": None, "path": f"zip://in/red.png::{folder / 'all.zip'}"}
    [example] = read([{"prompt": "Q", "image": cell, "mask": cell}])
    assert shown(example) == "[red]Q" and example.columns["mask"].read() == RED
    causes = {
        f"zip://gone.png::{folder / 'all.zip'}": "cannot read",
        "zip://red.png::http://127.0.0.1:9/all.zip": "not on this machine",
    }
    for path, cause in causes.items():
        with pytest.raises(InputError, match=f"row 1: in 'image', .*{cause}"):
            read([{"prompt": "Q", "image": path}])


def test_a_missing_file_is_refused_with_where_paths_start(folder):
    with pytest.raises(InputError) as caught:
        read(write(folder / "a.jsonl", {"prompt": "Q", "image": "set/pictures/red.png"}))
    for fact in (f"folder, {folder}.", "data.columns.images", "data.columns.ignore=image"):
        assert fact in str(caught.value)


def test_paths_in_a_history_start_at_the_data_file(folder):
    history = [*user(BARE | {"image": "pictures/red.png"}), {"role": "assistant", "content": "A"}]
    rows = [{"query": "Q", "history": cell} for cell in (history, json.dumps(history))]
    assert [*map(shown, read(write(folder / "a.jsonl", *rows)))] == ["[red]|A|Q"] * 2


def test_a_columns_image_is_not_put_into_a_history_that_has_its_own():
    history = [*user(BARE | {"image": BLUE}), {"role": "assistant", "content": "A"}]
    with pytest.raises(InputError, match="images of their own"):
        read([{"query": "Q", "history": history, "image": RED}])


def test_an_ignored_column_stays_as_it_is_written():
    cell = {"bytes": RED, "path": None}
    [example] = read([{"prompt": "Q", "thumbnail": cell}], columns={"ignore": ["thumbnail"]})
    assert example.columns["thumbnail"] == cell


def test_an_environment_may_show_any_columns_image():
    [example] = data.load([{"prompt": "Q", "board": RED}], "data.train", needs_prompt=False)
    assert example.columns["board"] == RED


def test_an_environments_row_without_a_prompt_keeps_its_image_column():
    [example] = data.load([{"image": "python:3.12"}], "data.train", needs_prompt=False)
    assert example.columns == {"image": "python:3.12"}


def test_paths_start_at_the_data_file(folder, caplog):
    (folder / "train.csv").write_text(
        "prompt,images\nA,pictures/red.png\nB,\"['pictures/blue.png', 'pictures/red.png']\"\nC,\n"
    )
    assert [*map(shown, read(str(folder)))] == ["[red]A", "[blue][red]B", "C"]
    assert not caplog.records


def test_a_function_may_reuse_its_row_and_its_picture():
    def rows():
        row, picture = {}, PIL.Image.new("RGB", (2, 2))
        for name, colour in [*COLOURS.items(), ("none", None), ("red", COLOURS["red"])]:
            picture.paste(colour or 0, (0, 0, 2, 2))
            row.update(prompt=name, image=colour and picture)
            yield row

    assert [*map(shown, read(rows))] == ["[red]red", "[blue]blue", "none", "[red]red"]


def test_images_past_the_memory_limit_are_read_back_from_disk(monkeypatch):
    monkeypatch.setattr(row_images, "_BYTES_IN_MEMORY", len(RED) + 1)
    examples = read([{"prompt": "Q", "image": each} for each in (RED, BLUE, RED)])
    assert [images_in(each.messages)[0].read() for each in examples] == [RED, BLUE, RED]


def test_the_fingerprint_goes_by_content_and_not_by_name(folder, tmp_path):
    row = {"prompt": user(BARE | {"path": "pictures/blue.png"}, BARE), "image": "pictures/red.png"}
    first = data.fingerprint(read(write(folder / "a.jsonl", row)))
    moved = shutil.copytree(folder, tmp_path / "moved")
    assert data.fingerprint(read(str(moved / "a.jsonl"))) == first
    assert data.fingerprint(read([{"prompt": user({"image": BLUE}, BARE), "image": RED}])) == first
    (moved / "pictures" / "red.png").write_bytes(BLUE)
    assert data.fingerprint(read(str(moved / "a.jsonl"))) != first


def test_one_text_with_two_images_is_two_questions():
    rows = [{"prompt": "Q", "image": RED}, {"prompt": "Q", "image": BLUE}, {"prompt": "Q"}]
    assert data.overlap(read(rows[:1]), read([*rows, {"prompt": "q", "images": [RED_URL]}])) == 2
    trained, held_out = data.split_rows(DataSettings(train=rows[:2] * 2, holdout=1), 0)
    assert len(held_out) == 2
    assert {*map(shown, trained)}.isdisjoint(map(shown, held_out))


def test_a_url_is_fetched_only_if_allowed(monkeypatch):
    asked = []

    def answer(request):
        asked.append(request.path)
        return {"/red": (200, RED), "/moved": (302, b"", {"location": "/red"})}.get(
            request.path, (404, b"")
        )

    with serving(answer) as url:
        part = {"type": "image_url", "image_url": {"url": f"{url}/moved"}}
        rows = [{"prompt": "Q", "image": f"{url}/red"}] * 2 + [{"prompt": user(part)}]
        for row in rows:
            with pytest.raises(InputError, match=r"row 1: .*data\.fetch_images=true"):
                read([row])
        assert not asked
        assert [*map(shown, read(rows, fetch_images=True))] == ["[red]Q", "[red]Q", "[red]"]
        assert sorted(asked) == ["/moved", "/red", "/red"]
        with pytest.raises(InputError, match=r"row 1: .*answered 404") as caught:
            read([{"prompt": "Q", "image": f"{url}/gone?token=hush"}], fetch_images=True)
        assert "hush" not in str(caught.value)
        monkeypatch.setattr(downloads, "MAX_BYTES", 10)
        with pytest.raises(InputError, match="more than 10 bytes"):
            read(rows, fetch_images=True)


@pytest.mark.backends
def test_a_datasets_feature_gives_its_files_undecoded(folder):
    from datasets import Dataset, Features, Image, List, Value

    part = {"type": Value("string"), "text": Value("string"), "image": Image()}
    chat = List({"role": Value("string"), "content": List(part)})
    parts = user(BARE | {"image": {"bytes": BLUE, "path": None}}, BARE, text("Q"))
    rows = [{"prompt": parts, "images": [str(folder / "pictures" / "red.png")]}]
    rows[0]["depth"] = PIL.Image.new("F", (2, 2), 7.5)
    dataset = Dataset.from_list(rows, Features(prompt=chat, images=List(Image()), depth=Image()))
    dataset.save_to_disk(folder / "saved")
    dataset.to_parquet(folder / "a.parquet")
    stream = dataset.to_iterable_dataset()
    for source in (dataset, stream, dataset.to_pandas(), folder / "saved", folder / "a.parquet"):
        [example] = read(source)
        assert shown(example) == "[blue][red]Q"
        assert [image.read() for image in images_in(example.messages)] == [BLUE, RED]
        assert as_pil(example.columns["depth"]).getpixel((0, 0)) == 7.5
    assert isinstance(dataset[0]["images"][0], PIL.Image.Image)


def test_covey_data_names_the_images_and_its_json_reads_back(folder, tmp_path, capsys):
    file = write(folder / "a.jsonl", {"prompt": "Q", "images": ["pictures/blue.png", RED_URL]})

    def covey_data(*options):
        with pytest.raises(SystemExit, match="0"):
            main(["data", f"data.train={file}", *options])
        return capsys.readouterr().out

    printed = "".join(covey_data().split())
    assert "2,ofwhich2differ" in printed
    assert "blue.png,4x3][image,4x3]Q" in printed
    (tmp_path / "again.jsonl").write_text(covey_data("--json"))
    assert shown(*read(tmp_path / "again.jsonl")) == "[blue][red]Q"


@pytest.mark.backends
def test_covey_sample_shows_the_model_its_images(tmp_path, capsys):
    tiny_vision.save(tmp_path / "model", "smolvlm")

    def sample(*files, settings=()):
        options = [*settings, *(f"--image={tmp_path / file}" for file in files)]
        with pytest.raises(SystemExit) as ended:
            main(
                [
                    "sample",
                    str(tmp_path / "model"),
                    "Q",
                    "--temperature=0",
                    "--max-tokens=12",
                    *options,
                ]
            )
        return ended.value.code, *capsys.readouterr()

    for seed in range(2):
        tiny_vision.picture(seed).save(tmp_path / f"{seed}.png")
    replies = [sample(*files) for files in ([], ["0.png"], ["1.png"], ["0.png", "1.png"])]
    assert [status for status, _, _ in replies] == [0] * 4
    assert len({text for _, text, _ in replies}) == 4
    assert sample("0.png", settings=["data.template={image}{prompt}"])[:2] == replies[1][:2]
    status, _, error = sample("none.png")
    assert status and "--image: there is no image file" in error
