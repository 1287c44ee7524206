import hashlib
import os
import stat

import pyarrow as pa
import pytest

from raykto.orchestrator.data.cache import Cache

DIGEST = hashlib.md5(b"a user's own").hexdigest()
USERS = [
    "notes.txt",
    "experiments/results.json",
    "tokens/mine.arrow",
    f"tokens/{DIGEST}.json",
    f"records/{DIGEST}.0123456789.arrow",
    f"other/{DIGEST}.json",
    "tokens/.draft.partial",
]


def test_prune_removes_all_of_its_own_and_nothing_else(raykto, tmp_path):
    cache = Cache.at(str(tmp_path))
    keys = [cache.put_by_content(kind, pa.table({"a": [1]})) for kind in ("tokens", "records", "scores/model")]
    (tmp_path / f"v1/tokens/{keys[0]}.json").write_text("damaged")
    next(tmp_path.glob("v1/records/*.arrow")).write_text("damaged")
    (tmp_path / f"v1/tokens/.{keys[0]}.json.0123abcd.partial").write_text("{")
    for name in USERS:
        (tmp_path / "v1" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "v1" / name).write_text("{}")
    assert "is empty" in raykto("cache", "prune", "--older_than", 0, "--cache", tmp_path)[1]
    assert {str(path.relative_to(tmp_path / "v1")) for path in tmp_path.rglob("*") if path.is_file()} == set(USERS)


@pytest.mark.parametrize("shared", [False, True])
def test_a_new_cache_is_its_owners_alone_and_a_teams_keeps_its_mode(shared, tmp_path):
    if shared:
        (tmp_path / "cache/v1").mkdir(parents=True)
        os.chmod(tmp_path / "cache/v1", 0o2770)
    Cache.at(str(tmp_path / "cache")).create()
    assert stat.S_IMODE((tmp_path / "cache/v1").stat().st_mode) == (0o2770 if shared else 0o700)
