import subprocess
import sys

import pytest
import transformers
import yaml

from raykto.orchestrator.cli.options import parse
from raykto.workers.config import Config, walk
from raykto.workers.objectives import OBJECTIVES
from tests.support import tiny
from tests.support.cluster import REPOSITORY


def test_flags_win_over_a_config_wherever_they_stand(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "model: m\ndata: d.csv\nbeta: 0.3\nlearning_rate: 1e-5\nlora: {rank: 4}\nsweep.seed: 3\neval_fraction: .1"
    )
    request, _ = parse(
        "kto",
        ["--beta", "0.2", "--config", str(tmp_path / "a.yaml"), "--lora.merge", "--template_args", '{"a": false}'],
    )
    config = request.config
    assert (request.objective.beta, config.learning_rate, config.data, config.sweep.seed) == (
        0.2,
        1e-5,
        ("d.csv",),
        (3,),
    )
    assert (config.lora.rank, config.lora.merge, config.template_args) == (4, True, {"a": False})
    assert parse("kto", [], request.as_yaml_tree())[0] == request


def test_what_a_flag_a_config_or_the_demo_sets_is_no_default():
    defaulted = parse("kto", ["--model", "m", "--data", "d", "--seed", "42"], {"lora": {"rank": 2}})[0].defaulted()
    assert "batch_size" in defaulted and not {"seed", "lora.rank"} & set(defaulted)
    assert "batch_size" not in parse("kto", [])[0].defaulted()


@pytest.mark.parametrize("text", ["007", "1.10", "true", "a: b", "[x]", "{{ messages }}"])
def test_text_options_stay_text(text):
    config = parse(
        "kto", ["--model", text, "--data", text, "--output", text, "--columns.label", text, "--chat_template", text]
    )[0].config
    assert config.model == config.data[0] == config.output == config.columns.label == config.chat_template == text


@pytest.mark.parametrize("path", sorted((REPOSITORY / "jobs/configs").glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_configs_parse(path):
    request, _ = parse("kto", ["--config", str(path)])
    assert request.config.model == yaml.safe_load(path.read_text())["model"]


def test_every_option_is_documented():
    page = (REPOSITORY / "docs/options.md").read_text()
    names = {name for options in (Config(), *(each() for each in OBJECTIVES.values())) for name, _, _ in walk(options)}
    assert not [name for name in names if f"`--{name}`" not in page]


def test_help_and_bad_options_import_nothing_heavy():
    script = """
import sys
from raykto.orchestrator.cli import commands as cli
assert cli.outcome(lambda: cli._dispatch(["kto", "--no_such"]))[0] == 2
try:
    cli._dispatch(["kto", "--help"])
except SystemExit:
    print("heavy:", sorted({"torch", "ray", "transformers", "mlflow", "pyarrow", "numpy"} & sys.modules.keys()))
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "--truncation_mode" in output and "heavy: []" in output


@pytest.fixture
def refused(raykto, model, feedback, tmp_path, monkeypatch):
    monkeypatch.setattr("raykto.orchestrator.pipeline.connected", lambda verbose: pytest.fail("Ray was started"))

    def call(*arguments, objective="kto"):
        status, _, message = raykto(
            objective, "--model", model, "--data", feedback, "--output", tmp_path / "out", *arguments
        )
        assert status == 2 and "\n" not in message and not (tmp_path / "out/run.json").exists(), message
        return message

    return call


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--no_such", "1"], "--no_such"),
        (["--learning", "1"], "--learning"),
        (["--batch_size", "0"], "--batch_size must be at least 1"),
        (["--beta", "-1"], "--beta must be above 0"),
        (["--beta", "many"], "beta"),
        (["--loss_type", "sigmoid"], "loss_type"),
        (["--data", "missing.jsonl"], "no file or folder missing.jsonl"),
        (["--config", "missing.yaml"], "Cannot read the config"),
        (["--model", "./missing"], "no model folder"),
        (["--columns.label", "vote"], "no column `vote`"),
        (["--lora.quantize"], "need --lora.rank"),
        (["--sweep.beta", "0.1", "0.2"], "--eval_data or --eval_fraction"),
        (["--sweep.beta", "0.1", "0", "--eval_fraction", "0.2"], "--beta must be above 0"),
        (["--mlflow.tracking_uri", "./mlruns"], "no file store"),
        (["--output", "/tmp/ray/s/runtime_resources/working_dir_files/pkg/out"], "which Ray deletes"),
    ],
)
def test_refusals_before_any_work(refused, arguments, expected):
    assert expected in refused(*arguments)


def test_refusals_of_models_and_data(refused, tmp_path):
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    transformers.BertConfig().save_pretrained(tmp_path / "bert")
    assert "encoder-decoder" in refused("--model", tmp_path / "t5")
    assert "not a causal language model" in refused("--model", tmp_path / "bert")
    bad = tiny.write_rows(tmp_path / "bad.jsonl", [*tiny.feedback(2), tiny.feedback(1)[0] | {"label": "meh"}])
    assert "bad.jsonl, line 3: the label 'meh'" in refused("--data", bad)
    assert "needs `chosen` and `rejected`" in refused(objective="dpo")
    (tmp_path / "typo.yaml").write_text("lora: {rnak: 4}")
    assert "unknown option: lora.rnak" in refused("--config", tmp_path / "typo.yaml")
    (tmp_path / "out/model").mkdir(parents=True)
    assert "already holds `model`" in refused()


def test_import_rules():
    output = subprocess.run(
        [f"{sys.prefix}/bin/lint-imports", "--no-cache"], cwd=REPOSITORY, capture_output=True, text=True
    )
    assert output.returncode == 0, output.stdout
