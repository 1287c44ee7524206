"""Times one scoring engine on a file's real and mismatched sequences."""

import json
import os
import sys
import tempfile
import time

from benchmarks.cases import MAX_LENGTH, MODEL
from raykto.workers.plan import load_sequences
from raykto.workers.reference.scorer import ScorerSpec, load_scorer
from tests.support import local
from tests.support.cluster import VLLM_ON_CPU


def main(engine, file):
    os.environ.update(VLLM_ON_CPU)
    with tempfile.TemporaryDirectory() as scratch:
        inputs, data = local.prepare(scratch, model=MODEL, data=file, max_length=MAX_LENGTH)
        sequences = load_sequences(data.store, data.train.slots.ravel())
    started = time.perf_counter()
    scorer = load_scorer(ScorerSpec(engine, inputs.model.spec, "fp32", MAX_LENGTH, os.cpu_count()))
    loaded, logps = time.perf_counter(), scorer.score(sequences)
    figures = {"start_seconds": loaded - started, "score_seconds": time.perf_counter() - loaded}
    del scorer
    print(json.dumps(figures | {"tokens": sum(map(len, sequences)), "sum_of_logps": logps.sum()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
