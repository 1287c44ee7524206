"""Options from flags and YAML, over the defaults of the dataclasses."""

from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

import jsonargparse
import yaml

from raykto.orchestrator.request import Request
from raykto.workers.config import Config, walk
from raykto.workers.errors import UsageError, excerpt
from raykto.workers.objectives import OBJECTIVES

DEMO = Path(__file__).parents[2] / "demo"


class Parser(jsonargparse.ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(f"{excerpt(' '.join(message.split()), 400).rstrip('.')}. See `{self.prog} --help`.")


def _flatten(tree: dict[str, Any], known: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        if name in known:
            flat[name] = [value] if get_origin(known[name]) is tuple and not isinstance(value, list | tuple) else value
        elif isinstance(value, dict):
            flat |= _flatten(value, known, f"{name}.")
        else:
            raise UsageError(f"The config has an unknown option: {name}.")
    return {name: value for name, value in flat.items() if value not in ([], [None])}


def _read_yaml(path: str | Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(Path(path).read_bytes()) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read the config {path}: {' '.join(str(error).split())}") from None
    if not isinstance(tree, dict):
        raise UsageError(f"The config {path} must map option names to values.")
    return tree


def _add_options(parser: Parser, defaults: Any, title: str) -> dict[str, Any]:
    group, types = parser.add_argument_group(title), {}
    for name, member, default in walk(defaults):
        hint = types[name] = member.type if not isinstance(member.type, str) else get_type_hints(type(defaults))[name]
        how: dict[str, Any] = {"type": hint, "default": default}
        if get_origin(hint) is tuple:
            how = {"type": get_args(hint)[0], "nargs": "+"}
        elif hint in (bool, bool | None):
            how |= {"nargs": "?", "const": True}
        group.add_argument(f"--{name}", help=member.metadata["help"], **how)
    return types


def parse(
    objective: str, arguments: list[str], given: dict[str, Any] | None = None, parser: Parser | None = None
) -> tuple[Request, Any]:
    """Flags win over `--config` files, wherever they stand. With neither a model nor data, the job is the demo."""
    if objective not in OBJECTIVES:
        raise UsageError(f"There is no objective `{objective}`. Choose from {', '.join(OBJECTIVES)}.")
    parser = parser or Parser(prog=f"raykto {objective}")
    parser.allow_abbrev, parser.usage = False, f"{parser.prog} --model MODEL --data DATA [options]"
    parser.add_argument("--config", action="append", metavar="YAML", help="A file of these options.")
    defaults = Config(), OBJECTIVES[objective]()
    types = _add_options(parser, defaults[1], f"{objective} options") | _add_options(parser, defaults[0], "job options")

    def parse_over(*trees: dict[str, Any]) -> Any:
        merged = {name: value for tree in trees for name, value in _flatten(tree, types).items()}
        return parser.parse_args(arguments, namespace=parser.parse_object(merged))

    flagged = dict(parser.parse_args(arguments, defaults=False).items())
    files = [*map(_read_yaml, flagged.get("config") or ()), given or {}]
    values = parse_over(*files)
    if not values.model and not values.data:
        files.insert(0, _read_yaml(DEMO / "demo.yaml") | {"data": str(DEMO / "feedback.jsonl")})
        values = parse_over(*files)
    flat = dict(values.items()) | {"template_args": values.template_args}
    named = {name for tree in files for name in _flatten(tree, types)} | flagged.keys()
    chosen = {name: flat[name] for name in types if flat.get(name) is not None}
    request = Request(*defaults, given=frozenset(named & chosen.keys())).changed(**chosen)
    request.config.check()
    request.objective.check()
    return request, values
