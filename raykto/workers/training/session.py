"""One attempt at a run: resume, train, evaluate, checkpoint, and save the model."""

import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from raykto.workers.errors import RunError, UsageError
from raykto.workers.model.sizing.memory import GB
from raykto.workers.training.batches import Batches
from raykto.workers.training.checkpoint import Checkpoints
from raykto.workers.training.evaluation import evaluate
from raykto.workers.training.events import Checkpointed, Evaluated, Event, Finished, Sample, Started, Stepped
from raykto.workers.training.export import export
from raykto.workers.training.job import Job
from raykto.workers.training.loop import make_optimizer, train
from raykto.workers.training.merit import best_evaluation
from raykto.workers.training.metrics import Metrics
from raykto.workers.training.policy import Policy
from raykto.workers.training.saved import is_saved

Report = Callable[[Event], bool]
"""Takes an event from the first worker, and answers whether the run has been asked to stop."""


@dataclass
class Progress:
    """What a checkpoint holds besides tensors."""

    identity: dict[str, str]
    workers: int = 0
    budget: int = 0  # with the same of both, a resumed run rounds as an unbroken one
    steps: list[Metrics] = field(default_factory=list)
    evaluations: list[Metrics] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # of the latest evaluation
    answers_before: list[str] = field(default_factory=list)


class Session:
    def __init__(self, job: Job, report: Report) -> None:
        self.job, self.policy = job, Policy(job)
        self._report = report if self.policy.rank == 0 else lambda event: False
        self._optimizer, self._tokenizer = make_optimizer(self.policy, job), job.tokenizer.load()
        self._checkpoints = Checkpoints(job, self.policy, self._optimizer)
        self._total = Batches(len(job.train), job.config).steps
        self._progress = self._resume()
        self._resumed_from = len(self._progress.steps)
        self._saved_at = time.monotonic()

    def _resume(self) -> Progress:
        job, started = self.job, time.perf_counter()
        identity = {"prepared data": job.train.digest(), "reference scores": job.scores_identity}
        stored = self._checkpoints.restore_latest()
        progress = Progress(**stored) if stored else Progress(identity)
        if job.only_saves and len(progress.steps) != job.only_saves:
            raise RunError(f"The last checkpoint in {job.output} is damaged. Give another --output to train again.")
        if progress.identity["reference scores"] != job.scores_identity and not job.only_saves:
            raise UsageError(
                f"The checkpoint in {job.output} was trained with other reference scores. Use a new --output."
            )
        # The run's files and settings are the same, so only another release or tokenizer can have changed these.
        has_new_batches = progress.identity != identity
        progress.identity = identity
        if progress.workers == self.policy.workers and not (job.config.micro_batch_tokens or job.ran_out_of_memory):
            self.job = replace(job, fit=replace(job.fit, budget=progress.budget))
        progress.workers, progress.budget = self.policy.workers, self.job.fit.budget
        seconds = time.perf_counter() - started
        path, passed_over = str(self.policy.logprobs.path), self.policy.passed_over
        fit = replace(self.job.fit, sharded=self.policy.sharded)
        self._report(Started(progress.steps, progress.evaluations, has_new_batches, path, passed_over, fit, seconds))
        return progress

    def run(self) -> None:
        job, progress, config = self.job, self._progress, self.job.config
        if not progress.steps:
            self._evaluate(0)
            progress.answers_before = self._answer_samples()
        usual = -(-self._total // 20) if config.early_stopping else max(10, -(-self._total // 4))
        eval_every = config.eval_every or usual
        is_trained = self._stalled() or (
            progress.steps and not self._optimizer.state
        )  # the last checkpoint has no state
        for metrics in () if is_trained else train(self.policy, self._optimizer, job, len(progress.steps)):
            step = int(metrics["step"])
            progress.steps.append(metrics | {"memory_gb": self._peak_memory() / GB})
            asked = self._report(Stepped(progress.steps[-1]))
            overdue = time.monotonic() - self._saved_at > 60 * config.checkpoint_minutes
            stopping, overdue = map(bool, self.policy.largest(asked, overdue))
            if step % eval_every == 0:
                self._evaluate(step)
            if step == self._total or self._stalled():
                break
            if stopping or overdue or step == self._best() or step % (config.checkpoint_every or self._total) == 0:
                self._checkpoint(step)
            if stopping:
                return
        if progress.evaluations and progress.evaluations[-1]["step"] != len(progress.steps):
            self._evaluate(len(progress.steps))
        self._finish()

    def _best(self) -> int | None:
        best = best_evaluation(self.job.objective, self._progress.evaluations)
        return int(best["step"]) if best else None

    def _stalled(self) -> bool:
        patience, best = self.job.config.early_stopping, self._best()
        return bool(patience and best and sum(each["step"] > best for each in self._progress.evaluations) >= patience)

    def _evaluate(self, step: int) -> None:
        if self.job.held_out:
            metrics, self._progress.rewards = evaluate(self.policy, self.job, self.job.held_out, step)
            self._progress.evaluations.append(metrics)
            self._report(Evaluated(metrics))

    def _checkpoint(self, step: int) -> None:
        started = time.monotonic()
        self._checkpoints.save(step, vars(self._progress))
        self._checkpoints.prune(step, self.job.config.keep_checkpoints, self._best())
        self._saved_at = time.monotonic()
        self._report(Checkpointed(step, self._saved_at - started))

    def _answer_samples(self) -> list[str]:
        ends = self.policy.logprobs.model.generation_config.eos_token_id
        stop = sorted({*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id} - {None})
        config, answers = self.job.config, []
        for prompt in self.job.sample_prompts:
            room = max(1, min(config.sample_tokens, config.max_length - len(prompt)))
            answers.append(
                self._tokenizer.decode(self.policy.logprobs.generate(prompt, room, stop), skip_special_tokens=True)
            )
        return answers

    def _export(self, name: str) -> None:
        """A model that an earlier attempt saved from these same weights stays as it is."""
        folder = self.job.output / name
        has_trained = len(self._progress.steps) > self._resumed_from
        if has_trained or not self.policy.gathered(is_saved(folder))[0]:
            export(self.policy, self.job, folder, self._tokenizer)

    def _finish(self) -> None:
        job, progress, best = self.job, self._progress, self._best()
        last = len(progress.steps)
        if last > self._resumed_from:  # so that an export that fails, or is deleted, costs no training
            self._optimizer.state.clear()
            self._checkpoint(last)
        prompts = [self._tokenizer.decode(prompt, skip_special_tokens=True) for prompt in job.sample_prompts]
        rows = zip(job.config.sample_prompts or prompts, progress.answers_before, self._answer_samples(), strict=True)
        samples = [Sample(prompt=prompt, before=before, after=after) for prompt, before, after in rows]
        self._export("model")
        manifest = self._checkpoints.whole(best) if best and best != last else None
        if best and manifest:
            self._checkpoints.restore(best, manifest)
            self._export("best_model")
        self._report(Finished(samples, progress.rewards, best if manifest else None))

    def _peak_memory(self) -> int:
        if self.job.gpu:
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
