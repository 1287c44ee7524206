"""Jobs that are stopped or killed, and then run again."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import time

import mlflow
import psutil
import pytest

from tests.support import tiny
from tests.support.cluster import BIN, RAYKTO, Cluster, alive, family, flags, kill_family, wait_for

STEPS = 150
LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::"}


class Job:
    def __init__(self, folder, **options):
        self.folder, self.output, self.store = folder, folder / "out", f"sqlite:///{folder}/mlflow.db"
        places = {"output": self.output, "cache": folder / "cache", "mlflow.tracking_uri": self.store}
        self.command = [*RAYKTO, "kto", *flags(**places, learning_rate=0.001, max_steps=STEPS, **options)]

    def start(self, *prefix, **environment):
        with (self.folder / "log").open("a") as log:
            self.process = psutil.Popen(
                [*prefix, *self.command], stdout=log, stderr=log, env=os.environ | environment, start_new_session=True
            )
        return self.process

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def result(self):
        return json.loads((self.output / "result.json").read_text())

    def steps_done(self):
        file = self.output / "metrics.jsonl"
        return file.read_text().count("\n") if file.exists() else 0

    def outcome(self):
        """What no failure may change."""
        steps = [
            (step["step"], step["loss"], step["grad_norm"]) for step in tiny.read_rows(self.output / "metrics.jsonl")
        ]
        return (self.output / "model/model.safetensors").read_bytes(), steps, self.result["rows"]

    def mlflow_run(self):
        client = mlflow.MlflowClient(self.store)
        [run] = client.search_runs(["1"])
        return run.info.status, sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "loss"))


@pytest.fixture(scope="module")
def long_file(tmp_path_factory):
    """Several shards: each row has a long system prompt, which truncation cuts off again."""
    rows = [row | {"system": f"{at} " + "very " * 700} for at, row in enumerate(tiny.feedback(9000))]
    return tiny.write_rows(tmp_path_factory.mktemp("long") / "rows.jsonl", rows)


def assert_no_orphans(cluster):
    def left():
        return [
            process
            for title in ("TrainController", "Mailbox", *TITLES.values())
            for _, process in cluster.processes(title)
        ]

    with contextlib.suppress(AssertionError):
        wait_for(lambda: not left(), 30)
    assert not left()


@pytest.fixture
def jobs(tmp_path):
    made = []

    def make(name, **options):
        (tmp_path / name).mkdir()
        made.append(Job(tmp_path / name, **options))
        return made[-1]

    yield make
    for job in made:
        if hasattr(job, "process"):
            kill_family(job.process)


def test_a_private_cluster_is_quiet_and_stops_with_its_job(jobs, model, feedback, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("RAY_", "GLOO", "MLFLOW", "DO_NOT"))]:
        monkeypatch.delenv(name)
    (home := tmp_path / "home").mkdir()
    job, trace = jobs("job", model=model, data=feedback, checkpoint_every=0, micro_batch_tokens=1), tmp_path / "trace"
    tracing = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto", "-o", str(trace)]
    process = job.start(*(tracing if shutil.which("strace") else []), HOME=str(home))
    wait_for(lambda: job.steps_done() >= 2 or process.poll() is not None, 240)
    members = family(process)
    [server] = [each for each in members if each.name() == "gcs_server"]
    assert server.environ()["RAY_AUTH_MODE"] == "token" and server.environ()["RAY_AUTH_TOKEN"] not in job.log
    next(each for each in members if each.cmdline()[:3] == RAYKTO).terminate()
    assert process.wait(90) == 1 and job.result["status"] == "stopped", job.log
    assert job.mlflow_run()[0] == "KILLED" and (job.output / f"checkpoints/step-{job.steps_done():08d}").exists()
    wait_for(lambda: not any(map(alive, members)), 10)
    assert not list(home.iterdir())
    if trace.exists():
        assert set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text())) <= LOOPBACK

    stopped_at, process = job.steps_done(), job.start()
    wait_for(lambda: job.steps_done() > stopped_at or process.poll() is not None)
    members = family(process)
    os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
    assert process.wait(90) == 1 and f"Resumed from step {stopped_at}" in job.log and "Traceback" not in job.log
    assert job.result["status"] == "stopped" and job.log.count("Checkpoint at step") == 2
    wait_for(lambda: not any(map(alive, members)), 10)


@pytest.mark.slow
def test_ray_job_stop_and_a_working_dir(jobs, model, feedback, tmp_path):
    job, project = jobs("job", model="model", data="rows.jsonl", micro_batch_tokens=1), tmp_path / "project"
    shutil.copytree(model, project / "model"), shutil.copy(feedback, project / "rows.jsonl")
    with Cluster(cpus=2) as cluster:

        def ray_job(action, *arguments):
            command = [BIN / "ray", "job", action, "--address", cluster.dashboard, *arguments]
            return subprocess.run(command, capture_output=True, text=True)

        relative = ray_job("submit", "--working-dir", project, "--", *job.command, "--output", "here")
        assert relative.returncode and "which Ray deletes" in relative.stdout
        ray_job("submit", "--no-wait", "--submission-id", "mine", "--working-dir", project, "--", *job.command)
        wait_for(lambda: job.steps_done() >= 2)
        ray_job("stop", "mine")
        assert job.result["status"] == "stopped" and job.mlflow_run()[0] == "KILLED"
        assert_no_orphans(cluster)
        assert ray_job("submit", "--working-dir", project, "--", *job.command).returncode == 0
    assert job.mlflow_run() == ("FINISHED", list(range(1, STEPS + 1)))


TITLES = {"prepare": "MapWorker", "reference": "ScoringActor", "train": "RayTrainWorker"}
FAULTS = [
    *((stage, victim) for stage in ("prepare", "reference") for victim in ("actor", "driver", "node")),
    *(("train", victim) for victim in ("actor", "driver", "node", "TrainController")),
]


def progress(job, stage):
    pattern = {"prepare": "truncated/*.json", "reference": "scores/*/*.json"}.get(stage)
    return len(list((job.folder / "cache/v1").glob(pattern))) if pattern else job.steps_done()


def inject(job, cluster, stage, victim, rng):
    """Kill a process once the stage is some way further. Return the shards that were finished by then."""
    goal = progress(job, stage) + rng.randint(*{"prepare": (0, 1), "reference": (0, 4), "train": (1, 20)}[stage])

    def ready():
        if job.process.poll() is not None:
            assert job.process.returncode, "the job finished before all its faults"
            job.start(RAY_ADDRESS=cluster.address)
        return progress(job, stage) >= goal and cluster.processes(TITLES[stage])

    node, actor = rng.choice(wait_for(ready, 240))
    time.sleep(rng.random() / 20)
    finished = {file: file.stat().st_ino for file in (job.folder / "cache/v1").glob("scores/*/*.json")}
    if victim == "node":
        kill_family(node)
        cluster.add_node(cpus=1)
    else:
        target = {"actor": actor, "driver": job.process}.get(victim) or cluster.processes(victim)[0][1]
        with contextlib.suppress(psutil.NoSuchProcess):
            target.kill()
    wait_for(lambda: not alive(actor), 60)  # no orphan, whoever died
    return finished


@pytest.fixture(scope="module")
def unbroken(model, long_file, tmp_path_factory):
    options = {
        "model": model,
        "data": long_file,
        "workers": 2,
        "checkpoint_every": 7,
        "max_length": 160,
        "truncation_mode": "keep_end",
    }
    with Cluster(cpus=0) as cluster:
        cluster.add_node(cpus=1), cluster.add_node(cpus=1)
        job = Job(tmp_path_factory.mktemp("unbroken"), **options)
        assert job.start(RAY_ADDRESS=cluster.address).wait(400) == 0, job.log
        yield cluster, options, job.outcome()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_ROUNDS", "1"))))
def test_kills_at_random_moments_change_nothing(jobs, unbroken, seed):
    """Each round kills every kind of process once in every stage: ten faults. `make test-faults` runs three."""
    (cluster, options, expected), rng, kept = unbroken, random.Random(seed), {}
    job = jobs("broken", **options)
    job.start(RAY_ADDRESS=cluster.address)
    for stage, victim in sorted(FAULTS, key=lambda fault: (list(TITLES).index(fault[0]), rng.random())):
        print("killing", stage, victim, flush=True)
        kept |= inject(job, cluster, stage, victim, rng)
    if job.process.wait(300):
        assert job.start(RAY_ADDRESS=cluster.address).wait(300) == 0, job.log
    print(job.log)
    assert job.outcome() == expected and "Restarting from the last checkpoint" in job.log
    assert job.mlflow_run() == ("FINISHED", list(range(1, STEPS + 1)))
    assert all(file.stat().st_ino == inode for file, inode in kept.items())
    assert_no_orphans(cluster)
