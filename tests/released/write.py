"""python -m tests.released.write CHECKOUT VERSION

Has the release in CHECKOUT write a cache, a stopped run and a finished run, and packs them with their model and data.
"""

import os
import random
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support import tiny
from tests.support.cluster import RAYKTO, flags, wait_for

STAGE = Path("/tmp/raykto-released")  # stored files name their folders, and these names say nothing of the host
OPTIONS = {"eval_fraction": 0.2, "eval_every": 25, "learning_rate": 1e-3, "samples": 1, "sample_tokens": 4}
RUNS = {
    "finished": {"data": "single-turns.jsonl", "max_steps": 4},
    "stopped": {"data": "single-turns.jsonl", "max_steps": 100},
    "stopped-conversations": {"data": "rated-turns.jsonl", "max_steps": 100},
}


def archive_of(version):
    return Path(__file__).with_name(f"{version}.tar.xz")


def arguments(folder, run):
    places = {"model": folder / "model", "cache": folder / "cache", "output": folder / run}
    options = OPTIONS | RUNS[run] | places | {"data": folder / RUNS[run]["data"]}
    return ["kto", *flags(**options), "--mlflow.tracking_uri", f"sqlite:///{folder}/mlflow.db"]


def _anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(checkout, version):
    STAGE.mkdir()
    tiny.save_model(STAGE / "model", hidden_size=16, intermediate_size=16, tie_word_embeddings=True)
    tiny.write_rows(STAGE / "single-turns.jsonl", tiny.feedback(40))
    tiny.write_rows(STAGE / "rated-turns.jsonl", random.Random(0).sample(tiny.rated_turns(40), 40))
    for run in RUNS:
        job = subprocess.Popen(
            [*RAYKTO, *arguments(STAGE, run)], cwd=checkout, env=os.environ | {"PYTHONPATH": checkout}
        )
        if run != "finished":
            wait_for((STAGE / run / "metrics.jsonl").exists, every=0.001)
            job.terminate()
        job.wait()
    with tarfile.open(archive_of(version), "w:xz") as archive:
        for path in sorted(STAGE.iterdir()):
            if not path.name.startswith("ml"):
                archive.add(path, path.name, filter=_anonymous)
    shutil.rmtree(STAGE)


if __name__ == "__main__":
    main(*sys.argv[1:])
