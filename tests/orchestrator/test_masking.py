import pytest

from raykto.orchestrator.masking import masked
from raykto.workers.errors import excerpt


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://user:SECRET99@host:5432/db",
        "s3://key:with/SECRET99+slash@bucket/path",
        "https://SECRET99@host/x",
        "https://user:SECRET99@a@host/x",
        "https://host/file.csv?X-Amz-Signature=SECRET99&x=1",
        "mysql://host/db?password=SECRET99",
        "mysql://host/db?password=it's-SECRET99",
        "redis://:SECRET99@[::1]:6379",
        "refused: hf_SECRET99",
        f"postgresql://user:{'SECRET99' * 300}@host/db",
        "http://host/?next=postgres://user:SECRET99@host",
        *(f"see 'postgres://o'brien:SECRET99{mark}SECRET99@host/db'." for mark in "'\"?#/:&<%"),
    ],
)
def test_secrets_are_masked(text, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_SECRET99")
    assert "SECRET99" not in masked(text) and "***" in masked(text)
    assert masked({"rows": [text, 1]}) == {"rows": [masked(text), 1]} and masked(masked(text)) == masked(text)


@pytest.mark.parametrize(
    "text", ["sqlite:////home/a@b/mlflow.db", "hf://datasets/org/name@main/x.csv", "http://host:5000/#/a", "a@b.c"]
)
def test_other_text_is_left_alone(text):
    assert masked(text) == text


def test_no_excerpt_shows_part_of_a_password():
    text = "connect to postgres://admin:SECRET99@db and say why"
    assert not [length for length in range(60) if "S" in masked(excerpt(text, length))]
