"""raykto beside TRL, on the same file, model, precision and batch."""

import sys
from pathlib import Path

from benchmarks.cases import CASES
from benchmarks.raykto_runs import run_raykto
from benchmarks.trl_runs import run_trl

TRL_WITH_TPO = Path(sys.prefix, "trl-with-tpo")


def compare(name, bench):
    case = CASES[name]

    def side(run, *extra):
        def in_scratch(scratch):
            case.write_data(bench.workloads, scratch / "data.jsonl")
            return run(case, case.model(bench.results.resolve() / "hybrid"), scratch / "data.jsonl", scratch, *extra)

        return in_scratch

    theirs = bench.measured(f"{name}.trl", side(run_trl, TRL_WITH_TPO))
    ours = bench.measured(f"{name}.raykto", side(run_raykto))
    if ours["trained_on"] != theirs["trained_on"]:
        raise SystemExit(f"{name}: the two did not train on the same tokens: {ours} and {theirs}")
    print(
        f"{name}: {ours['trained_on']['sequences']} sequences, {ours['trained_on']['tokens']:,} tokens on both sides\n"
        f"  scoring + training  TRL {theirs['compute']:.0f} s, raykto {ours['compute']:.1f} s: "
        f"{theirs['compute'] / ours['compute']:.2f}x ({theirs['compute'] / ours['stages']:.2f}x with stage start-up)\n"
        f"  whole process       TRL {theirs['wall']:.0f} s, raykto {ours['wall']:.0f} s: "
        f"{theirs['wall'] / ours['wall']:.2f}x\n"
        f"  peak memory         TRL {theirs['peak_gb']:.1f} GB, raykto {ours['peak_gb']:.1f} GB "
        f"({ours['process_gb']:.1f} GB in its largest process)"
    )
