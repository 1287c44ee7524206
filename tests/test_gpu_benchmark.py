import subprocess
import sys

from tests.support.cluster import REPOSITORY


def test_the_gpu_command_runs_on_a_cpu_without_ray_or_mlflow():
    script = (
        "import sys; sys.modules.update(ray=None, mlflow=None, jsonargparse=None)\n"
        "from benchmarks.gpu import main; main()"
    )
    options = ["--shape", "tiny", "--device", "cpu", "--steps", "3", "--batch_size", "4", "--workload", "rated-turns"]
    done = subprocess.run([sys.executable, "-c", script, *options], cwd=REPOSITORY, capture_output=True, text=True)
    assert "log-probs agree" in done.stdout and "times as fast as TRL's best" in done.stdout, done.stderr
