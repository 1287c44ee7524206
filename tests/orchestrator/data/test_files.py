"""Every source, layout and way of saving, through `raykto inspect --json`."""

import csv
import gzip
import io
import json
import time
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raykto.orchestrator.data import readers
from raykto.workers.errors import BrokenRow
from raykto.workers.prepare.labels import is_desirable
from tests.support import local, tiny
from tests.support.tiny import assistant, user

PUBLISHED = Path(__file__).parents[4] / "shared/data/as-published"
ROWS = [
    {"prompt": 'why, "dog"; é?', "completion": "NA", "label": True},
    {"prompt": "two\nlines", "completion": "007", "label": False},
    {"prompt": "null", "completion": " [1] 👍", "label": True},
]


def as_csv(rows, header=None, **dialect):
    stream = io.StringIO()
    cells = ([value if isinstance(value, str) else json.dumps(value) for value in row.values()] for row in rows)
    csv.writer(stream, lineterminator="\n", **dialect).writerows([header or rows[0], *cells])
    return stream.getvalue()


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def inspect(raykto, model, tmp_path):
    def call(content, *options, name="rows.jsonl", fails=False):
        if isinstance(content, list):
            content = as_jsonl(content)
        if isinstance(content, str | bytes):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
            content = tmp_path / name
        status, output, message = raykto("inspect", "--model", model, "--json", "--data", content, *options)
        assert status == (2 if fails else 0), message
        return message if fails else [json.loads(line) for line in output.splitlines()]

    return call


SAVED = {
    "bom.jsonl": "\ufeff" + as_jsonl(ROWS),
    "crlf.jsonl": as_jsonl(ROWS).replace("\n", "\r\n\r\n"),
    "lines.json": as_jsonl(ROWS),
    "array.json": json.dumps(ROWS),
    "array.jsonl": "\ufeff" + json.dumps(ROWS, indent=2),
    "pretty.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "zipped.jsonl.gz": gzip.compress(as_jsonl(ROWS).encode()),
    "zipped.CSV.GZ": gzip.compress(as_csv(ROWS).encode()),
    "plain.csv": as_csv(ROWS),
    "excel.csv": "\ufeff" + as_csv(ROWS, delimiter=";").replace("\n", "\r\n"),
    "tabs.tsv": as_csv(ROWS, delimiter="\t"),
    "headers.csv": as_csv(ROWS, [" Prompt", "COMPLETION ", "Label"]),
    "spaced.csv": "prompt, completion, label\n"
    + "".join(as_csv([row], quoting=csv.QUOTE_ALL).partition("\n")[2].replace('","', '", "') for row in ROWS),
    "title.csv": "Feedback, March,,\n\nsep=,\n" + as_csv(ROWS) + ",,\n\n",
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(inspect, name):
    clean = inspect(ROWS)
    assert [tiny.tokenizer().decode(row["completion_ids"][:-2]) for row in clean] == ["NA", "007", " [1] 👍"]
    assert inspect(SAVED[name], name=name) == clean


def test_items_of_a_large_array_keep_their_lines(inspect):
    rows = [{"prompt": "why " * 60, "completion": "so", "label": True}] * 5000 + [ROWS[0] | {"label": "maybe"}]
    assert "line 25002:" in inspect(json.dumps(rows, indent=1), name="a.json", fails=True)


def test_messages_in_table_cells(inspect):
    rows = tiny.feedback(3)
    assert inspect(as_csv(rows), name="json.csv") == inspect(rows)
    assert inspect(
        as_csv([{key: str(value) for key, value in row.items()} for row in rows]), name="pandas.csv"
    ) == inspect(rows)


def test_parquet_saved_datasets_folders_globs_and_uris(inspect, tmp_path):
    rows = tiny.feedback(6)
    rows[0]["completion"][0]["name"] = "a key that Arrow gives every message"
    clean, folder = inspect(rows), tmp_path / "parts"
    (folder / "more").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(rows[:4]), folder / "a.parquet")
    tiny.write_rows(folder / "more/b.jsonl", rows[4:])
    (folder / "README.md").write_text("not data")
    datasets.DatasetDict(
        train=datasets.Dataset.from_list(rows), test=datasets.Dataset.from_list(rows[:1])
    ).save_to_disk(tmp_path / "saved")
    for place in (folder, folder / "**/*", tmp_path / "saved", tmp_path / "saved/train"):
        assert inspect(place) == clean
    assert inspect(folder / "a.parquet", folder / "more", folder / "*.parquet") == clean
    assert inspect(tmp_path / "saved", "--hub.split", "test") == clean[:1]
    assert inspect(folder / "a.parquet", f"local://{folder}/more/*.jsonl") == clean


