"""Whole jobs on a real cluster, with a real MLflow store."""

import json
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import huggingface_hub
import mlflow
import numpy as np
import pyarrow as pa
import pytest
import transformers
import yaml

import raykto as library
from raykto.orchestrator.data.cache import Cache
from raykto.orchestrator.planning.scoring import ScoringPlan
from raykto.orchestrator.reporting.stores import tracking_uri
from raykto.orchestrator.stages.score import Scoring
from raykto.workers.config import Mlflow
from tests.support import local, tiny
from tests.support.cluster import BIN, RAYKTO, flags

pytestmark = pytest.mark.usefixtures("cluster")
GOLDEN = [0.466667, 0.491178, 0.626241, 0.422679, 0.484264, 0.431919]
HOSTILE = "<script>alert(1)</script> secret-words"


def result_of(output):
    return json.loads((Path(output) / "result.json").read_text())


def losses(output):
    return [step["loss"] for step in tiny.read_rows(Path(output) / "metrics.jsonl")]


@pytest.fixture(scope="module")
def options(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    rows = [row | {"id": f"row-{at}"} for at, row in enumerate(tiny.feedback(40))]
    held_out = [
        row | {"prompt": tiny.user(f"{at} {HOSTILE}"), "label": not row["label"]} for at, row in enumerate(rows[:7])
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + "{broken\n")
    files = {"data": str(folder / "rows.jsonl"), "eval_data": tiny.write_rows(folder / "eval.jsonl", held_out)}
    places = {"cache": str(folder / "cache"), "mlflow.tracking_uri": f"sqlite:///{folder}/mlflow.db"}
    return {
        "model": model,
        **files,
        **places,
        "batch_size": 8,
        "learning_rate": 0.001,
        "skip_broken_rows": True,
        "sample_tokens": 4,
    }


@pytest.fixture(scope="module")
def submitted(options, cluster, tmp_path_factory):
    output = tmp_path_factory.mktemp("submitted")
    job = ["jobs/kto.py", *flags(**options, output=output, checkpoint_every=2)]
    done = subprocess.run(
        [BIN / "ray", "job", "submit", "--address", cluster.dashboard, "--", *job], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return output, done.stdout


def test_the_output_keeps_the_contract(submitted):
    output, log = submitted
    result, steps = result_of(output), tiny.read_rows(output / "metrics.jsonl")
    assert (result["status"], result["steps"], result["rows"]["read"], result["rows"]["kept"]) == (
        "succeeded",
        5,
        41,
        40,
    )
    assert all(stage["seconds"] > 0 and not stage.get("cached") for stage in result["stages"].values())
    assert [step["step"] for step in steps] == [1, 2, 3, 4, 5] and all(
        {"loss", "grad_norm", "kl"} <= step.keys() for step in steps
    )
    assert transformers.AutoModelForCausalLM.from_pretrained(output / "model").num_parameters()
    assert transformers.AutoTokenizer.from_pretrained(output / "model").chat_template == tiny.TEMPLATE
    assert [(reject["line"], reject["row"]) for reject in tiny.read_rows(output / "rejects.jsonl")] == [
        (41, "{broken\n")
    ]
    assert "KTO" in (output / "model/README.md").read_text()
    assert "mlflow ui --backend-store-uri sqlite:///" in log and "5/5 steps" in log and "pid=" not in log


def test_the_golden_curve(raykto, model, tmp_path):
    """A change that moves these changes users' results, and belongs in the changelog."""
    data = tiny.write_rows(tmp_path / "rows.jsonl", tiny.rated_turns(48, systems=2))
    job = flags(model=model, data=data, output=tmp_path / "out", batch_size=8, learning_rate=0.001)
    status, log, message = raykto("kto", *job)
    assert status == 0 and "Sharing saves about" in log and "packed path" in log, message
    assert losses(tmp_path / "out") == pytest.approx(GOLDEN, abs=2e-5)


def test_mlflow_shows_the_run(submitted, options):
    output, client = submitted[0], mlflow.MlflowClient(options["mlflow.tracking_uri"])
    run = client.get_run(result_of(output)["mlflow_run_id"])
    assert run.info.status == "FINISHED" and run.data.params["beta"] == "0.1"
    assert [metric.value for metric in client.get_metric_history(run.info.run_id, "loss")] == losses(output)
    names = "rewards/desirable logps/undesirable rewards/margin kl kl_raw grad_norm learning_rate tokens_per_second"
    assert {
        *names.split(),
        "seconds/reference",
        "eval/auc",
        "system/cpu_utilization_percentage",
    } <= run.data.metrics.keys()
    assert run.data.tags["ray.submission_id"].startswith("raysubmit_") and run.data.tags["version.torch"]
    assert len({each.dataset.digest for each in run.inputs.dataset_inputs}) == 2
    assert {each.path for each in client.list_artifacts(run.info.run_id)} == {
        "config.yaml",
        "report.html",
        "samples.json",
    }


def test_the_report_escapes_users_text(submitted):
    page = (submitted[0] / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and "<script" not in page and "http" not in page.replace("http-equiv", "")
    assert all(
        part in page for part in ("<svg", "Held-out rewards", "disagrees with", "(id row-", "Samples", "Truncation")
    )


def test_a_finished_run_is_never_overwritten(raykto, submitted, options, tmp_path):
    output = submitted[0]
    before = (output / "model/model.safetensors").stat().st_mtime_ns
    status, log, _ = raykto("kto", "--config", output / "config.yaml")
    assert status == 0 and "Nothing was trained again" in log and "Succeeded: 5 steps" in log
    other = tiny.write_rows(tmp_path / "other.jsonl", tiny.feedback(9))
    status, _, message = raykto("kto", *flags(**options | {"data": other, "beta": 0.2}, output=output))
    assert status == 2 and "beta was 0.1 and is now 0.2" in message and "data has other content" in message
    assert (output / "model/model.safetensors").stat().st_mtime_ns == before and result_of(output)[
        "status"
    ] == "succeeded"


def test_two_workers_give_the_same_run_from_the_cache_and_text_can_stay_out_of_mlflow(
    raykto, submitted, options, tmp_path
):
    private = {
        "mlflow.log_text": "false",
        "mlflow.tracking_uri": f"sqlite:///{tmp_path}/store/m.db",
    }
    status, _, message = raykto(
        "kto", *flags(**options | private, output=tmp_path / "out", workers=2, sample_prompts=HOSTILE)
    )
    assert status == 0, message
    result = result_of(tmp_path / "out")
    assert result["stages"]["prepare"]["cached"] and result["stages"]["reference"]["cached"]
    assert losses(tmp_path / "out") == pytest.approx(losses(submitted[0]), abs=1e-5)
    assert result["evaluation"] == pytest.approx(result_of(submitted[0])["evaluation"], abs=1e-4)
    stored = [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
    assert "report.html" in {path.name for path in stored}
    assert not [path for path in stored if b"secret-words" in path.read_bytes() or b"id row-" in path.read_bytes()]


def test_a_finished_run_can_be_sent_to_another_store_and_registered(raykto, submitted, tmp_path):
    output, store = shutil.copytree(submitted[0], tmp_path / "out"), f"sqlite:///{tmp_path}/m.db"
    job = flags(config=output / "config.yaml", output=output, **{"mlflow.tracking_uri": store})
    for _ in range(2):
        status, log, message = raykto("kto", *job, "--mlflow.register_model", "aligned")
        assert status == 0 and "models:/aligned/1" in log, message
    history = mlflow.MlflowClient(store).get_metric_history(result_of(output)["mlflow_run_id"], "loss")
    assert [metric.value for metric in history] == losses(output)
    mlflow.set_tracking_uri(store)
    assert mlflow.transformers.load_model("models:/aligned/1")("why", max_new_tokens=2)


def test_the_model_is_pushed_to_the_hub_once(raykto, submitted, tmp_path, monkeypatch):
    """Uploads are out of reach here, so the Hub's client is a stand-in with the real one's signatures."""
    hub, output = mock.create_autospec(huggingface_hub.HfApi), shutil.copytree(submitted[0], tmp_path / "out")
    monkeypatch.setattr(huggingface_hub, "HfApi", hub)
    for _ in range(2):
        assert raykto("kto", "--config", output / "config.yaml", "--output", output, "--push_to_hub", "org/m")[0] == 0
    hub.return_value.create_repo.assert_called_once_with("org/m", private=True, exist_ok=True)
    hub.return_value.upload_folder.assert_called_once_with(repo_id="org/m", folder_path=output / "model")


def test_more_workers_than_the_cluster_can_hold(raykto, options, tmp_path):
    status, _, message = raykto("kto", *flags(**options, output=tmp_path, workers=3))
    assert status == 2 and "at most 2" in message and not (tmp_path / "run.json").exists()


def test_a_refusal_of_the_scorer_leaves_the_output_unclaimed(raykto, submitted, options, tmp_path):
    status, _, message = raykto("kto", *flags(**options, output=tmp_path), "--reference.engine", "vllm")
    assert status == 2 and "vLLM is not installed" in message and not (tmp_path / "run.json").exists()


def test_a_dry_run_plans_and_trains_nothing(raykto, submitted, options, tmp_path):
    status, log, _ = raykto("kto", *flags(**options, output=tmp_path / "out"), "--dry_run")
    assert status == 0 and not (tmp_path / "out").exists()
    assert all(
        part in log for part in ("prepare    cached", "reference  cached", "5 steps", "1 x (2 CPU)", "GB per device")
    )


def test_wrong_scores_are_found_before_the_first_update_and_auto_recomputes_them(
    raykto, submitted, options, tmp_path, monkeypatch
):
    cache = Cache.at(str(shutil.copytree(options["cache"], tmp_path / "cache")))
    [identity] = (cache.root / "scores").list()
    for entry in cache.everything(f"scores/{identity}"):
        table = entry.table()
        cache.put_by_content("scores/wrong", table.set_column(1, "logp", pa.array(table["logp"].to_numpy() - 0.5)))
    monkeypatch.setattr(ScoringPlan, "identity", lambda self, engine: "wrong" if engine == "vllm" else identity)
    job = flags(**options | {"cache": tmp_path / "cache"}, output=tmp_path / "out")
    monkeypatch.setattr(ScoringPlan, "engines", lambda self: ["vllm"])
    status, _, message = raykto("kto", *job)
    assert (
        status == 1
        and "differs from its reference scores" in message
        and result_of(tmp_path / "out")["status"] == "failed"
    )
    monkeypatch.setattr(ScoringPlan, "engines", lambda self: ["vllm", "torch"])
    status, log, message = raykto("kto", *job)
    assert status == 0 and "the torch scorer takes over" in log, message
    assert losses(tmp_path / "out") == losses(submitted[0])


def test_a_sweep_survives_a_failed_trial_and_names_the_best(raykto, submitted, options, tmp_path):
    job = [*flags(**options, output=tmp_path, samples=0), "--sweep.beta", 0.1, 0.5]
    blocked = tmp_path / "trials/beta=0.5/checkpoints"
    original = Scoring.score

    def score_then_block(*arguments, **options):
        blocked.parent.mkdir(parents=True), blocked.write_text("a file where a folder must go")
        return original(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scoring, "score", score_then_block)
        assert raykto("kto", *job, "--max_failures", 0, "--checkpoint_every", 1)[0] == 1
    assert [result_of(tmp_path / name)["status"] for name in ("", "trials/beta=0.1", "trials/beta=0.5")] == [
        "failed",
        "succeeded",
        "failed",
    ]
    blocked.unlink()
    status, log, message = raykto("kto", *job)
    assert status == 0 and "beta=0.1 Training" not in log and "<- best" in log, message
    result, client = result_of(tmp_path), mlflow.MlflowClient(options["mlflow.tracking_uri"])
    assert result["best"]["eval/auc"] == max(trial["eval/auc"] for trial in result["trials"].values())
    assert (tmp_path / result["model"] / "config.json").exists()
    assert losses(tmp_path / "trials/beta=0.1") == pytest.approx(losses(submitted[0]), abs=1e-5)
    children = client.search_runs(["1"], f"tags.mlflow.parentRunId = '{result['mlflow_run_id']}'")
    assert sorted((run.data.params["beta"], run.info.status) for run in children) == [
        ("0.1", "FINISHED"),
        ("0.5", "FINISHED"),
    ]


@pytest.mark.slow
def test_a_sweep_can_grow_and_a_trial_that_diverges_is_a_finding(raykto, submitted, options, tmp_path):
    job = [*flags(**options, output=tmp_path, samples=0), "--sweep.learning_rate", 1e30]
    status, _, message = raykto("kto", *job)
    assert status == 1 and "Trial learning_rate=1e+30: The loss or gradient" in message
    status, log, message = raykto("kto", *job, 0.001)
    assert status == 0 and "learning_rate=1e+30: diverged" in log, message
    assert result_of(tmp_path)["best_trial"] == "learning_rate=0.001"
    status, log, message = raykto("kto", *job[:-1], 0.001)
    assert status == 0 and "Training on" not in log and not result_of(tmp_path)["diverged_trials"], message


@pytest.mark.slow
def test_sft_then_kto_from_python(model, feedback, tmp_path):
    first = library.train(
        "sft", model=model, data=feedback, output=tmp_path / "sft", lora={"rank": 2}, learning_rate=0.01
    )
    assert first["stages"]["reference"]["seconds"] == 0 and first["rows"]["kept"] < first["rows"]["read"]
    (tmp_path / "kto.yaml").write_text(f"data: {feedback}\nmodel: overruled")
    second = library.train("kto", config=tmp_path / "kto.yaml", model=tmp_path / "sft/model", output=tmp_path / "kto")
    assert second | {"format": 1} == result_of(tmp_path / "kto") and second["status"] == "succeeded"
    assert abs(tiny.read_rows(tmp_path / "kto/metrics.jsonl")[0]["kl_raw"]) < 1e-4
    with pytest.raises(library.UsageError, match="no file or folder"):
        library.train("kto", model=model, data="missing.jsonl")


OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def forward(self, input_ids=None, **kwargs):
        if torch.is_grad_enabled() and input_ids.numel() > 100:
            raise torch.OutOfMemoryError("out of memory")
        return super().forward(input_ids=input_ids, **kwargs)

class OwnTokenizer(PreTrainedTokenizerFast):
    def __reduce__(self):
        raise TypeError("cannot be pickled")
"""


def test_own_code_runs_on_request_and_running_out_of_memory_shrinks_the_micro_batch(raykto, model, triples, tmp_path):
    folder = Path(shutil.copytree(model, tmp_path / "model"))
    (folder / "own.py").write_text(OWN_CODE)
    changes = {
        "config.json": {
            "model_type": "own",
            "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"},
        },
        "tokenizer_config.json": {
            "tokenizer_class": "OwnTokenizer",
            "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]},
        },
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    job = flags(
        model=folder, data=triples, output=tmp_path / "out", micro_batch_tokens=180, batch_size=6, learning_rate=0.001
    )
    status, _, message = raykto("tpo", *job)
    assert status == 2 and "--trust_remote_code" in message
    status, log, message = raykto("tpo", *job, "--trust_remote_code")
    assert status == 0 and "Out of memory; going on with micro-batches of 90 tokens" in log, message
    result = result_of(tmp_path / "out")
    tracked = mlflow.MlflowClient(tracking_uri(Mlflow())).get_run(result["mlflow_run_id"])
    assert result["training"]["budget"] == 90 and tracked.data.params["resolved.budget"] == "90"
    expected = local.curve(
        local.run(local.make_job(tmp_path, "tpo", model=model, data=triples, batch_size=6)), ["loss"]
    )
    np.testing.assert_allclose(losses(tmp_path / "out"), expected, rtol=1e-5)
    assert yaml.safe_load((tmp_path / "out/config.yaml").read_text())["tpo_alpha"] == 1
    for objective in ("kto", "dpo", "sft", "tpo"):  # the first three read the same answers, and share their tokens
        plan = subprocess.run(
            [*RAYKTO, objective, *job[:4], "--trust_remote_code", "--dry_run"], capture_output=True, text=True
        )
        assert ("prepare    cached" in plan.stdout) == (objective != "kto"), plan.stderr
