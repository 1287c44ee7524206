"""Turns what `--data` names into sources of rows. The only module that imports `datasets`."""

import glob
import os
import re
import tempfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from raykto.orchestrator.data.cache import digest_of, key_of
from raykto.orchestrator.data.parts import Part, even_parts
from raykto.orchestrator.data.readers import FORMATS, Rows, arrow_rows, file_parts, format_of, read_file
from raykto.orchestrator.data.written import users_files
from raykto.orchestrator.logs import log
from raykto.workers.config import Config
from raykto.workers.errors import UsageError, excerpt
from raykto.workers.storage import Location

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLIT = re.compile(r"(?:^|[/_.-])(train|test|validation|valid|val|dev|eval)(?=[/_.-])")
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "rejects.jsonl")


@dataclass(frozen=True)
class Stamp:
    """A file as the driver saw it. Another node may have none at that path, or another one."""

    file: Location
    size: int
    modified: int | None

    @classmethod
    def of(cls, file: Location) -> "Stamp":
        info = file.info()
        return cls(file, info.size, info.mtime_ns)

    def holds(self) -> bool:
        try:
            return self.of(self.file) == self
        except OSError:
            return False


class Source(ABC):
    name: str
    held_out: bool

    @abstractmethod
    def rows(self, encoding: str, known: set[str], part: Part | None = None) -> tuple[str, Rows]: ...

    @abstractmethod
    def parts(self, encoding: str) -> list[Part]: ...

    @abstractmethod
    def files(self) -> list[Location]: ...

    @abstractmethod
    def current_digest(self) -> str: ...

    @cached_property
    def digest(self) -> str:
        return self.current_digest()

    @cached_property
    def stamps(self) -> list[Stamp]:
        return list(map(Stamp.of, self.files()))


@dataclass
class FileSource(Source):
    name: str
    held_out: bool
    file: Location

    def rows(self, encoding: str, known: set[str], part: Part | None = None) -> tuple[str, Rows]:
        return read_file(self.file, encoding, known, part)

    def parts(self, encoding: str) -> list[Part]:
        return file_parts(self.file, encoding)

    def files(self) -> list[Location]:
        return [self.file]

    def current_digest(self) -> str:
        return key_of(format_of(self.file.name), digest_of([self.file]))


@dataclass
class DatasetSource(Source):
    name: str
    held_out: bool
    dataset: Any
    scratch: Any = None  # keeps the copy of a remote folder alive

    def __getstate__(self) -> object:
        return vars(self) | {"scratch": None}

    def rows(self, encoding: str, known: set[str], part: Part | None = None) -> tuple[str, Rows]:
        for name, feature in self.dataset.features.items():
            if re.search(r"\b(Image|Audio|Video)\(", repr(feature)):
                raise UsageError(
                    f"{self.name} holds `{name}`, and raykto trains on text only: no images, audio or video."
                )
        dataset = self.dataset.select(range(part.start, part.end)) if part else self.dataset
        return "row", arrow_rows((row for batch in dataset.iter(256) for row in self._as_rows(batch)), part)

    def parts(self, encoding: str) -> list[Part]:
        return even_parts(len(self.dataset), sum(stamp.size for stamp in self.stamps))

    def files(self) -> list[Location]:
        return [Location(file["filename"]) for file in self.dataset.cache_files]

    def _as_rows(self, batch: dict[str, list[Any]]) -> list[dict[str, Any]]:
        for name, feature in self.dataset.features.items():
            if classes := dict(enumerate(getattr(feature, "names", ()))):  # class 0 may well be named "good"
                batch[name] = [classes.get(number) for number in batch[name]]
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def current_digest(self) -> str:
        return digest_of(self.files())


def _from_hub(name: str, split: str, config: Config, held_out: bool) -> Source:
    import datasets

    whole, _, part = split.partition("[")
    if part or "+" in whole:
        raise UsageError(f"The split must be one name, not {split}.")
    try:
        dataset = datasets.load_dataset(name, config.hub.config, split=split, revision=config.hub.revision)
    except Exception as error:  # the client has a dozen kinds, and they all mean this
        reason = excerpt(" ".join(str(error).split()), 300)
        raise UsageError(f"{name} is no file or folder, and cannot be loaded from the Hub: {reason}") from None
    return DatasetSource(f"{name} ({split})", held_out, dataset)


