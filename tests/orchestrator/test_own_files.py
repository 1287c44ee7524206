"""A job whose output, cache and store lie inside the user's project, among the user's files and secrets."""

import json
import shutil
import stat

import pytest

from tests.support import tiny
from tests.support.cluster import flags

pytestmark = pytest.mark.usefixtures("cluster")
URI = "postgres://user:hunter2'pass@host/db"
USERS = {"run/notes.partial": "a", "run/.draft.partial": "b", "run/.model.partial": "c", "run/.ray-train/x": "d"}


def result_of(project):
    return json.loads((project / "run/result.json").read_text())


def command(project, model):
    options = {"model": model, "data": project, "output": project / "run", "cache": project / "cache"}
    options |= {"eval_fraction": 0.3, "eval_every": 1, "batch_size": 8, "learning_rate": 0.01, "sample_tokens": 2}
    return ["kto", *flags(**options, skip_broken_rows=True, max_steps=4)]


@pytest.fixture(scope="module")
def finished(cluster, model, tmp_path_factory, raykto):
    project = tmp_path_factory.mktemp("project")
    # The report shows the last 500 characters of a prompt, and the cut moves through the URI from row to row.
    rows = [
        row | {"prompt": tiny.user(f"{at} {URI} {'quickly ' * 56}{'a' * at}"), "label": at % 2 == 0}
        for at, row in enumerate(tiny.feedback(36))
    ]
    tiny.write_rows(project / "rows.jsonl", [*rows, {"prompt": URI, "completion": "a", "label": "meh"}])
    for name, content in USERS.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(content)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(project / "home"))
        status, log, message = raykto(*command(project, model))
    assert status == 0, message
    return project, log


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "project/home"))
    return shutil.copytree(finished[0], tmp_path / "project")


def test_the_users_files_are_unharmed(finished):
    assert {name: (finished[0] / name).read_text() for name in USERS} == USERS


def test_a_password_in_a_row_reaches_no_output_log_or_store(finished):
    project, log = finished
    written = [path for top in ("run", "home") for path in (project / top).rglob("*") if path.is_file()]
    assert {"report.html", "samples.json", "rejects.jsonl", "mlflow.db"} <= {path.name for path in written}
    assert "hunter2" not in log and not [path for path in written if b"hunter2" in path.read_bytes()]
    assert not [path for path in written if b"pass@host" in path.read_bytes()]
    assert "***@host/db" in (project / "run/report.html").read_text()


def test_the_cache_and_the_default_store_are_their_owners_alone(finished):
    for name in ("cache", "cache/v1", "home/raykto", "home/raykto/mlflow.db", "home/raykto/mlflow-artifacts"):
        assert not stat.S_IMODE((finished[0] / name).stat().st_mode) & 0o077, name


def test_a_rerun_reads_no_output_cache_or_store_as_data(project, model, raykto):
    status, log, message = raykto(*command(project, model))
    assert status == 0 and "Nothing was trained again" in log, message
    for data in (project, f"{project}/**/*.json*"):
        listing = raykto("inspect", "--model", model, "--data", data, "--skip_broken_rows")[1]
        assert "36 of 37 examples" in listing


def test_a_users_rejects_file_is_not_replaced(project, model, raykto):
    (project / "other").mkdir()
    (project / "other/rejects.jsonl").write_text("mine")
    status, _, message = raykto(*command(project, model), "--output", project / "other")
    assert status == 2 and "already holds `rejects.jsonl`" in message
    assert (project / "other/rejects.jsonl").read_text() == "mine"


def test_a_deleted_model_is_made_again_without_training(project, model, raykto):
    run = project / "run"
    weights, steps = (run / "model/model.safetensors").read_bytes(), (run / "metrics.jsonl").read_text()
    result = result_of(project)
    (run / "model/model.safetensors").unlink()
    (run / "model/README.md").write_text("my own card")
    shutil.rmtree(run / "best_model", ignore_errors=True)
    status, log, message = raykto(*command(project, model))
    assert status == 0 and "made again from its checkpoint" in log, message
    assert result_of(project) | {"delivered_to": None} == result | {"delivered_to": None}
    assert (run / "model/model.safetensors").read_bytes() == weights and (run / "metrics.jsonl").read_text() == steps
    assert (run / "model/README.md").read_text() == "my own card"
    assert (run / result_of(project)["best"]["model"] / "model.safetensors").exists()


@pytest.mark.parametrize("pattern", ["model/*.safetensors checkpoints/*/*.json", "**/*.safetensors"])
def test_a_deleted_model_without_a_checkpoint_is_said_to_be_gone(project, model, raykto, pattern):
    for file in [file for each in pattern.split() for file in (project / "run").glob(each)]:
        file.unlink()
    status, log, message = raykto(*command(project, model))
    assert status == 2 and "model is gone" in message and "Succeeded" not in log
