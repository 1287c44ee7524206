import time

import mlflow
import pytest

from raykto.orchestrator import tracking
from raykto.orchestrator.health import data_warnings, training_warnings
from raykto.orchestrator.logs import redact
from raykto.orchestrator.tracking import Tracker
from raykto.workers.config import Mlflow
from raykto.workers.objectives.kto import KTO
from tests.support.cluster import BIN, free_port, server


def test_records_wait_for_a_server_that_goes_away(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "PATIENCE", 1.0)
    port = free_port()
    command = [
        BIN / "mlflow",
        "server",
        "--port",
        port,
        "--workers",
        1,
        "--backend-store-uri",
        f"sqlite:///{tmp_path}/m.db",
    ]
    command += ["--artifacts-destination", tmp_path / "artifacts"]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    config = Mlflow(tracking_uri=f"http://user:hunter2pass@127.0.0.1:{port}")
    with server(command, port):
        tracker = Tracker(config, "uid", "name")
        tracker.parameters({"long": "x" * 10_000, "uri": config.tracking_uri})
        tracker.metrics({"loss": 1.0}, 1)
        assert tracker.flush()
    started = time.monotonic()
    tracker.metrics({"loss": 0.5}, 2)
    assert time.monotonic() - started < 0.5 and not tracker.flush()
    monkeypatch.setattr(tracking, "PATIENCE", 60.0)
    with server(command, port):
        assert tracker.flush()
        restarted = Tracker(config, "uid", "name")
        restarted.parameters({"long": "changed"})
        restarted.metrics({"loss": 0.5}, 2), restarted.metrics({"loss": 0.25}, 3), restarted.status("succeeded")
        assert restarted.flush() and restarted.run_id == tracker.run_id
        client = mlflow.MlflowClient(f"http://127.0.0.1:{port}")
        run = client.get_run(tracker.run_id)
        assert [(each.step, each.value) for each in client.get_metric_history(tracker.run_id, "loss")] == [
            (1, 1),
            (2, 0.5),
            (3, 0.25),
        ]
    assert run.info.status == "FINISHED" and run.data.params["long"] == "x" * 6000
    assert b"hunter2pass" not in (tmp_path / "m.db").read_bytes()


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://user:SECRET99@host:5432/db",
        "s3://key:with/SECRET99+slash@bucket/path",
        "https://SECRET99@host/x",
        "https://user:SECRET99@a@host/x",
        "https://host/file.csv?X-Amz-Signature=SECRET99&x=1",
        "mysql://host/db?password=SECRET99",
        "refused: hf_SECRET99",
    ],
)
def test_secrets_are_redacted(text, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET99")
    assert "SECRET99" not in redact(text) and "***" in redact(text)


@pytest.mark.parametrize(
    "text", ["sqlite:////home/a@b/mlflow.db", "hf://datasets/org/name@main/x.csv", "http://host:5000/#/a"]
)
def test_other_text_is_left_alone(text):
    assert redact(text) == text


@pytest.mark.parametrize(
    ("late", "expected"),
    [
        ({}, set()),
        ({"grad_norm": 0.001}, {"saturated"}),
        ({"rewards/desirable": -2.0, "rewards/undesirable": -3.0}, {"falling"}),
        ({"rewards/undesirable": -3.0}, set()),
        ({"kl": 30.0}, {"kl"}),
    ],
)
def test_health_of_training(late, expected):
    healthy = {"grad_norm": 1.0, "rewards/desirable": 0.2, "rewards/undesirable": -0.3, "kl": 0.5}
    warnings = training_warnings(KTO(), [healthy] * 5 + [healthy | late] * 8)
    assert warnings.keys() == expected and all("--" in text for text in warnings.values())


def test_health_of_truncation():
    def summary(cut):
        fates = {
            "desirable": {"whole": 100 - cut, "cut": cut, "dropped": 0},
            "undesirable": {"whole": 95, "cut": 3, "dropped": 2},
        }
        return {"by_label": fates}

    assert not data_warnings(summary(8)) and "40% of desirable" in data_warnings(summary(40))["truncation"]
