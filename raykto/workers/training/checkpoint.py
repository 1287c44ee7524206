"""Checkpoints: trainable weights and AdamW's state, as each worker holds them, and a manifest written last.

A tensor is stored as slices of its first dimension, so any number of workers can read it back. The last step's
checkpoint has weights alone.
"""

import json
import re
import tempfile
from collections import defaultdict
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from raykto.workers.errors import UsageError
from raykto.workers.storage import Location, checksum
from raykto.workers.training.job import Job
from raykto.workers.training.policy import Policy
from raykto.workers.training.saved import MANIFEST, checkpoint_folder

FORMAT = 1
FILE_BYTES = 2 << 30


def _local(tensor: Any) -> tuple[Tensor, int]:
    """This worker's rows of a tensor, and the number of the first."""
    if not hasattr(tensor, "to_local"):
        return torch.atleast_1d(tensor.detach()), 0
    mesh = tensor.device_mesh
    return tensor.detach().to_local(), min(len(tensor), -(-len(tensor) // mesh.size()) * mesh.get_local_rank())


class Checkpoints:
    def __init__(self, job: Job, policy: Policy, optimizer: torch.optim.Optimizer) -> None:
        self._job, self._policy, self._optimizer = job, policy, optimizer

    def _at(self, step: int) -> Location:
        return checkpoint_folder(self._job.output, step)

    def _steps(self) -> list[int]:
        return [
            int(name[5:]) for name in (self._job.output / "checkpoints").list() if re.fullmatch(r"step-\d{8}", name)
        ]

    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self._policy.trainable():
            tensors[f"weight/{name}"] = parameter
            tensors |= {f"{kind}/{name}": value for kind, value in self._optimizer.state.get(parameter, {}).items()}
        return tensors

    def _my_files(self) -> list[dict[str, tuple[Tensor, int]]]:
        """Workers take turns at the tensors that they all hold."""
        files: list[dict[str, tuple[Tensor, int]]] = []
        size = FILE_BYTES
        for number, (name, tensor) in enumerate(self._tensors().items()):
            if hasattr(tensor, "to_local") or number % self._policy.workers == self._policy.rank:
                if size >= FILE_BYTES:
                    files.append({})
                    size = 0
                files[-1][name] = _local(tensor)
                size += files[-1][name][0].nbytes
        return files

    def save(self, step: int, state: dict[str, Any]) -> None:
        folder, written = self._at(step), {}
        if self._policy.rank == 0:
            self._remove(step)
        self._policy.gathered(None)
        for number, pieces in enumerate(self._my_files()):
            name = f"worker-{self._policy.rank}-{number}.safetensors"
            with (folder / name).writing() as path:
                save_file({key: rows.cpu().contiguous() for key, (rows, _) in pieces.items()}, path)
                with path.open("rb") as stream:
                    slices = {key: [first, first + len(rows)] for key, (rows, first) in pieces.items()}
                    written[name] = {"checksum": checksum(stream), "slices": slices}
        files = {name: entry for share in self._policy.gathered(written) for name, entry in share.items()}
        if self._policy.rank == 0:
            self._job.require_lease()
            (folder / MANIFEST).write(json.dumps({"format": FORMAT, "files": files, "state": state}).encode())

    def _remove(self, step: int) -> None:
        self._job.require_lease()
        (self._at(step) / MANIFEST).delete()  # first, so that what is left never looks whole
        self._at(step).delete()

    def prune(self, latest: int, keep: int, best: int | None) -> None:
        if self._policy.rank == 0:
            steps = self._steps()
            whole = [step for step in steps if step <= latest and (self._at(step) / MANIFEST).exists()]
            for step in set(steps) - {*whole[-keep:], best}:
                self._remove(step)

    def whole(self, step: int) -> dict[str, Any] | None:
        """A checkpoint's manifest, if every file that it lists is there undamaged."""
        try:
            manifest = json.loads((self._at(step) / MANIFEST).read())
            if manifest["format"] > FORMAT:
                raise UsageError(f"{self._at(step)} was written by a newer raykto.")
            mine = list(manifest["files"].items())[self._policy.rank :: self._policy.workers]
            sound = all((self._at(step) / name).checksum() == entry["checksum"] for name, entry in mine)
        except (FileNotFoundError, ValueError, KeyError):
            manifest, sound = None, False
        return manifest if all(self._policy.gathered(sound)) else None

    def restore_latest(self) -> dict[str, Any] | None:
        for step in reversed(self._policy.gathered(self._steps())[0]):
            if manifest := self.whole(step):
                self.restore(step, manifest)
                return manifest["state"]
        return None

    @torch.no_grad()
    def restore(self, step: int, manifest: dict[str, Any]) -> None:
        stored = {key for entry in manifest["files"].values() for key in entry["slices"]}
        self._optimizer.state = defaultdict(dict)
        for name, parameter in self._policy.trainable():
            if f"step/{name}" in stored:  # a parameter that never had a gradient has no state
                moments = {kind: torch.zeros_like(parameter) for kind in ("exp_avg", "exp_avg_sq")}
                self._optimizer.state[parameter] = {"step": torch.zeros((), device=self._policy.device), **moments}
        targets = {key: _local(tensor) for key, tensor in self._tensors().items()}
        if targets.keys() != stored:
            raise UsageError(
                f"{self._at(step)} holds other parameters than this model: {min(targets.keys() ^ stored)}."
            )
        for name, entry in manifest["files"].items():
            wanted = {}
            for key, (first, end) in entry["slices"].items():
                rows, offset = targets[key]
                if (start := max(first, offset)) < (stop := min(end, offset + len(rows))):
                    wanted[key] = rows[start - offset : stop - offset], slice(start - first, stop - first)
            if wanted:
                file = self._at(step) / name
                with tempfile.TemporaryDirectory() as scratch, safe_open(file.fetch(scratch), "pt") as tensors:
                    for key, (rows, span) in wanted.items():
                        rows.copy_(tensors.get_slice(key)[span])
