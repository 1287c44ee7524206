"""Files in a local folder or behind a URI, written so that a reader never sees half of one."""

import os
import re
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import fs

from raykto.workers.errors import LeaseLost

PARTIAL = re.compile(r"\.(?P<name>.+)\.[0-9a-f]{8}\.partial")  # a file or folder while it is written


@cache
def _connect(root: str) -> tuple[Any, str]:
    if "://" not in root:
        return fs.LocalFileSystem(), root
    if root.split("://")[0] in ("s3", "gs", "gcs", "hdfs", "abfs", "abfss"):
        return fs.FileSystem.from_uri(root)
    import fsspec

    filesystem, path = fsspec.url_to_fs(root)
    return fs.PyFileSystem(fs.FSSpecHandler(filesystem)), path


def checksum(stream: Any) -> str:
    """Detects damage; it is no identity, and no defence against tampering."""
    value = size = 0
    while block := stream.read(1 << 22):
        value, size = zlib.crc32(block, value), size + len(block)
    return f"{value:08x}{size:x}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _config_last(folder: Path) -> list[Path]:
    """A model cannot be loaded without its config, so half of one never looks whole."""
    return sorted(folder.iterdir(), key=lambda path: path.name in ("config.json", "adapter_config.json"))


def _move(source: Path, target: Path) -> None:
    """A folder that is already there may hold the user's files too, and keeps them."""
    if source.is_dir() and target.is_dir():
        for path in _config_last(source):
            _move(path, target / path.name)
    else:
        source.replace(target)


@dataclass(frozen=True)
class Location:
    """The root stays apart from the rest because a URI may end in a query."""

    root: str
    relative: str = ""

    @classmethod
    def parse(cls, text: str) -> "Location":
        text = text.removeprefix("file://")
        return cls(text if "://" in text else os.path.abspath(os.path.expanduser(text)))

    def __truediv__(self, name: str) -> "Location":
        return replace(self, relative=f"{self.relative}/{name}")

    def __str__(self) -> str:
        base, mark, query = self.root.partition("?") if not self.is_local else (self.root, "", "")
        return base.rstrip("/") + self.relative + mark + query

    @property
    def is_local(self) -> bool:
        return "://" not in self.root

    @property
    def filesystem(self) -> Any:
        return _connect(self.root)[0]

    @property
    def path(self) -> str:
        return _connect(self.root)[1].rstrip("/") + self.relative

    @property
    def name(self) -> str:
        return self.path.rsplit("/", 1)[-1]

    def info(self) -> Any:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def list(self, recursive: bool = False) -> dict[str, Any]:
        """File information by path below this folder, in order. A missing folder is empty."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True, recursive=recursive))
        return {info.path[len(self.path) + 1 :]: info for info in sorted(found, key=lambda info: info.path)}

    def open(self) -> Any:
        return self.filesystem.open_input_stream(self.path, compression=None)

    def read(self) -> bytes:
        with self.open() as stream:
            return bytes(stream.read())

    def checksum(self) -> str | None:
        try:
            with self.open() as stream:
                return checksum(stream)
        except FileNotFoundError:
            return None

    def write(self, content: bytes | pa.Buffer) -> None:
        with self.writing() as path:
            path.write_bytes(content)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a local path to make a file or folder at; it appears here once the block ends well."""
        if not self.is_local:
            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch, self.name)
                self._upload(Path(scratch, self.name))
            return
        target = Path(self.path)
        target.parent.mkdir(parents=True, exist_ok=True)
        aside = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            yield aside
            for path in (*aside.rglob("*"), aside):
                _sync(path)
            _move(aside, target)
            _sync(target.parent)
        finally:
            Location(str(aside)).delete()

    def _upload(self, source: Path) -> None:
        if source.is_dir():
            for path in _config_last(source):
                (self / path.name)._upload(path)
            return
        if self.filesystem.type_name not in ("s3", "gcs"):
            self.filesystem.create_dir(self.path.rpartition("/")[0])
        with source.open("rb") as stream, self.filesystem.open_output_stream(self.path, compression=None) as target:
            shutil.copyfileobj(stream, target, 1 << 24)

    def fetch(self, scratch: str | Path) -> Path:
        """A local path with this file's or folder's content: its own, or that of a copy in `scratch`."""
        if self.is_local:
            return Path(self.path)
        copy = Path(scratch, self.name)
        if copy.exists():
            return copy
        with Location(str(copy)).writing() as aside:
            if self.info().is_file:
                with self.open() as stream, aside.open("wb") as target:
                    shutil.copyfileobj(stream, target, 1 << 24)
            else:
                aside.mkdir()
                for name in self.list():
                    (self / name).fetch(aside)
        return copy

    def delete(self) -> None:
        info = self.info()
        with suppress(FileNotFoundError):
            if info.type == fs.FileType.Directory:
                self.filesystem.delete_dir(self.path)
            elif info.is_file:
                self.filesystem.delete_file(self.path)

    def delete_partials(self, names: Collection[str]) -> None:
        """Remove what killed writers of these files left in this folder. No writer may be at work in it."""
        for name in self.list():
            partial = PARTIAL.fullmatch(name)
            if partial and partial["name"] in names:
                (self / name).delete()


@dataclass(frozen=True)
class LeaseToken:
    """A lease is held for as long as its file starts with its owner."""

    file: Location
    owner: str

    def is_held(self) -> bool:
        return self.file.exists() and self.file.read().startswith(self.owner.encode())

    def require(self) -> None:
        if not self.is_held():
            raise LeaseLost(str(replace(self.file, relative=self.file.relative.rpartition("/")[0])))
