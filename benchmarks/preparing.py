"""Reading, tokenizing and truncating."""

import csv
import gzip
import json
import os
import shutil

from benchmarks import raykto_runs, trl_runs
from benchmarks.cases import MAX_LENGTH, MODEL, TRL_SETTINGS
from benchmarks.costs import seconds_of, show
from raykto.orchestrator.cluster.environments import tokenizer_environment


def distinct_rows(bench, count):
    """Real conversations, repeated, with a number in every turn so that no text occurs twice."""
    rows = [json.loads(line) for line in (bench.workloads / "thumbs.jsonl").open(encoding="utf-8")]
    for number in range(count):
        row = rows[number % len(rows)]
        parts = {
            name: [{**turn, "content": f"{number} {turn['content']}"} for turn in row[name]]
            for name in ("prompt", "completion")
        }
        yield parts | {"label": row["label"]}


def write_rows(bench, count, path):
    with path.open("w") as stream:
        stream.writelines(json.dumps(row) + "\n" for row in distinct_rows(bench, count))
    return path


def _prepare(scratch, data):
    """A dry run prepares, plans and stops."""
    figures = raykto_runs.launch(
        scratch, "kto", "--model", MODEL, "--data", data, "--max_length", MAX_LENGTH, "--dry_run"
    )
    line = next(
        line for line in (scratch / "log").read_text().splitlines() if line.startswith("prepare  ") and " s: " in line
    )
    return {
        "prepare_seconds": float(line.split(" s: ")[0].split()[-1]),
        "wall": figures["wall"],
        "process_gb": figures["process_gb"],
    }


def beside_trl(bench):
    def theirs(scratch):
        settings = {name: value for name, value in TRL_SETTINGS["kto"].items() if "precompute" not in name}
        data, settings = (
            write_rows(bench, 100_000, scratch / "data.jsonl"),
            settings | {"dataset_num_proc": os.cpu_count()},
        )
        return trl_runs.launch(
            scratch,
            tokenizer_environment()["env_vars"],
            objective="kto",
            model=MODEL,
            data=str(data),
            settings=settings,
            prepare_only=True,
        )

    def ours(scratch):
        data = write_rows(bench, 100_000, scratch / "data.jsonl")
        return {state: _prepare(scratch, data) for state in ("cold", "cached")}

    trl, raykto = bench.measured("prepare.trl", theirs), bench.measured("prepare.raykto", ours)
    ratio = trl["seconds"]["prepare"] / raykto["cold"]["prepare_seconds"]
    print(
        f"prepare, 100,000 rows: TRL {trl['seconds']['prepare']:.0f} s without reading the file, "
        f"raykto {raykto}: {ratio:.2f}x"
    )


def million(bench):
    def measure(scratch):
        data = write_rows(bench, 1_000_000, scratch / "data.jsonl")
        return {state: _prepare(scratch, data) for state in ("cold", "cached")}

    show(bench, "prepare-million", measure)


def _write_every_format(bench, count, folder):
    import datasets

    rows = list(distinct_rows(bench, count))
    with (
        write_rows(bench, count, folder / "data.jsonl").open("rb") as plain,
        gzip.open(folder / "data.jsonl.gz", "wb", 1) as zipped,
    ):
        shutil.copyfileobj(plain, zipped)
    (folder / "data.json").write_text(json.dumps(rows))
    for suffix, delimiter in (("csv", ","), ("tsv", "\t")):
        with (folder / f"data.{suffix}").open("w", newline="") as stream:
            csv.writer(stream, delimiter=delimiter).writerows(
                [rows[0], *(map(json.dumps, row.values()) for row in rows)]
            )
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(folder / "data.parquet")
    dataset.save_to_disk(folder / "data.saved")


def readers(bench):
    def measure(scratch):
        from raykto.orchestrator.data.cache import Cache
        from raykto.orchestrator.data.reading import Reader
        from raykto.orchestrator.data.sources import find_sources
        from raykto.orchestrator.stages.read import read_here
        from raykto.workers.config import Config

        figures = {}
        for count in (10_000, 100_000):
            (folder := scratch / str(count)).mkdir()
            _write_every_format(bench, count, folder)
            for path in sorted(folder.iterdir()):
                config, cache = Config(data=(str(path),)), Cache.at(f"{path}.cache")
                seconds = seconds_of(
                    lambda c=config, cache=cache: read_here(find_sources(c)[0], Reader(c, "labels"), cache)
                )
                figures.setdefault(path.name, {})[count] = seconds
        return figures

    show(bench, "readers", measure)
