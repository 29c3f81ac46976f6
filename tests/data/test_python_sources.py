import itertools

import numpy as np
import pytest

from covey import data
from covey.config import load
from covey.data import python_sources
from covey.data.examples import gold
from covey.errors import InputError

arrow = pytest.importorskip("pyarrow")
datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")
parquet = pytest.importorskip("pyarrow.parquet")


def golds(source):
    return [gold(example) for example in data.load(source, "data.train")]


@pytest.mark.parametrize("width", ["float16", "float32", "float64"])
def test_a_binary_float_reads_as_its_shortest_decimal(width, tmp_path):
    numbers = np.array([0.1, 42], width)
    for cells, expected in ((numbers, ["0.1", "42"]), ([numbers] * 2, [[0.1, 42]] * 2)):
        frame = pandas.DataFrame({"prompt": ["Q", "R"], "answer": cells})
        table = arrow.Table.from_pandas(frame)
        parquet.write_table(table, path := tmp_path / "a.parquet")
        dataset = datasets.Dataset(table)
        dicts = [{"prompt": "Q", "answer": cell} for cell in cells]
        for source in (frame, table, path, dataset, dataset.to_iterable_dataset(), dicts):
            assert repr(golds(source)) == repr(expected)


def test_a_json_number_stays_as_typed(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "Q", "answer": 42.0}')
    assert golds(path) == ["42.0"]


def test_a_data_frame_is_a_source_or_what_a_function_returns():
    frame = pandas.DataFrame({"id": ["x", "y"], "prompt": ["Q", "R"], "answer": [7, None]})
    settings = load({"model": "m", "data": {"train": frame.set_index("id")}}).data
    assert [(e.id, e.answer) for e in data.training_rows(settings, 0)] == [("x", "7"), ("y", None)]
    assert golds([frame, lambda: frame]) == ["7", None] * 2
    assert data.storable(frame) == "<a DataFrame of 2 rows>"


def test_an_endless_iterable_data_set_is_refused(monkeypatch):
    monkeypatch.setattr(python_sources, "MAX_STREAMED_ROWS", 50)
    endless = datasets.IterableDataset.from_generator(
        lambda: ({"prompt": "Q", "answer": n} for n in itertools.count())
    )
    assert golds(endless.take(3)) == ["0", "1", "2"]
    with pytest.raises(InputError, match="has not ended after 50 rows"):
        golds(endless)
