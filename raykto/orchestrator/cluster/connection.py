"""Joins the cluster that RAY_ADDRESS names, or starts a private one for the length of the job."""

import logging
import os
import secrets
import shutil
import signal
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import psutil

from raykto.orchestrator.cluster import processes
from raykto.workers.errors import UsageError

# Nothing reads these on a private cluster, and each wake-up stalls all threads of a worker that uses every core.
UNWATCHED = {
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "io_context_event_loop_lag_collection_interval_ms": -1,
    "gcs_pull_resource_loads_period_milliseconds": 10_000,
}


def is_private() -> bool:
    return os.environ.get("RAY_ADDRESS", "") in ("", "local")


def configure() -> None:
    """Ray reads these when it is imported."""
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    os.environ.setdefault("RAY_TRAIN_ENABLE_PREEMPTION_WATCHER", "0")  # one more process, for a signal not read here
    if is_private():
        os.environ.update(
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # despite its name, the switch for a node on 127.0.0.1
            VLLM_HOST_IP="127.0.0.1",
            VLLM_NO_USAGE_STATS="1",
        )
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")


def end_helpers() -> None:
    """Ray Data leaves named actors behind, which it starts again on demand. On a shared cluster they are not ours."""
    import ray

    named: Any = ray.util.list_named_actors(all_namespaces=True) if is_private() else ()
    for each in named:
        if "Autoscaling" not in each["name"]:  # Ray Train needs this one next
            ray.kill(ray.get_actor(**each))


def _quieten() -> None:
    import ray.data
    import ray.train  # it sets up its logger when imported

    warnings.simplefilter("ignore")  # again, as Ray turns its own back on
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = context.print_on_execution_start = False
    for name in ("ray", "ray.data", "ray.train"):
        logging.getLogger(name).setLevel(logging.CRITICAL)


def _shut_down(older: set[psutil.Process]) -> None:
    """Ray Train's controller sometimes hangs while it exits, and would outlive the cluster."""
    import ray

    started = processes.with_descendants(processes.children() - older)
    ray.shutdown(wait_for_processes=True)
    processes.end(started, patience=0)


def job_id() -> str | None:
    import ray

    return ray.get_runtime_context().get_job_id() if ray.is_initialized() else None


def _start_private(stack: ExitStack, verbose: bool, **options: Any) -> None:
    import ray
    from ray._private.node import Node

    folder = tempfile.mkdtemp(prefix="raykto-", dir="/tmp")  # short, as it holds Unix sockets
    if not verbose:  # Ray's logs are in it
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
    stack.callback(_shut_down, processes.children())
    # Even without a dashboard, Ray starts its usage module, which asks cloud metadata addresses.
    # The two monitors serve an autoscaler and forward logs; they only cost seconds here.
    unwanted = ["start_api_server", "start_monitor", *([] if verbose else ["start_log_monitor"])]
    with mock.patch.multiple(Node, **dict.fromkeys(unwanted, mock.DEFAULT)):
        options |= {"object_store_memory": 1 << 29, "_temp_dir": folder, "_system_config": UNWATCHED}
        ray.init("local", include_dashboard=False, **options)


def _join(stack: ExitStack, **options: Any) -> None:
    import ray

    stack.callback(ray.shutdown)
    try:
        ray.init(**options)
    except ConnectionError as error:
        raise UsageError(f"Cannot reach the cluster at RAY_ADDRESS={os.environ['RAY_ADDRESS']}: {error}") from None


@contextmanager
def connected(verbose: bool) -> Iterator[None]:
    options = {"log_to_driver": verbose, "logging_level": logging.INFO if verbose else logging.ERROR}
    on_terminate = signal.getsignal(signal.SIGTERM)
    with ExitStack() as stack:
        if is_private():
            _start_private(stack, verbose, **options)
        else:
            _join(stack, **options)
        signal.signal(signal.SIGTERM, on_terminate)  # ray.init sets its own
        if not verbose:
            _quieten()
        yield
