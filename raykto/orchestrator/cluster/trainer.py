"""One training run on Ray Train, in a thread, so that the driver stays free to record it."""

import threading
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig, UserCallback
from ray.train.torch import TorchTrainer

from raykto.orchestrator.cluster.connection import is_private
from raykto.orchestrator.cluster.environments import collect_seldom, worker_environment
from raykto.orchestrator.cluster.mailbox import Mailbox
from raykto.orchestrator.cluster.placement import Share, on_node, this_node
from raykto.orchestrator.cluster.process_group import OwnProcessGroup, join_process_group
from raykto.workers.errors import RunError, UsageError
from raykto.workers.model.sizing.memory import may_shard
from raykto.workers.training.batches import longest_example
from raykto.workers.training.events import Ended, Event
from raykto.workers.training.job import Job

RAY_TRAIN_START_TIMEOUT = 60  # seconds that Ray Train waits for resources in each try
WIND_DOWN = 20  # seconds


def _work(settings: dict[str, Any]) -> None:
    collect_seldom()
    import torch

    from raykto.workers.training.session import Session

    job, mailbox = ray.get(settings["job"]), settings["mailbox"]
    if shrunk := ray.get(mailbox.shrunk_fit.remote()):
        job = replace(job, fit=shrunk, ran_out_of_memory=True)

    def report(event: Event) -> bool:
        return bool(ray.get(mailbox.post.remote(event)))

    join_process_group(job.gpu)
    try:
        Session(job, report).run()
    except (UsageError, RunError) as error:  # raising these would only have Ray Train try again
        report(Ended(error))
    else:
        torch.distributed.destroy_process_group()


def _trainer_class() -> Any:
    if not is_private():
        return TorchTrainer
    from raykto.orchestrator.cluster.lean_trainer import LeanTrainer

    return LeanTrainer


class _TellMailbox(UserCallback):
    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        ray.get(
            self._mailbox.failed.remote([f"{type(error).__name__}: {error}" for error in worker_exceptions.values()])
        )


class Training:
    def __init__(self, job: Job, share: Share) -> None:
        self.job = job
        mailbox: Any = ray.remote(num_cpus=0, scheduling_strategy=on_node(this_node()))(Mailbox)
        longest = longest_example(job.train.slots[:, : job.train.trained])
        self._mailbox = mailbox.remote(job.fit, longest, may_shard(job.config, share.count))
        self._scratch = job.output / f".ray-train.{uuid.uuid4().hex[:8]}.partial"
        self._error: BaseException | None = None
        trainer = _trainer_class()(
            _work,
            torch_config=OwnProcessGroup(),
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

    def _fit(self, trainer: TorchTrainer) -> None:
        try:
            trainer.fit()
        except BaseException as error:
            self._error = error
        with suppress(OSError):
            self._scratch.delete()

    def poll(self, stopping: bool) -> list[Event]:
        """What has happened since the last call. The first `Ended` is the one that counts."""
        ended = not self._thread.is_alive()
        events: list[Event] = ray.get(self._mailbox.collect.remote(stopping))
        return [*events, Ended(self._error)] if ended else events

    def wait(self) -> None:
        self._thread.join(WIND_DOWN)
