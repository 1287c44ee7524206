"""What each release wrote opens, resumes and is published by today's code. `tests/released` has the archives."""

import json
import shutil
import tarfile
from dataclasses import replace
from functools import partial

import mlflow
import pytest
import torch
import transformers
from safetensors.torch import load_file

from raykto.orchestrator.cli import options
from raykto.orchestrator.data.cache import key_of
from raykto.orchestrator.planning import models
from raykto.orchestrator.run.stored_settings import find_inputs
from raykto.workers.config import Config
from raykto.workers.training.session import Session
from tests.released.write import archive_of, arguments
from tests.support import local, tiny

# Tokens are cached by the libraries that made them.
TOKENIZER_LIBRARIES = {"0.1.0": ["5.27.1", "0.23.3"]}


@pytest.fixture(params=TOKENIZER_LIBRARIES)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(archive_of(request.param)) as archive:
        archive.extractall(tmp_path, filter="data")
    if models.tokenizer_libraries() != TOKENIZER_LIBRARIES[request.param]:
        monkeypatch.setattr(
            "raykto.orchestrator.planning.inputs.tokenizer_libraries", TOKENIZER_LIBRARIES[request.param].copy
        )
    return tmp_path


def read(path):
    return json.loads(path.read_text())


def change_defaults(monkeypatch):
    monkeypatch.setattr(options, "Config", partial(Config, batch_size=4, weight_decay=0.3, seed=1))


def logged_losses(stored, run):
    client = mlflow.MlflowClient(f"sqlite:///{stored}/mlflow.db")
    return [
        each.value for each in client.get_metric_history(read(stored / run / "result.json")["mlflow_run_id"], "loss")
    ]


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("run", ["stopped", "stopped-conversations"])
def test_a_stopped_run_resumes_on_its_cache_with_its_own_settings(stored, run, raykto, monkeypatch):
    [checkpoint] = (stored / run / "checkpoints").iterdir()
    before = read(checkpoint / "checkpoint.json")["state"]
    settings = read(stored / run / "run.json")["settings"]
    change_defaults(monkeypatch)
    status, log, message = raykto(*arguments(stored, run), "--micro_batch_tokens", 777)
    assert status == 0, message
    assert f"Resumed from step {len(before['steps'])}" in log and "keeps batch_size 16" in log
    result, steps = read(stored / run / "result.json"), tiny.read_rows(stored / run / "metrics.jsonl")
    assert steps[: len(before["steps"])] == before["steps"] and [each["step"] for each in steps] == list(range(1, 101))
    assert tiny.read_rows(stored / run / "eval.jsonl")[: len(before["evaluations"])] == before["evaluations"]
    assert steps[-1]["epoch"] / 100 == pytest.approx(steps[0]["epoch"])
    assert read(stored / run / "run.json")["settings"] == settings
    assert logged_losses(stored, run) == [each["loss"] for each in steps]
    assert result["stages"]["prepare"]["cached"] and result["training"]["budget"] == 777
    tracked = mlflow.MlflowClient(f"sqlite:///{stored}/mlflow.db").get_run(result["mlflow_run_id"]).data
    assert tracked.params["micro_batch_tokens"] == tracked.tags["attempt.resolved.budget"] == "777"
    # Single turns are dealt as they always were. Conversations get new partners, which alone need scores.
    regrouped = run == "stopped-conversations"
    assert ("take the new batches" in log) == regrouped
    assert result["stages"]["reference"]["scored"] <= 40 * regrouped


def test_a_checkpoint_gives_back_its_weights_and_optimizer(stored):
    [checkpoint] = (stored / "stopped/checkpoints").iterdir()
    job = local.make_job(stored, model=str(stored / "model"), data=str(stored / "single-turns.jsonl"))
    shutil.copytree(checkpoint.parent, f"{job.output}/checkpoints")
    identity = read(checkpoint / "checkpoint.json")["state"]["identity"]["reference scores"]
    session = Session(replace(job, scores_identity=identity), lambda *_: False)
    expected, found = load_file(checkpoint / "worker-0-0.safetensors"), session._checkpoints._tensors()
    assert found.keys() == expected.keys() and any(name.startswith("exp_avg_sq/") for name in found)
    assert all(torch.equal(torch.atleast_1d(found[name]), expected[name]) for name in expected)


def test_a_finished_run_is_published_and_not_trained_again(stored, raykto, monkeypatch):
    weights = (stored / "finished/model/model.safetensors").read_bytes()
    change_defaults(monkeypatch)
    status, log, message = raykto(*arguments(stored, "finished"), "--mlflow.register_model", "aligned")
    assert status == 0 and "Nothing was trained again" in log and "models:/aligned/1" in log, message
    assert logged_losses(stored, "finished") == [
        each["loss"] for each in tiny.read_rows(stored / "finished/metrics.jsonl")
    ]
    assert (stored / "finished/model/model.safetensors").read_bytes() == weights
    assert transformers.AutoModelForCausalLM.from_pretrained(stored / "finished/model").num_parameters()


def test_a_setting_that_the_user_changes_or_drops_is_still_refused(stored, raykto, monkeypatch):
    change_defaults(monkeypatch)
    job = arguments(stored, "stopped")
    status, _, message = raykto(*job, "--batch_size", 4)
    assert status == 2 and "batch_size was 16 and is now 4" in message and "weight_decay" not in message
    at = job.index("--learning_rate")
    status, _, message = raykto(*job[:at], *job[at + 2 :])
    assert status == 2 and "learning_rate was 0.001" in message


@pytest.mark.parametrize("recorded", [False, True])
def test_a_run_in_the_default_folder_is_found_again(stored, recorded, monkeypatch):
    job = arguments(stored, "stopped")[1:]
    del job[job.index("--output") : job.index("--output") + 2]
    monkeypatch.setenv("XDG_DATA_HOME", str(stored))
    state = read(stored / "stopped/run.json")
    folder = stored / f"raykto/runs/kto-{key_of(state['contents'], state['settings'])[:10]}"
    shutil.copytree(stored / "stopped", folder)
    if recorded:
        state["defaulted"] = options.parse("kto", job)[0].defaulted()
        (folder / "run.json").write_text(json.dumps(state))
    change_defaults(monkeypatch)
    inputs = find_inputs(options.parse("kto", job)[0])
    assert str(inputs.output) == str(folder) and inputs.request.config.batch_size == 16
    other = find_inputs(options.parse("kto", [*job, "--beta", "0.5"])[0])
    assert str(other.output) != str(folder) and other.request.config.batch_size == 4
