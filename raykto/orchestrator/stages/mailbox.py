"""The line between training workers and the driver: an actor that outlives the workers' restarts."""

from typing import Any

from raykto.workers.errors import RunError, is_out_of_memory
from raykto.workers.model.sizing.memory import Fit

Event = tuple[str, Any]


class Mailbox:
    def __init__(self, fit: Fit, longest: int, may_shard: bool) -> None:
        self._fit: Fit | None = None
        self._planned, self._longest, self._may_shard = fit, longest, may_shard
        self._events: list[Event] = []
        self._stopping = False

    def post(self, kind: str, content: Any) -> bool:
        self._events.append((kind, content))
        return self._stopping

    def collect(self, stopping: bool) -> list[Event]:
        events, self._events, self._stopping = self._events, [], stopping
        return events

    def shrunk_fit(self) -> Fit | None:
        return self._fit

    def failed(self, errors: list[str]) -> None:
        """Decide what the next attempt does differently, or that there is no point in one."""
        text = "\n".join(errors)
        if "No space left on device" in text:
            self.post("fatal", RunError("The disk is full. Make room, then run the same command again."))
        elif not is_out_of_memory(text):
            self.post("restarting", "A training worker failed: " + text.strip().splitlines()[-1][:300])
        elif smaller := (self._fit or self._planned).smaller(self._longest, self._may_shard):
            self._fit = smaller
            redo = ", activation checkpointing" * smaller.checkpointing + ", FSDP2" * smaller.sharded
            self.post("restarting", f"Out of memory; going on with micro-batches of {smaller.budget:,} tokens{redo}.")
        else:
            advice = "Lower --max_length, train an adapter (--lora.rank 16), or shard over more --workers."
            self.post("fatal", RunError(f"Out of memory with one example per micro-batch. {advice}"))