def test_a_folder_of_splits_trains_on_one(inspect, tmp_path):
    (tmp_path / "set").mkdir()
    (
        tiny.write_rows(tmp_path / "set/train-00000.jsonl", ROWS[:2]),
        tiny.write_rows(tmp_path / "set/test-00000.jsonl", ROWS[2:]),
    )
    assert inspect(tmp_path / "set") == inspect(tmp_path / "set/*.jsonl") == inspect(ROWS[:2])
    assert inspect(tmp_path / "set/test-*") == inspect(ROWS[2:])


def test_a_hub_dataset_with_config_split_and_revision(inspect, tmp_path, monkeypatch):
    """The Hub itself is out of reach, so `datasets` loads a folder laid out as a Hub repository."""
    repository, load, asked = tmp_path / "repository", datasets.load_dataset, []
    repository.mkdir()
    features = datasets.Features(
        prompt=datasets.Value("string"),
        completion=datasets.Value("string"),
        label=datasets.ClassLabel(names=["good", "bad"]),
    )
    datasets.Dataset.from_list([row | {"label": int(not row["label"])} for row in ROWS], features).to_parquet(
        repository / "x.parquet"
    )
    (repository / "README.md").write_text(
        "---\nconfigs:\n- config_name: en\n  data_files:\n  - {split: dev, path: x.parquet}\n---\n"
    )

    def load_here(name, config, split, revision):
        asked.append((name, revision))
        return load(str(repository), config, split=split, cache_dir=str(tmp_path / "hf"))

    monkeypatch.setattr(datasets, "load_dataset", load_here)
    assert inspect(Path("org/feedback"), "--hub.config", "en", "--hub.split", "dev", "--hub.revision", "v2") == inspect(
        ROWS
    )
    assert asked == [("org/feedback", "v2")]


