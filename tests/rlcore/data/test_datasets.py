"""Data that is in memory, saved by the `datasets` library, or named on the hub."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

from rlcore.data.digests import Digests
from rlcore.data.errors import DataError
from rlcore.data.files import find_files
from rlcore.data.rows import read_rows
from rlcore.settings.schema.data import DataSettings
from rlcore.user_code.provided import providing

ROWS = [
    {"prompt": [{"role": "user", "content": "2 + 3?"}], "ground_truth": "05", "tags": [1, 2], "note": "é"},
    {"prompt": [{"role": "user", "content": "9 - 2?"}], "ground_truth": "7", "tags": [3], "note": None},
]


def columns_of(name, held_out=False):
    return [row.columns for row in read_rows(find_files([str(name)], held_out), DataSettings())]


def columns_of_object(data):
    with providing({"python://train_data": data}):
        return columns_of("python://train_data")


@pytest.mark.parametrize(
    "convert",
    [
        list,
        pd.DataFrame,
        lambda rows: pd.DataFrame(rows, index=[7, 7]).convert_dtypes(),
        lambda rows: pd.DataFrame(rows).assign(tags=[np.array(row["tags"]) for row in rows]),
        datasets.Dataset.from_list,
        lambda rows: datasets.Dataset.from_list(rows).to_pandas(),
        lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
        lambda rows: datasets.Dataset.from_list(rows[::-1]).select([1, 0]),
    ],
)
def test_each_kind_of_table_gives_the_same_plain_rows(convert):
    assert json.dumps(columns_of_object(convert(ROWS))) == json.dumps(ROWS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"prompt": ["a", "b"]}, "is a dict"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "has the splits train"),
        (pd.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "prompt"),
        ([ROWS[0], 5], "row 1"),
        ([], "has no rows"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(data, message):
    with pytest.raises(DataError, match=message):
        columns_of_object(data)


def test_the_order_of_a_set_in_a_cell_does_not_change_the_digest_of_the_data():
    def digest(answers):
        digests = Digests(DataSettings())
        with providing({"python://train_data": [{"prompt": "a", "answers": answers}]}):
            digests.add(next(read_rows(["python://train_data"], DataSettings())))
        return digests.of_other_columns()

    first, second = {*(0, 8)}, {*(8, 0)}
    assert list(first) != list(second)
    assert digest(first) == digest(second) != digest({0, 9})


def test_a_folder_from_save_to_disk_is_read_a_split_at_a_time(tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path)
    assert columns_of(tmp_path / "train") == ROWS
    with pytest.raises(DataError, match="several splits"):
        columns_of(tmp_path)


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """Puts the data set `someone/sums` in the library's cache, as a download would."""
    files = {}
    for split, row in zip(["train", "test"], ROWS, strict=True):
        files[split] = str(tmp_path / f"{split}.parquet")
        datasets.Dataset.from_list([row]).to_parquet(files[split])
    datasets.load_dataset("parquet", data_files=files, cache_dir=str(tmp_path / "built"))
    (version,) = (tmp_path / "built/parquet").glob("*/0.0.0")
    cached = tmp_path / "cache/someone___sums/default"
    cached.mkdir(parents=True)
    for file in version.glob("*/parquet-*.arrow"):
        file.rename(file.with_name(file.name.replace("parquet", "sums")))
    version.rename(cached / version.name)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


def test_a_hub_name_gives_the_split_that_it_names_or_that_suits_its_use(downloaded):
    assert columns_of("someone/sums") == ROWS[:1]
    assert columns_of("someone/sums", held_out=True) == ROWS[1:]
    assert columns_of("someone/sums:test") == columns_of("someone/sums:default:test") == ROWS[1:]
    with pytest.raises(DataError, match="Its splits are train, test"):
        columns_of("someone/sums:dev")
    with pytest.raises(DataError, match="does not give the data set someone/products"):
        columns_of("someone/products")


def test_a_name_that_may_be_a_local_path_is_never_looked_up_on_the_hub(downloaded, tmp_path):
    (tmp_path / "someone").mkdir()
    for name in ("someone/sums", "data/sums", "elsewhere/sums.parquet"):
        with pytest.raises(DataError, match="There is no data file"):
            columns_of(name)


@pytest.mark.parametrize("more", [{7: "x"}, {"extra_info": {"level": 1, 7: "x"}}])
def test_a_key_that_is_not_a_name_is_refused(more):
    with pytest.raises(DataError, match="row 1 has the key 7"):
        columns_of_object([ROWS[0], ROWS[1] | more])
