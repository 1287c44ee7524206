"""Commands, options, the Python call, and what the terminal shows."""

from raykto.orchestrator.cli.commands import main

__all__ = ["main"]
