"""S3, nodes that share nothing, locks and full disks."""

import json
import os
import resource
import signal
import subprocess
import sys
import uuid

import psutil
import pyarrow as pa
import pytest

from raykto.orchestrator.data.cache import Cache
from raykto.orchestrator.run import lock
from raykto.workers.storage import Location
from tests.orchestrator.run.conftest import KEYS
from tests.support import local, tiny
from tests.support.cluster import BIN, RAYKTO, Cluster, flags, kill_family, wait_for


def test_data_on_s3(s3, raykto, model, feedback):
    Location.parse(s3("data/part-1.jsonl")).write(Location(feedback).read())
    expected = raykto("inspect", "--model", model, "--data", feedback, "--json")[1]
    for path in ("data/part-1.jsonl", "data", "data/part-*.jsonl"):
        assert raykto("inspect", "--model", model, "--data", s3(path), "--json")[1] == expected
    for path in ("data", "missing.jsonl"):
        said = "".join(raykto("inspect", "--model", model, "--data", s3(path))[1:])
        assert "s3://***@bucket" in said and "hunter2pass" not in said


def test_checkpoints_and_the_model_on_s3(s3, model, feedback, tmp_path):
    job = local.make_job(tmp_path, model=model, data=feedback, checkpoint_every=1, keep_checkpoints=1)
    remote = type(job)(**vars(job) | {"output": Location.parse(s3("run"))})
    local.run(job), local.run(remote, stop_after=2)
    assert len(local.run(remote)["step"]) == 1
    assert (remote.output / "model/model.safetensors").read() == (job.output / "model/model.safetensors").read()
    assert list((remote.output / "checkpoints").list()) == ["step-00000003"]


def test_two_jobs_may_not_share_one_output(model, feedback, tmp_path):
    with lock.locked(Location(str(tmp_path)), pytest.fail):
        second = subprocess.run(
            [*RAYKTO, "kto", *flags(model=model, data=feedback, output=tmp_path)], capture_output=True, text=True
        )
    assert (
        second.returncode == 2 and "Another job is running" in second.stderr and not (tmp_path / "result.json").exists()
    )


def test_a_write_that_runs_out_of_room_leaves_nothing_that_looks_whole(model, feedback, tmp_path):
    job, cache = (
        local.make_job(tmp_path, model=model, data=feedback, checkpoint_every=1),
        Cache.at(str(tmp_path / "cache")),
    )
    local.run(job, stop_after=1)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError):
            cache.put("tokens", "key", pa.table({"numbers": range(50_000)}), {})
        with pytest.raises(Exception, match="too large"):
            local.run(job)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits), signal.signal(signal.SIGXFSZ, handler)
    assert cache.get("tokens", "key") is None and not (cache.root / "tokens").list()
    assert [step["step"] for step in local.run(job)["step"]] == [2, 3]


@pytest.fixture
def two_hosts(tmp_path):
    """Two network namespaces joined by one cable and to nothing else. Each has its own `private` folder."""
    names, private = [f"raykto{uuid.uuid4().hex[:6]}" for _ in range(2)], tmp_path / "private"
    private.mkdir()
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}")
    for number, name in enumerate(names, 1):
        commands += [
            f"-n {name} {step}"
            for step in (f"addr add 10.77.0.{number}/24 dev cable", "link set cable up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        hidden = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(private)]
        yield ["ip", "netns", "exec", names[0]], ["ip", "netns", "exec", names[1], *hidden], private
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_two_hosts_that_share_only_s3(two_hosts, model, tmp_path, monkeypatch):
    first, second, private = two_hosts
    remote = {
        "AWS_ENDPOINT_URL": "http://10.77.0.1:9000",
        "GLOO_SOCKET_IFNAME": "cable",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    }
    for name, value in (KEYS | remote).items():
        monkeypatch.setenv(name, value)
    data = tiny.write_rows(private / "rows.jsonl", tiny.feedback(24))  # only the driver's host has it

    def on_first(*command, **more):
        return subprocess.run([*first, *command], capture_output=True, text=True, env=os.environ | more)

    def s3_client(expression):
        return on_first(sys.executable, "-c", f"import boto3; s3 = boto3.client('s3'); print({expression})")

    store = psutil.Popen([*first, BIN / "moto_server", "-H", "10.77.0.1", "-p", "9000"], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: s3_client("s3.create_bucket(Bucket='bucket')").returncode == 0)
        with Cluster(cpus=1, inside=first, host="10.77.0.1") as cluster:
            cluster.add_node(cpus=1, inside=second, host="10.77.0.2")
            job = [
                *RAYKTO,
                "kto",
                *flags(model=model, data=data, workers=2, batch_size=8, learning_rate=0.001, checkpoint_every=1),
            ]
            refused = on_first(
                *job, *flags(output=private / "out", cache="s3://bucket/cache"), RAY_ADDRESS=cluster.address
            )
            assert refused.returncode == 2 and "10.77.0.2 cannot reach --output" in refused.stderr, refused.stderr
            done = on_first(
                *job,
                *flags(output="s3://bucket/out", cache="s3://bucket/cache", sharding="fsdp"),
                RAY_ADDRESS=cluster.address,
            )
            assert done.returncode == 0, done.stdout + done.stderr
        lines = s3_client(
            "s3.get_object(Bucket='bucket', Key='out/metrics.jsonl')['Body'].read().decode().strip()"
        ).stdout
        assert (
            "out/model/model.safetensors" in s3_client("s3.list_objects_v2(Bucket='bucket', Prefix='out/model')").stdout
        )
    finally:
        kill_family(store)
    expected = local.curve(local.run(local.make_job(tmp_path, model=model, data=data)), ["loss"])
    assert [json.loads(line)["loss"] for line in lines.splitlines()] == pytest.approx(expected, abs=1e-5)
