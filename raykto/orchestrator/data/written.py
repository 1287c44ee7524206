"""Tells raykto's files from the user's, so that no run reads an output or a cache as its data."""

import json
from functools import cache

from raykto.orchestrator.places import ARTIFACTS, CACHE_FILE, OUTPUT_FILES
from raykto.workers.storage import Location


def is_run_file(file: Location) -> bool:
    """Whether raykto wrote this `run.json` or `result.json`."""
    try:
        if (file.info().size or 0) > 1 << 24:
            return False
        keys = json.loads(file.read()).keys()
    except (OSError, ValueError, AttributeError):
        return False
    return bool(keys >= {"format", "uid", "settings"} or keys >= {"format", "status", "stages"})


def _ancestor(file: Location, levels: int) -> Location:
    if file.is_local:
        return Location(file.path.rsplit("/", levels)[0] or "/")
    base, mark, query = str(file).partition("?")
    return Location(base.rsplit("/", levels)[0] + mark + query)


def users_files(files: list[Location]) -> list[Location]:
    @cache
    def is_output(folder: Location) -> bool:
        return any(is_run_file(folder / name) for name in ("run.json", "result.json"))

    def is_ours(file: Location) -> bool:
        parts = file.path.split("/")
        if ARTIFACTS in parts and parts[-2:] == ["artifacts", "samples.json"]:
            return True
        if CACHE_FILE.fullmatch(file.path.rpartition("/v1/")[2]):
            return True
        claimed = (levels for levels, name in enumerate(reversed(parts[1:]), 1) if name in OUTPUT_FILES)
        return any(is_output(_ancestor(file, levels)) for levels in claimed)

    return [file for file in files if not is_ours(file)]
