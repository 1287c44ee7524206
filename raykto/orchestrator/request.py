"""What the user asked for: the job's options and its objective."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Any

import yaml

from raykto.workers.config import Config, walk
from raykto.workers.objectives.base import Objective

Settings = dict[str, str | float | list[Any] | dict[str, Any] | None]  # options' values, by dotted name


@dataclass(frozen=True)
class Request:
    config: Config
    objective: Objective
    given: frozenset[str] = field(default=frozenset(), compare=False)  # the options that the user named

    def as_yaml_tree(self) -> Any:
        """In the form of a YAML file, which reruns the job."""
        return yaml.safe_load(yaml.safe_dump(asdict(self.config) | asdict(self.objective), sort_keys=False))

    def settings(self, free_too: bool = False) -> Settings:
        """By dotted name, the options that decide the result."""
        options = (*walk(self.config), *walk(self.objective))
        chosen = {name: value for name, member, value in options if free_too or not member.metadata["free"]}
        kind: Settings = {"objective": self.objective.name, "is_sweep": bool(self.config.sweep.lists)}
        return kind | {name: list(value) if isinstance(value, tuple) else value for name, value in chosen.items()}

    def defaulted(self) -> list[str]:
        """The options that decide the result and that the user did not give."""
        options = (*walk(self.config), *walk(self.objective))
        return [name for name, member, _ in options if not member.metadata["free"] and name not in self.given]

    def changed(self, **options: Any) -> "Request":
        """Options go by dotted name."""
        return replace(self, config=_with(self.config, options), objective=_with(self.objective, options))


def _with(options: Any, values: dict[str, Any], prefix: str = "") -> Any:
    changes = {}
    for member in fields(options):
        name, current = prefix + member.name, getattr(options, member.name)
        if name in values:
            changes[member.name] = tuple(values[name]) if isinstance(current, tuple) else values[name]
        elif is_dataclass(current):
            changes[member.name] = _with(current, values, f"{name}.")
    return replace(options, **changes)
