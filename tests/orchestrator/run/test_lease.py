import subprocess
import threading
import time
from dataclasses import replace

import psutil
import pytest

from raykto.orchestrator.run import lease
from raykto.orchestrator.run.lock import locked
from raykto.orchestrator.run.output import Output
from raykto.workers.errors import LeaseLost, UsageError
from raykto.workers.storage import LeaseToken, Location
from tests.support import local
from tests.support.cluster import RAYKTO, flags, kill_family, wait_for

ANOTHER_JOB = b"f" * 32 + b" 1.0"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT", 0.2)
    monkeypatch.setattr(lease, "LEASE", 1.5)


def never():
    pytest.fail("the lease was lost")


def test_a_lease_keeps_out_a_second_job_but_not_a_rerun(s3):
    folder = Location.parse(s3("locked"))
    (folder / ".lock").write(ANOTHER_JOB)
    with locked(folder, never), pytest.raises(UsageError, match="Another job"), locked(folder, never):
        pass
    assert not (folder / ".lock").exists()


@pytest.mark.parametrize("earlier", [None, ANOTHER_JOB])
def test_of_two_jobs_that_saw_the_same_lock_one_may_write_it(s3, earlier):
    folder = Location.parse(s3(f"raced-{bool(earlier)}"))
    if earlier:
        (folder / ".lock").write(earlier)
    first, second = (lease.Lease(folder, never) for _ in range(2))
    version = first._store.read()[1]
    assert first._write(version) and not second._write(version)
    assert first.token.is_held() and not second.token.is_held()


def test_a_users_own_lock_file_is_refused(s3):
    folder = Location.parse(s3("users"))
    (folder / ".lock").write(b"mine")
    with pytest.raises(UsageError, match="not raykto's"), locked(folder, never):
        pass
    assert (folder / ".lock").read() == b"mine"


@pytest.mark.parametrize("paused", [False, True])
def test_a_lost_lease_stops_writes_and_is_left_to_its_new_holder(s3, paused, monkeypatch):
    folder, lost = Location.parse(s3(f"lost-{paused}")), threading.Event()
    monkeypatch.setattr(lease, "HEARTBEAT", 60 if paused else 0.2)
    with locked(folder, lost.set) as lock:
        (folder / ".lock").write(ANOTHER_JOB)
        time.sleep(lease.LEASE) if paused else lost.wait(10)
        with pytest.raises(LeaseLost):
            Output(folder, lock.require).write_document("report.html", "stale")
    assert list(folder.list()) == [".lock"] and (folder / ".lock").read() == ANOTHER_JOB and lost.is_set() != paused


def test_workers_write_no_checkpoint_under_another_jobs_lease(model, feedback, tmp_path):
    job = local.make_job(tmp_path, model=model, data=feedback, checkpoint_every=1)
    (job.output / ".lock").write(ANOTHER_JOB)
    with pytest.raises(LeaseLost):
        local.run(replace(job, lease=LeaseToken(job.output / ".lock", "0" * 32)))
    assert list(job.output.list()) == [".lock"]


@pytest.mark.slow
def test_a_job_that_loses_its_lease_stops(s3, model, feedback, tmp_path):
    output = Location.parse(s3("job"))
    options = flags(model=model, data=feedback, output=output, cache=tmp_path / "cache", max_steps=10**6)
    job = psutil.Popen([*RAYKTO, "kto", *options, "--checkpoint_every", "50"], stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: (output / "checkpoints").list() or job.poll() is not None, every=0.5)
        (output / ".lock").write(ANOTHER_JOB)
        errors = job.communicate(timeout=60)[1]
    finally:
        kill_family(job)
    assert job.returncode == 1 and "Another job has taken over" in errors and "hunter2pass" not in errors
    assert not (output / "result.json").exists() and (output / ".lock").read() == ANOTHER_JOB
