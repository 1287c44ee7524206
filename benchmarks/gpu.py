"""python -m benchmarks.gpu [--shape 1.5b|8b-lora] [--workload NAME] [--shape tiny --device cpu]

Checks the GPU path against the plain implementation, then times it beside TRL. It needs no Ray, vLLM or model hub:
weights and tokens are random, at real shapes. Only TRL's half needs TRL, `datasets` and `liger-kernel`.
"""

import argparse
import gc
import importlib.util
import itertools
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.synthetic import SHAPES, WORKLOADS, make_job, rated_turns, save_random_model, trl_trainer
from raykto.workers.model.packed.forest import Forest
from raykto.workers.model.sizing.memory import Footprint, choose_fit
from raykto.workers.model.sizing.shape import read_shape
from raykto.workers.plan import load_sequences
from raykto.workers.reference.scorer import ScorerSpec, disagreement, load_scorer
from raykto.workers.training.batches import Batches
from raykto.workers.training.loop import make_optimizer, train
from raykto.workers.training.policy import Policy
from raykto.workers.training.step import Step
from tests.support import plain

PEAK_BF16 = {"H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense, from NVIDIA's data sheets
WARM_UP = 2  # steps that neither side is timed on


def release():
    gc.collect()
    torch.cuda.empty_cache()


def scored(job):
    """The job with its reference scores, and the seconds that scoring took."""
    spec = ScorerSpec("torch", job.model, job.precision, job.config.max_length, job.threads, int(job.gpu))
    scorer, sequences = load_scorer(spec), load_sequences(job.store, job.train.slots.ravel())
    scorer.score(sequences[:4])  # its compilation is start-up, as the trainer's is
    started, logps = time.perf_counter(), scorer.score(sequences)
    return replace(
        job, train=job.train.with_reference(logps.reshape(job.train.slots.shape))
    ), time.perf_counter() - started


def check(folder, sizes, gpu):
    """Two layers at the real width, in bf16, against one sequence at a time in fp32."""
    model = save_random_model(folder / "shallow", sizes | {"num_hidden_layers": 2})
    job, _ = scored(make_job(folder, model, rated_turns(16, sizes), gpu, batch_size=8))
    policy, examples = Policy(job), np.arange(8)
    logps, _ = Step(policy, job, job.train, examples).backward()
    own = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(policy.device)
    pairs = [load_sequences(job.store, slots) for slots in job.train.slots[examples]]
    rows = [
        (y.prompt, y.completion, z.completion, up) for (y, z), up in zip(pairs, job.train.desirable[:8], strict=True)
    ]
    plain.kto_loss(own, own, rows, 0.1, job.objective.desirable_weight, job.objective.undesirable_weight)[0].backward()
    expected = np.array([plain.logp(own, each.prompt, each.completion).item() for pair in pairs for each in pair])
    gap = disagreement(logps.numpy().ravel(), expected, job.train.slots["scored"][examples].ravel(), "bf16")
    ours, theirs = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (policy.logprobs, own))
    error = float((ours - theirs).norm() / theirs.norm())
    print(f"check: {policy.logprobs.path} path; gradients differ by {error:.1%}; log-probs {gap or 'agree'}")
    path = policy.logprobs.path
    if gap or error > 0.1 or not path.packed or (gpu and (path.kernel, path.fusion) != ("flex", "compiled layers")):
        raise SystemExit(f"The fast path is wrong, or the start-up comparison did not choose it. {policy.passed_over}")


def model_flops(job, shape, steps):
    """Matrix work that these steps need: shared tokens once, no recomputation, no gradients for frozen weights."""
    body, head = shape.parameters - shape.embedding_parameters, shape.vocabulary * shape.hidden
    passes, total = 2 if shape.lora_parameters else 3, 0.0
    for step in steps:
        slots = job.train.slots[Batches(len(job.train), job.config)[step]]
        forest = Forest(load_sequences(job.store, slots.T.ravel()), leading=len(slots))
        per_node = 2.0 * body + 4.0 * shape.layers * shape.query_width * (forest.nodes.positions + 1)
        trained, mismatched = 2.0 * head * slots["scored"].sum(axis=0)
        total += passes * (per_node[: forest.leading_nodes].sum() + trained)
        total += per_node[forest.leading_nodes :].sum() + mismatched
    return total