def _from_disk(folder: Location, split: str, held_out: bool) -> Source:
    import datasets

    if (folder / "dataset_dict.json").exists():
        if not (folder / split).exists():
            splits = ", ".join(name for name, info in folder.list().items() if not info.is_file)
            raise UsageError(f"{folder} has no split `{split}`, only {splits}. Give --hub.{'eval_' * held_out}split.")
        folder = folder / split
    scratch = tempfile.TemporaryDirectory(prefix="raykto-dataset-")
    return DatasetSource(
        str(folder), held_out, datasets.load_from_disk(folder.fetch(scratch.name), keep_in_memory=False), scratch
    )


def _in_folder(folder: Location) -> list[Location]:
    names = [name for name, info in folder.list(recursive=True).items() if info.is_file and format_of(name)]
    return [folder / name for name in names if not re.search(r"(^|/)[._]", name) and Path(name).name not in _NOT_DATA]


def _of_split(files: list[Location], split: str, given: str) -> list[Location]:
    """Where files are named after several splits, only those of `split`: a test set must not be trained on."""
    top = len(os.path.commonprefix([file.path for file in files]).rpartition("/")[0])
    splits = [match[1] if (match := _SPLIT.search(file.path[top:].lower())) else None for file in files]
    if len(set(splits) - {None}) < 2:
        return files
    log.info("%s holds several splits; reading the files of `%s`.", given, split)
    return [file for file, its_split in zip(files, splits, strict=True) if its_split == split]


def _matching(pattern: str) -> list[Location]:
    if "://" not in pattern:
        paths = sorted(glob.glob(str(Path(pattern).expanduser()), recursive=True))
        return [Location.parse(path) for path in paths if format_of(path)]
    path, mark, query = pattern.partition("?")
    top = path[: path.index("*")].rpartition("/")[0]
    folder, wanted = Location.parse(top + mark + query), path[len(top) + 1 :]
    names = [name for name in folder.list(recursive=True) if "**" in wanted or name.count("/") == wanted.count("/")]
    return [folder / name for name in names if format_of(name) and fnmatchcase(name, wanted.replace("**/", "*"))]


def _find(name: str, config: Config, held_out: bool) -> list[Source]:
    place, split = Location.parse(name), config.hub.eval_split if held_out else config.hub.split
    is_pattern = any(mark in name for mark in ("*?[" if place.is_local else "*"))
    if is_pattern and not (place.is_local and place.exists()):
        files = _matching(name.removeprefix("file://"))
    elif place.info().is_file:
        if not format_of(place.name):
            raise UsageError(f"{name}: the format is not known. Use {', '.join(FORMATS)}, gzipped or not.")
        return [FileSource(name, held_out, place)]
    elif (place / "state.json").exists() or (place / "dataset_dict.json").exists():
        return [_from_disk(place, split, held_out)]
    elif place.exists():
        files = _in_folder(place)
    elif _HUB_ID.fullmatch(name) and not format_of(name) and not Path(name).parent.is_dir():
        return [_from_hub(name, split, config, held_out)]
    else:
        raise UsageError(f"There is no file or folder {name}.")
    found, files = len(files), users_files(files)
    if len(files) < found:
        log.info("%s: leaving out %d files of raykto's outputs and caches.", name, found - len(files))
    if not (files := _of_split(files, split, name)):
        raise UsageError(f"{name} has no data files ({', '.join(FORMATS)}).")
    return [FileSource(str(file), held_out, file) for file in files]


def find_sources(config: Config) -> list[Source]:
    sources: dict[tuple[str, bool], Source] = {}
    for names, held_out in ((config.data, False), (config.eval_data, True)):
        for name in names:
            try:
                found = _find(name, config, held_out)
            except (OSError, ValueError, ImportError) as error:
                raise UsageError(f"Cannot read {name}: {str(error).splitlines()[0]}") from None
            for source in found:  # a file that two patterns match is read once
                sources.setdefault((str(getattr(source, "file", source.name)), held_out), source)
    return list(sources.values())
