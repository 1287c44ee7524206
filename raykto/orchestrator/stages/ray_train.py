"""One training run on Ray Train, in a thread, so that the driver stays free to record it."""

import threading
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, UserCallback
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raykto.orchestrator.environments import collect_seldom, worker_environment
from raykto.orchestrator.resources import Share
from raykto.orchestrator.stages.lean_trainer import LeanTrainer
from raykto.orchestrator.stages.mailbox import Event, Mailbox
from raykto.workers.errors import RunError, UsageError
from raykto.workers.model.sizing.memory import may_shard
from raykto.workers.training.batches import longest_example
from raykto.workers.training.job import Job

RAY_TRAIN_START_TIMEOUT = 60  # seconds that Ray Train waits for resources in each try


def _work(settings: dict[str, Any]) -> None:
    collect_seldom()
    from raykto.workers.training.session import Session

    job, mailbox = ray.get(settings["job"]), settings["mailbox"]
    if shrunk := ray.get(mailbox.shrunk_fit.remote()):
        job = replace(job, fit=shrunk, ran_out_of_memory=True)

    def report(kind: str, content: Any) -> bool:
        return bool(ray.get(mailbox.post.remote(kind, content)))

    try:
        Session(job, report).run()
    except (UsageError, RunError) as error:  # raising these would only have Ray Train try again
        report("fatal", error)


class _TellMailbox(UserCallback):
    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        ray.get(
            self._mailbox.failed.remote([f"{type(error).__name__}: {error}" for error in worker_exceptions.values()])
        )


class Training:
    def __init__(self, job: Job, share: Share) -> None:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        mailbox: Any = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox)
        longest = longest_example(job.train.slots[:, : job.train.trained])
        self._mailbox = mailbox.remote(job.fit, longest, may_shard(job.config, share.count))
        self._scratch = job.output / ".ray-train"
        self._error: BaseException | None = None
        trainer = LeanTrainer(
            _work,
            train_loop_config={"job": ray.put(job), "mailbox": self._mailbox},
            scaling_config=ScalingConfig(
                num_workers=share.count, use_gpu=bool(share.gpus), resources_per_worker=share.bundle
            ),
            run_config=RunConfig(
                name=uuid.uuid4().hex,  # Ray Train would resume by name alone; our checkpoints check what they resume
                storage_path=self._scratch.path,
                storage_filesystem=self._scratch.filesystem,
                failure_config=FailureConfig(
                    max_failures=job.config.max_failures,
                    controller_failure_limit=int(job.config.resource_timeout // RAY_TRAIN_START_TIMEOUT),
                ),
                callbacks=[_TellMailbox(self._mailbox)],
                worker_runtime_env=worker_environment(job.gpu, job.threads),
            ),
        )
        self._thread = threading.Thread(target=self._fit, args=(trainer,), daemon=True)
        self._thread.start()

    def _fit(self, trainer: LeanTrainer) -> None:
        try:
            trainer.fit()
        except BaseException as error:
            self._error = error
        with suppress(OSError):
            self._scratch.delete()

    def poll(self, stopping: bool) -> list[Event]:
        """What has happened since the last call. The last event of all is "ended", with Ray Train's error if any."""
        ended = not self._thread.is_alive()
        events: list[Event] = ray.get(self._mailbox.collect.remote(stopping))
        return [*events, ("ended", self._error)] if ended else events

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)