def time_raykto(job):
    """Seconds per step, scoring included."""
    job, scoring = scored(job)
    release()
    shape = read_shape(job.model, job.config.lora)
    memory = torch.cuda.get_device_properties(0).total_memory if job.gpu else 8e9
    job = replace(job, fit=choose_fit(Footprint(shape, "bf16"), job.config, 1, memory, job.gpu, job.config.max_length))
    policy, seconds, graphs = Policy(job), [], []
    for metrics in train(policy, make_optimizer(policy, job), job):
        seconds.append(metrics["seconds"])
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    rate = model_flops(job, shape, range(WARM_UP + 1, len(seconds) + 1)) / sum(seconds[WARM_UP:])
    card = torch.cuda.get_device_name() if job.gpu else "CPU"
    usage = "".join(f", {rate / peak:.0%} utilisation" for name, peak in PEAK_BF16.items() if name in card)
    per_step = scoring / len(seconds) + np.mean(seconds[WARM_UP:])
    print(f"raykto on {card}: {per_step:.3f} s a step, {rate / 1e12:.3g} TFLOP/s in training{usage}")
    print(f"  {job.fit}, {graphs[-1] - graphs[WARM_UP - 1]} compilations after warm-up, peak {peak_gb():.1f} GB")
    return per_step


def peak_gb():
    if not torch.cuda.is_available():
        return 0.0
    peak = torch.cuda.max_memory_allocated() / 1e9
    torch.cuda.reset_peak_memory_stats()
    return peak


def time_trl(folder, job, rows):
    """Seconds per step at the best of its settings that fit."""
    best, ends = float("inf"), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            torch.cuda.synchronize() if job.gpu else None
            ends.append(time.perf_counter())

    ligers = (False, True) if job.gpu else (False,)  # Liger patches transformers for good, so it comes last
    for liger, checkpointing, size in itertools.product(ligers, (False, True), (2, 4, 8, 16)):
        setting = f"TRL, batch {size}, checkpointing {checkpointing}, Liger {liger}"
        if size > job.config.batch_size or (checkpointing and best < float("inf") and size < 8):
            continue
        ends.clear()
        try:
            trl_trainer(folder, job, rows, size, checkpointing, liger, Clock()).train()
            seconds = np.diff(ends[WARM_UP - 1 :]).mean()
            best = min(best, seconds)
            print(f"{setting}: {seconds:.3f} s a step, peak {peak_gb():.1f} GB")
        except torch.OutOfMemoryError:
            print(f"{setting}: out of memory")
        release()
    return best


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.5b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--workload", choices=WORKLOADS, default="chat-unpaired")
    parser.add_argument("--no_trl", action="store_true")
    options = parser.parse_args()
    (sizes, rank), gpu = SHAPES[options.shape], options.device == "cuda"
    if gpu and not torch.cuda.is_available():
        parser.error("there is no GPU here")
    if gpu and not options.no_trl and not importlib.util.find_spec("liger_kernel"):
        parser.error("TRL at its best needs liger-kernel: install it, or give --no_trl")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        check(folder := Path(scratch), sizes, gpu)
        release()
        rows = WORKLOADS[options.workload](options.steps * options.batch_size, sizes)
        job = make_job(folder, save_random_model(folder / "model", sizes), rows, gpu, options.batch_size, rank)
        ours = time_raykto(job)
        release()
        if not options.no_trl:
            print(f"raykto is {time_trl(folder, job, rows) / ours:.2f} times as fast as TRL's best")


if __name__ == "__main__":
    main()
