"""python -m benchmarks.gpu [--shape 1.5b|8b-lora] [--shape tiny --device cpu]

Checks the GPU path against the plain implementation, then times it beside TRL. It needs no Ray, vLLM or model hub:
weights and tokens are random, at real shapes. TRL, with `datasets`, is needed only for its half.
"""

import argparse
import gc
import itertools
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers

from benchmarks.synthetic import SHAPES, make_job, random_rows, save_random_model, trl_trainer
from raykto.workers.model.memory import Footprint, choose_fit
from raykto.workers.model.shape import read_shape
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
    spec = ScorerSpec("torch", job.model, job.precision, job.config.max_length, 0, job.threads, int(job.gpu))
    scorer, sequences = load_scorer(spec), load_sequences(job.store, job.train.slots.ravel())
    scorer.score(sequences[:4])
    started, logps = time.perf_counter(), scorer.score(sequences)
    return replace(
        job, train=job.train.with_reference(logps.reshape(job.train.slots.shape))
    ), time.perf_counter() - started


def check(folder, sizes, gpu):
    """Two layers at the real width, in bf16, against one sequence at a time in fp32."""
    model = save_random_model(folder / "shallow", sizes | {"num_hidden_layers": 2})
    job, _ = scored(make_job(folder, model, random_rows(8, sizes, answers=2), gpu, batch_size=8))
    policy, examples = Policy(job), np.arange(8)
    logps, _ = Step(policy, job, job.train, examples).backward()
    own = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).to(policy.device)
    pairs = [load_sequences(job.store, slots) for slots in job.train.slots]
    rows = [(y.prompt, y.completion, z.completion, up) for (y, z), up in zip(pairs, job.train.desirable, strict=True)]
    plain.kto_loss(own, own, rows, 0.1, job.objective.desirable_weight, job.objective.undesirable_weight)[0].backward()
    expected = np.array([plain.logp(own, each.prompt, each.completion).item() for pair in pairs for each in pair])
    gap = disagreement(logps.numpy().ravel(), expected, job.train.slots["scored"].ravel(), "bf16")
    ours, theirs = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (policy.logprobs, own))
    error = float((ours - theirs).norm() / theirs.norm())
    print(f"check: {policy.logprobs.path} path; gradients differ by {error:.1%}; log-probs {gap or 'agree'}")
    path = policy.logprobs.path
    if gap or error > 0.1 or not path.fused_attention or (gpu and path.fusion != "compiled"):
        raise SystemExit("The fast path is wrong, or the start-up comparison did not choose it.")


def model_flops(job, shape, steps):
    """Matrix work that this step needs: prompts once, no recomputation, no weight gradients for frozen weights."""
    body, head = shape.parameters - shape.embedding_parameters, shape.vocabulary * shape.hidden
    passes, total = 2 if shape.lora_parameters else 3, 0.0
    for step in steps:
        slots = job.train.slots[Batches(len(job.train), job.config)[step]]
        prompts = slots["prompt_length"][np.unique(slots["prompt_hash"][:, 0], return_index=True)[1], 0].astype(float)
        lengths, attend = slots["length"].astype(float), 4 * shape.layers * shape.query_width
        branches = lengths * (2 * (body + head) + attend * (slots["prompt_length"] + lengths / 2))
        total += (
            passes * ((prompts * (2 * body + attend * prompts / 2)).sum() + branches[:, 0].sum()) + branches[:, 1].sum()
        )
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

    for checkpointing, size in itertools.product((False, True), (2, 4, 8, 16)):
        if size > job.config.batch_size or (checkpointing and best < float("inf") and size < 8):
            continue
        ends.clear()
        try:
            trl_trainer(folder, job, rows, size, checkpointing, Clock()).train()
            seconds = np.diff(ends[WARM_UP - 1 :]).mean()
            best = min(best, seconds)
            print(f"TRL, batch {size}, checkpointing {checkpointing}: {seconds:.3f} s a step, peak {peak_gb():.1f} GB")
        except torch.OutOfMemoryError:
            print(f"TRL, batch {size}, checkpointing {checkpointing}: out of memory")
        release()
    return best


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="1.5b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--answers", type=int, default=1, help="per prompt")
    parser.add_argument("--no_trl", action="store_true")
    options = parser.parse_args()
    (sizes, rank), gpu = SHAPES[options.shape], options.device == "cuda"
    if gpu and not torch.cuda.is_available():
        parser.error("there is no GPU here")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        check(folder := Path(scratch), sizes, gpu)
        release()
        rows = random_rows(options.steps * options.batch_size, sizes, options.answers)
        job = make_job(folder, save_random_model(folder / "model", sizes), rows, gpu, options.batch_size, rank)
        ours = time_raykto(job)
        release()
        if not options.no_trl:
            print(f"raykto is {time_trl(folder, job, rows) / ours:.2f} times as fast as TRL's best")


if __name__ == "__main__":
    main()
