"""A source read in parts gives the rows, lines and rejects of one read whole."""

import json
import pickle
import random

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raykto.orchestrator.data import parts
from raykto.orchestrator.data.reading import Reader, Reading
from raykto.orchestrator.data.sources import find_sources
from raykto.workers.config import Config
from tests.support import tiny

ROWS = [row | ({"label": "meh"} if at % 17 == 5 else {"label": "yes"}) for at, row in enumerate(tiny.feedback(60))]


def read(path, in_parts):
    config = Config(data=(str(path),), skip_broken_rows=True)
    reader, [source] = Reader(config, "labels"), find_sources(config)
    pieces, reading = reader.parts(source) if in_parts else [None], Reading(source.name, False)
    source = pickle.loads(pickle.dumps(source))
    rows = [row for part in pieces for shard in reader.shards(source, reading, part) for row in shard.to_pylist()]
    return len(pieces), (rows, reading)


def assert_same(path):
    (count, found), (_, expected) = read(path, in_parts=True), read(path, in_parts=False)
    assert count > 2 and found == expected and len(found[0]) > 50 and found[1].rejects


@pytest.mark.parametrize("seed", range(24))
def test_json_lines_with_any_line_ends(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(parts, "PART_BYTES", rng.choice([1, 7, 100, 1000]))
    ends = [["\n"], ["\r\n"], ["\n", "\r\n", "\r", "\n\n", "\r\n \r\n"]][seed % 3]
    text = "".join(json.dumps(row | {"id": "é\u2028😀"}, ensure_ascii=False) + rng.choice(ends) for row in ROWS)
    (tmp_path / "rows.jsonl").write_bytes(("\ufeff" * (seed % 2) + text + "{broken" * (seed % 4 > 1)).encode())
    assert_same(tmp_path / "rows.jsonl")


def test_parquet_row_groups_and_a_saved_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 2000)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet", row_group_size=7)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    assert_same(tmp_path / "rows.parquet"), assert_same(tmp_path / "saved")


@pytest.mark.parametrize("text", [json.dumps(ROWS, indent=1), "\n".join(json.dumps(row, indent=1) for row in ROWS)])
def test_items_that_span_lines_are_read_whole(text, tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "PART_BYTES", 100)
    (tmp_path / "rows.json").write_text(text)
    assert read(tmp_path / "rows.json", in_parts=True)[0] == 1
