import time

import mlflow
import pytest

from raykto.orchestrator.reporting import tracking
from raykto.orchestrator.reporting.health import data_warnings, evaluation_warnings, training_warnings
from raykto.orchestrator.reporting.stores import logs_text
from raykto.orchestrator.reporting.tracking import Tracker
from raykto.workers.config import Mlflow
from raykto.workers.objectives.kto import KTO
from raykto.workers.objectives.sft import SFT
from raykto.workers.training.merit import best_evaluation
from tests.support.cluster import BIN, free_port, server, wait_for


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


def test_a_deleted_experiment_stays_deleted_and_the_log_says_so(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tracking.log, "propagate", True)
    config = Mlflow(tracking_uri=f"sqlite:///{tmp_path}/m.db")
    assert Tracker(config, "first", "name").flush()
    client = mlflow.MlflowClient(config.tracking_uri)
    client.delete_experiment("1")
    tracker = Tracker(config, "second", "name")
    assert not tracker.flush() and "`raykto` has been deleted" in caplog.text
    assert client.get_experiment("1").lifecycle_stage == "deleted"
    client.restore_experiment("1")
    wait_for(tracker.flush, 20)


@pytest.mark.parametrize(
    ("uri", "asked", "expected"),
    [
        (None, None, True),
        ("sqlite:///m.db", None, True),
        ("sqlite:///m.db", False, False),
        ("http://127.0.0.1:5000", None, False),
        ("postgresql://host/db", None, False),
        ("databricks", None, False),
        ("https://host", True, True),
    ],
)
def test_text_goes_unasked_to_a_local_store_only(uri, asked, expected, monkeypatch):
    assert logs_text(Mlflow(tracking_uri=uri, log_text=asked)) == expected
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri or "")
    assert logs_text(Mlflow(log_text=asked)) == expected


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
    warnings = training_warnings(KTO(), [healthy] * 5 + [healthy | late] * 8 + [healthy] * 9, 13)
    assert warnings.keys() == expected and all("--" in text for text in warnings.values())


def test_health_of_truncation():
    def summary(cut):
        fates = {
            "desirable": {"whole": 100 - cut, "cut": cut, "dropped": 0},
            "undesirable": {"whole": 95, "cut": 3, "dropped": 2},
        }
        return {"by_label": fates}

    assert not data_warnings(KTO(), summary(8)) and not data_warnings(SFT(), summary(40))
    assert "16% of desirable" in data_warnings(KTO(), summary(16))["truncation"]


def test_a_tie_goes_to_the_lower_loss_and_no_gain_is_reported():
    figures = [(0, 0.5, 0.5), (1, 0.45, 0.52), (2, 0.45, 0.51), (3, 0.4, 0.3)]
    evaluations = [dict(zip(("step", "eval/auc", "eval/loss"), each, strict=True)) for each in figures]
    best = best_evaluation(KTO(), evaluations)
    assert best["step"] == 2 and "0.450 at best" in evaluation_warnings(KTO(), evaluations[0], best)["no_gain"]
    assert not evaluation_warnings(SFT(), evaluations[0], best_evaluation(SFT(), evaluations))


def test_an_artifact_store_that_fails_holds_back_neither_metrics_nor_status(tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "PATIENCE", 1.0)
    (tmp_path / "mlflow-artifacts").write_text("a file where a folder must go")
    tracker = Tracker(Mlflow(tracking_uri=f"sqlite:///{tmp_path}/m.db"), "uid", "name")
    tracker.text("config.yaml", "a: 1"), tracker.metrics({"loss": 1.0}, 1), tracker.status("succeeded")
    assert not tracker.flush()
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path}/m.db")
    run = client.get_run(tracker.run_id)
    assert (run.info.status, run.data.metrics) == ("FINISHED", {"loss": 1.0})
    (tmp_path / "mlflow-artifacts").unlink()
    assert tracker.flush() and [each.path for each in client.list_artifacts(tracker.run_id)] == ["config.yaml"]
