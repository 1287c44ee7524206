import os

import pytest

# Before anything imports Ray, MLflow or the Hub client: no test calls an outside address.
os.environ.update(
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    DO_NOT_TRACK="1",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_AUTH_MODE="token",
    RAY_AUTH_TOKEN=os.urandom(16).hex(),
    GLOO_SOCKET_IFNAME="lo",
    AWS_EC2_METADATA_DISABLED="true",
    CUDA_VISIBLE_DEVICES=os.environ.get("RAYKTO_TEST_GPUS", ""),
)
for name in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI"):
    os.environ.pop(name, None)

from tests.support import tiny  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def user_folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("user")
    os.environ.update(XDG_DATA_HOME=str(home / "data"), XDG_CACHE_HOME=str(home / "cache"), HF_HOME=str(home / "hf"))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def feedback(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "feedback.jsonl", tiny.feedback(24))


@pytest.fixture(scope="session")
def rated_turns(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "rated-turns.jsonl", tiny.rated_turns(24))


@pytest.fixture(scope="session")
def triples(tmp_path_factory):
    return tiny.write_rows(tmp_path_factory.mktemp("data") / "triples.jsonl", tiny.triples(12))
