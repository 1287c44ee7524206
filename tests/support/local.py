"""The pipeline's own parts, joined in one process without Ray."""

import os
import pickle
import tempfile
from pathlib import Path

import torch

from raykto.orchestrator.cli.inspection import prepare_here
from raykto.orchestrator.cli.options import parse
from raykto.orchestrator.planning.inputs import Inputs
from raykto.workers.model.sizing.memory import Fit
from raykto.workers.plan import load_sequences
from raykto.workers.prepare.tokenization import Tokenizer
from raykto.workers.reference.scorer import ScorerSpec, load_scorer
from raykto.workers.storage import Location
from raykto.workers.training.events import Checkpointed, Evaluated, Started, Stepped
from raykto.workers.training.job import Job
from raykto.workers.training.session import Session


def prepare(folder, objective="kto", **options):
    inputs = Inputs.find(parse(objective, [], options)[0])
    return inputs, prepare_here(inputs, Tokenizer(inputs.tokenizer), Path(tempfile.mkdtemp(dir=folder)))


def make_job(folder, objective="kto", budget=4096, checkpointing=False, sharded=False, precision="fp32", **options):
    inputs, data = prepare(folder, objective, **{"batch_size": 8, "learning_rate": 1e-3, **options})
    config, objective, plans = inputs.request.config, inputs.request.objective, [data.train, data.held_out]
    if objective.needs_reference:
        scorer = load_scorer(
            ScorerSpec("torch", inputs.reference.spec, precision, config.max_length, compile=config.compile)
        )
        plans = [
            plan
            and plan.with_reference(
                scorer.score(load_sequences(data.store, plan.slots.ravel())).reshape(plan.slots.shape)
            )
            for plan in plans
        ]
    fit, output = Fit(budget, checkpointing, sharded), Location(tempfile.mkdtemp(dir=folder))
    objective = objective.fitted(data.train.desirable)
    return Job(config, objective, inputs.model.spec, inputs.tokenizer, precision, fit, data.store, *plans, output)


def run(job, stop_after=None):
    """The events of a session, by kind."""
    events = {"step": [], "evaluation": []}
    kinds = {Stepped: "step", Evaluated: "evaluation", Checkpointed: "checkpoint", Started: "started"}

    def report(event):
        event = pickle.loads(pickle.dumps(event))
        events.setdefault(kinds.get(type(event), "finished"), []).append(getattr(event, "metrics", None) or vars(event))
        return isinstance(event, Stepped) and event.metrics["step"] == stop_after

    Session(job, report).run()
    return events


def curve(events, names=("loss", "grad_norm", "kl_raw", "rewards/margin")):
    return [step[name] for step in events["step"] for name in names if name in step]


def _rank(rank, workers, calls, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers), LOCAL_WORLD_SIZE=str(workers))
    os.environ.update(OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=workers)
    results = {}
    for name, (function, *arguments) in calls.items():
        print(rank, name, flush=True)  # pytest shows this if a rank dies
        results[name] = function(*arguments)
    Path(folder, str(rank)).write_bytes(pickle.dumps(results))
    torch.distributed.barrier()
    os._exit(0)  # gloo can abort while the interpreter takes it down


def on_ranks(workers, calls):
    """Make each named (function, *arguments) call on every rank of one process group; return each rank's results."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_rank, (workers, calls, folder), workers)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(workers)]
