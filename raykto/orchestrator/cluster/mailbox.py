"""The line between training workers and the driver: an actor that outlives the workers' restarts."""

from raykto.workers.errors import RunError, excerpt, is_out_of_memory
from raykto.workers.model.sizing.memory import Fit
from raykto.workers.training.events import Ended, Event, Restarting


class Mailbox:
    def __init__(self, fit: Fit, longest: int, may_shard: bool) -> None:
        self._shrunk: Fit | None = None
        self._planned, self._longest, self._may_shard = fit, longest, may_shard
        self._events: list[Event] = []
        self._stopping = False

    def post(self, event: Event) -> bool:
        self._events.append(event)
        return self._stopping

    def collect(self, stopping: bool) -> list[Event]:
        self._stopping = stopping
        events, self._events = self._events, []
        return events

    def shrunk_fit(self) -> Fit | None:
        return self._shrunk

    def failed(self, errors: list[str]) -> None:
        """Decide what the next attempt does differently, or that there is no point in one."""
        text = "\n".join(errors)
        if "No space left on device" in text:
            self.post(Ended(RunError("The disk is full. Make room, then run the same command again.")))
        elif not is_out_of_memory(text):
            self.post(Restarting("A training worker failed: " + excerpt(text.strip().splitlines()[-1], 300)))
        elif smaller := (self._shrunk or self._planned).smaller(self._longest, self._may_shard):
            self._shrunk = smaller
            self.post(Restarting(f"Out of memory; going on with {smaller}."))
        else:
            advice = "Lower --max_length, train an adapter (--lora.rank 16), or shard over more --workers."
            self.post(Ended(RunError(f"Out of memory with one example per micro-batch. {advice}")))
