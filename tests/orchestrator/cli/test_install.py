import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import REPOSITORY, flags

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, model, tmp_path):
    copy, target = tmp_path / "copy", tmp_path / "installed"
    shutil.copytree(REPOSITORY / "raykto", copy / "raykto", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, copy)
    pip = [sys.executable, "-m", "pip", "-q"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, copy], check=True)
        package = next(tmp_path.glob("raykto-*.whl"))
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True)
        package = f"git+file://{copy}"
    subprocess.run([*pip, "install", "--no-deps", "--no-build-isolation", "--target", target, package], check=True)
    shutil.rmtree(copy)
    data = target / "raykto/demo/feedback.jsonl"
    command = [
        target / "bin/raykto",
        "kto",
        *flags(model=model, data=data, output="out", max_steps=1),
        "--config",
        target / "raykto/demo/demo.yaml",
    ]
    environment = os.environ | {"PYTHONPATH": str(target)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "before:" in done.stdout, done.stderr
    assert json.loads((tmp_path / "out/result.json").read_text())["steps"] == 1
    where = subprocess.run(
        [sys.executable, "-c", "import raykto; print(raykto.__file__)"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
    )
    assert where.stdout.decode().startswith(str(target))
