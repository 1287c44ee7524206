"""`raykto.train`. The job gets its own process, because it sets signal handlers and Ray's process-wide settings."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from raykto.orchestrator.cli import terminal
from raykto.orchestrator.cli.commands import outcome
from raykto.orchestrator.cli.options import parse
from raykto.orchestrator.masking import masked
from raykto.workers.errors import RunError, UsageError


def train_in_subprocess(objective: str, options: dict[str, Any]) -> dict[str, Any]:
    options = json.loads(json.dumps(options, default=os.fspath))
    arguments = ["--config", options.pop("config")] if "config" in options else []
    parse(objective, arguments, options)
    environment, ray = dict(os.environ), sys.modules.get("ray")
    if ray and ray.is_initialized():
        environment["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "exchange.json")
        exchange.write_text(json.dumps([objective, arguments, options]))
        with subprocess.Popen([sys.executable, "-m", __name__, exchange], env=environment) as job:
            try:
                job.wait()
            except KeyboardInterrupt:
                job.terminate()  # in a notebook, the interrupt reaches only this process
                job.wait()
                raise
        reply = json.loads(exchange.read_text()) if job.returncode == 0 else {}
    if "result" in reply:
        return reply["result"]
    message = reply.get("message", f"The job ended with status {job.returncode}.")
    raise (UsageError if reply.get("status") == 2 else RunError)(
        message.removeprefix("error: ").removeprefix("failed: ")
    )


def _serve(exchange: Path) -> None:
    asked, reply = json.loads(exchange.read_text()), dict[str, Any]()

    def run() -> None:
        from raykto.orchestrator.cli.job import launch

        request, _ = parse(*asked)
        terminal.set_up(request.config.verbose)
        reply["result"] = masked(launch(request))

    reply["status"], reply["message"] = outcome(run)
    exchange.write_text(json.dumps(reply))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
