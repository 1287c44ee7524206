import re
import subprocess
import sys

import psutil

from raykto.orchestrator.cluster import processes
from tests.support.cluster import REPOSITORY, alive, wait_for

STUBBORN = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(120)"
PARENT = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {STUBBORN!r}])"


def test_an_orphan_is_ended_and_an_older_child_is_not():
    with subprocess.Popen([sys.executable, "-c", STUBBORN]) as older:
        before = processes.children()
        parent = psutil.Popen([sys.executable, "-c", PARENT])
        [grandchild] = wait_for(parent.children)
        started = processes.with_descendants(processes.children() - before)
        parent.kill(), parent.wait()
        assert alive(grandchild)
        processes.end(started, patience=0)
        wait_for(lambda: not alive(grandchild), 10)
        assert older.poll() is None
        older.kill()


def files_with(pattern):
    return {path.name for path in (REPOSITORY / "raykto").rglob("*.py") if re.search(pattern, path.read_text())}


def test_one_file_kills_processes_and_two_reach_into_ray():
    assert files_with(r"\.kill\(\)") == {"processes.py"}
    assert files_with(r"\bray(\.\w+)*\._[a-z]|from ray\b\S* import .*\b_\w") == {"connection.py", "lean_trainer.py"}
