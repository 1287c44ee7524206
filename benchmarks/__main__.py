"""python -m benchmarks WORKLOADS [NAME ...]

Each measurement is kept in --results and not repeated; delete its file to measure again. Run nothing beside this.
"""

import argparse
import json
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import costs, preparing, quality, training
from benchmarks.cases import CASES

BENCHMARKS = {name: partial(training.compare, name) for name in CASES} | {
    "fixed-cost": costs.fixed_cost,
    "memory": costs.memory,
    "sharding": costs.sharding,
    "checkpoint": costs.checkpoint,
    "tracking": costs.tracking,
    "engines": costs.engines,
    "readers": preparing.readers,
    "prepare": preparing.beside_trl,
    "prepare-million": preparing.million,
    "quality": quality.compare,
}


@dataclass
class Bench:
    workloads: Path
    results: Path

    def measured(self, name, measure):
        """The figures that `measure` returns, given an empty folder."""
        file = self.results / f"{name}.json"
        if not file.exists():
            with tempfile.TemporaryDirectory() as scratch:
                file.write_text(json.dumps(measure(Path(scratch))))
        return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("workloads", type=Path, help="folder with the files that docs/performance.md describes")
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results")
    options = parser.parse_args()
    if unknown := set(options.names) - BENCHMARKS.keys():
        parser.error(f"no benchmark {min(unknown)}")
    options.results.mkdir(exist_ok=True)
    for name in options.names or BENCHMARKS:
        BENCHMARKS[name](Bench(options.workloads.resolve(), options.results))


if __name__ == "__main__":
    main()