SYSTEM = [{"role": "system", "content": "be good"}]
CONTEXT = [*SYSTEM, *user("why"), *assistant("so"), *user("what\nis red")]
GOOD, BAD = assistant("good"), assistant("bad")
SHAREGPT = [
    {"from": "human", "value": "why"},
    {"from": "gpt", "value": "so"},
    {"from": "human", "value": "what\nis red"},
]
ALPACA = {"system": "be good", "instruction": "what", "input": "is red", "history": [["why", "so"]]}
LAYOUTS = {
    "paired": [{"prompt": CONTEXT, "chosen": GOOD, "rejected": BAD}],
    "paired, text answers": [{"prompt": CONTEXT, "chosen": "good", "rejected": "bad"}],
    "implicit": [{"chosen": CONTEXT + GOOD, "rejected": CONTEXT + BAD}],
    "prompt repeated as text": [
        {"prompt": "why", "chosen": CONTEXT + GOOD, "rejected": CONTEXT + BAD, "messages": CONTEXT + GOOD}
    ],
    "prompt repeated": [{"prompt": CONTEXT, "chosen": CONTEXT + GOOD, "rejected": CONTEXT + BAD}],
    "messages": [{"messages": CONTEXT + GOOD, "label": "👍"}, {"messages": CONTEXT + BAD, "label": "No"}],
    "sharegpt": [
        {"system": "be good", "conversations": [*SHAREGPT, {"from": "gpt", "value": text}], "kto_tag": text == "good"}
        for text in ("good", "bad")
    ],
    "sharegpt pairs": [
        {
            "system": "be good",
            "conversations": SHAREGPT,
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        }
    ],
    "alpaca": [ALPACA | {"output": "good", "label": 1}, ALPACA | {"output": "bad", "label": -1}],
    "alpaca pairs": [ALPACA | {"chosen": "good", "rejected": "bad"}],
    "openai": [{"input": {"messages": CONTEXT, "tools": []}, "preferred_output": GOOD, "non_preferred_output": BAD}],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(inspect, layout):
    expected = inspect([{"prompt": CONTEXT, "completion": answer, "label": answer is GOOD} for answer in (GOOD, BAD)])
    assert inspect(LAYOUTS[layout]) == expected


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the public data is not beside the checkout")
@pytest.mark.parametrize("name", ["kto_en_demo.json", "dpo_en_demo.json", "orca_validation.jsonl"])
def test_published_files_are_read_as_they_are(inspect, name):
    rows = inspect(PUBLISHED / name, "--truncation_mode", "keep_end")
    assert len(rows) >= 300 and {row["label"] for row in rows} == {True, False}


def test_own_column_names_and_ratings(inspect):
    rows = [
        {"Q": row["prompt"], "A": row["completion"], "stars": 2 + 2 * row["label"], "label": "unrelated"}
        for row in ROWS
    ]
    mapping = ["--columns.prompt", "q", "--columns.completion", "A", "--columns.label", "stars"]
    assert inspect(rows, *mapping, "--label_threshold", 4) == inspect(ROWS)
    assert "--label_threshold" in inspect(rows, *mapping, fails=True)


@pytest.mark.parametrize(
    "word", [True, 1, 1.0, "1", "+1", " TRUE", "Yes", "up", "Thumbs Up", "thumbs_up", "👍", "👍🏽", ":+1:", "✔️"]
)
def test_desirable_labels(word):
    assert is_desirable(word) is True


@pytest.mark.parametrize("word", [False, 0, -1, "false", "0.0", "-1", "NO", "down", "thumbs-down", "👎", "dislike"])
def test_undesirable_labels(word):
    assert is_desirable(word) is False


@pytest.mark.parametrize("word", [0.5, None, "", 2, "-", "maybe", "nan", [1], "--1"])
def test_other_labels(word):
    with pytest.raises(BrokenRow):
        is_desirable(word)


REFUSED = {
    "label": ([ROWS[0], ROWS[1] | {"label": 0.5, "id": "x7"}], "rows.jsonl, line 2 (id x7): the label 0.5"),
    "null label": ([ROWS[0], ROWS[1] | {"label": None}], "line 2: the label null"),
    "missing key": ([ROWS[0], {"prompt": "a", "label": 1}], "line 2: it has no `completion`"),
    "no label": (
        [{"prompt": "a", "completion": "b", "vote": 1}],
        "Columns found: prompt, completion, vote. Name the right one with --columns.label",
    ),
    "unknown": ([{"q": "a", "a": "b"}], "Columns found: q, a"),
    "answers without a prompt": ([{"question": "why", "chosen": "The dog", "rejected": "The cat"}], "--columns.prompt"),
    "two layouts": ([ROWS[0] | {"chosen": "a", "rejected": "b"}], "both pairs and labelled"),
    "bad JSON": (as_jsonl(ROWS) + '{"prompt": "cut', "line 4: it is not valid JSON"),
    "cut array": (json.dumps(ROWS, indent=1)[:-2], "not valid JSON"),
    "empty": ("", "has no rows"),
    "latin-1": (as_jsonl(ROWS[:1]).encode("cp1252"), "--encoding"),
    "utf-16": (as_jsonl(ROWS).encode("utf-16"), "--encoding"),
    "half an emoji": (
        '{"prompt": "\\ud83d", "completion": "b", "label": 1}',
        "line 1: it holds half of a surrogate pair",
    ),
    "image part": ([ROWS[0] | {"prompt": user([{"type": "image_url", "image_url": {}}])}], "text only"),
    "image column": ([ROWS[0] | {"images": ["a.png"]}], "text only"),
    "role": ([ROWS[0] | {"prompt": [{"role": "narrator", "content": "a"}]}], "the role 'narrator'"),
    "no answer": ([{"messages": user("a"), "label": 1}], "does not end with an assistant turn"),
    "deep": (as_jsonl(ROWS) + "[" * 100_000, "line 4: it is nested deeper"),
    "deep tools": ([ROWS[0] | {"tools": json.loads("[" * 150 + "]" * 150)}], "line 1: it is nested deeper"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals_name_the_place_and_the_cause(inspect, case):
    content, expected = REFUSED[case]
    assert expected in inspect(content, fails=True)


@pytest.mark.parametrize("row", ["a,b,c,1\n", "a,1\n", 'a,"b,1\n'])
def test_a_table_row_out_of_step_is_refused(inspect, row):
    assert "line 6:" in inspect(as_csv(ROWS) + row, name="rows.csv", fails=True)


@pytest.mark.parametrize(
    ("name", "opening"), [("a.jsonl", '{"prompt": "'), ("a.json", '[{"prompt": "'), ("a.csv", 'prompt,label\n"')]
)
def test_an_endless_row_is_refused_quickly(inspect, name, opening):
    started = time.process_time()
    assert "longer than the limit" in inspect(opening + "a" * 3 * readers.ROW_LIMIT, name=name, fails=True)
    assert time.process_time() - started < 20


def test_another_encoding(inspect):
    assert inspect(as_csv(ROWS).encode("utf-16"), "--encoding", "utf-16", name="rows.csv") == inspect(ROWS)


def test_oddities_are_counted_and_broken_rows_can_be_skipped(raykto, model, tmp_path):
    odd = [*ROWS, ROWS[0], ROWS[1] | {"label": True}, ROWS[2] | {"completion": " "}, ROWS[2] | {"label": "?", "id": 9}]
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", [{"prompt": "p", "chosen": "same", "rejected": "same"}])
    data = tiny.write_rows(tmp_path / "odd.jsonl", odd)
    status, output, _ = raykto("inspect", "--model", model, "--data", data, pairs, "--skip_broken_rows")
    assert status == 0 and "7 of 9 examples kept" in output and "⟦NA<|im_end|>\n⟧" in output
    for line in (
        "1 blank",
        "1 duplicates",
        "1 pairs with identical",
        "1 answers that are labelled both",
        "line 7 (id 9)",
    ):
        assert line in output
    assert "became a user and an assistant turn" in output and "auto: desirable_weight 0.700" in output


def test_inspect_shows_control_characters_as_text(raykto, model, tmp_path):
    data = tiny.write_rows(tmp_path / "rows.jsonl", [ROWS[0] | {"completion": "\x1b[2J"}])
    assert "\\x1b[2J" in raykto("inspect", "--model", model, "--data", data)[1]


@pytest.mark.parametrize("by", [None, "user"])
def test_nothing_is_on_both_sides_of_a_split(model, tmp_path, by):
    rows = [row | {"user": at % 10} for at, row in enumerate(tiny.feedback(100))]
    options = {"model": model, "data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "eval_fraction": 0.2}
    _, data = local.prepare(tmp_path, columns={"group": by}, **options)
    trained, held = (
        {str(rows[at][by or "prompt"]) for at in plan.slots["answer_row"].ravel()}
        for plan in (data.train, data.held_out)
    )
    assert (
        not trained & held
        and len(held) == round(0.2 * len(trained | held))
        and len(data.train) + len(data.held_out) == 100
    )
