"""Shards by content. Each is written aside, published by its manifest, and checked whenever it is looked up."""

import hashlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from raykto.orchestrator.places import CACHE_FILE, create_private
from raykto.workers.errors import UsageError
from raykto.workers.records import deserialize, serialize
from raykto.workers.storage import PARTIAL, Location, checksum

FORMAT = "v1"  # a folder of its own, so releases that differ can share one cache


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def digest_of(files: Iterable[Location]) -> str:
    def one(file: Location) -> str:
        digest = hashlib.sha256()
        with file.open() as stream:
            while block := stream.read(1 << 22):
                digest.update(block)
        return digest.hexdigest()

    with ThreadPoolExecutor(8) as threads:
        return key_of(*threads.map(one, files))


def _sealed_body(manifest: Location, key: str) -> Any:
    """None unless raykto wrote this manifest, and for this key."""
    try:
        content = json.loads(manifest.read())
        return content["body"] if content["seal"] == key_of(key, content["body"]) else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


@dataclass(frozen=True)
class Entry:
    file: Location
    info: dict[str, Any]

    def table(self) -> pa.Table:
        return deserialize(pa.memory_map(self.file.path) if self.file.is_local else self.file.read())


@dataclass(frozen=True)
class Cache:
    root: Location

    @classmethod
    def at(cls, place: str) -> "Cache":
        return cls(Location.parse(place) / FORMAT)

    def create(self) -> None:
        if self.root.is_local:
            try:
                for folder in (Path(self.root.root), Path(self.root.path)):
                    create_private(folder)
            except OSError as error:
                raise UsageError(f"Cannot write to --cache {self.root.root}: {error}") from None

    def put_records(self, shard: pa.Table) -> str:
        return self.put_by_content("records", shard, compression="lz4")

    def put(self, kind: str, key: str, table: pa.Table, info: dict[str, Any]) -> Entry:
        return self._publish(kind, key, serialize(table), info)

    def put_by_content(self, kind: str, table: pa.Table, compression: str | None = None) -> str:
        content = serialize(table, compression)
        key = hashlib.sha256(content).hexdigest()[:32]
        self._publish(kind, key, content, {})
        return key

    def _publish(self, kind: str, key: str, content: pa.Buffer, info: dict[str, Any]) -> Entry:
        # The checksum is in the name, so two jobs that make one shard at once never replace each other's bytes.
        body = {"checksum": checksum(pa.BufferReader(content)), "info": info}
        entry = Entry(self.root / kind / f"{key}.{body['checksum']}.arrow", info)
        entry.file.write(content)
        (self.root / kind / f"{key}.json").write(json.dumps({"body": body, "seal": key_of(key, body)}).encode())
        return entry

    def get(self, kind: str, key: str) -> Entry | None:
        """None for a shard that is missing or damaged."""
        manifest = self.root / kind / f"{key}.json"
        body = _sealed_body(manifest, key)
        if body is None:
            return None
        file = self.root / kind / f"{key}.{body['checksum']}.arrow"
        if file.checksum() != body["checksum"]:
            return None
        if manifest.is_local:
            with suppress(OSError):  # a cache may be read-only
                os.utime(manifest.path)
        return Entry(file, body["info"])

    def get_many(self, kind: str, keys: Iterable[str]) -> list[Entry | None]:
        with ThreadPoolExecutor(2 if self.root.is_local else 16) as threads:
            return list(threads.map(lambda key: self.get(kind, key), keys))

    def everything(self, kind: str) -> list[Entry]:
        keys = [name.removesuffix(".json") for name in (self.root / kind).list() if name.endswith(".json")]
        return [entry for entry in self.get_many(kind, keys) if entry]

    def _shards(self) -> dict[tuple[str, str], list[tuple[str, Any]]]:
        """By kind and key, the files that raykto wrote. A name alone shows nothing: a user's may look the same."""
        shards = defaultdict(list)
        proven = set()
        for name, info in self.root.list(recursive=True).items():
            kind, _, file = name.rpartition("/")
            partial = PARTIAL.fullmatch(file)
            match = CACHE_FILE.fullmatch(f"{kind}/{partial['name'] if partial else file}")
            if not (match and info.is_file):
                continue
            shard = kind, file if partial else match["key"]
            shards[shard].append((name, info))
            if partial or (match["size"] and int(match["size"], 16) == info.size):
                proven.add(shard)
        return {
            (kind, key): files
            for (kind, key), files in shards.items()
            if (kind, key) in proven or _sealed_body(self.root / kind / f"{key}.json", key)
        }

    def describe(self) -> str:
        kinds: dict[str, list[Any]] = defaultdict(list)
        for (kind, _), files in self._shards().items():
            kinds[kind] += [info for _, info in files]
        lines = [f"{self.root}{'' if kinds else ' is empty.'}"]
        for kind, infos in kinds.items():
            shards, size = sum(info.path.endswith(".json") for info in infos), sum(info.size for info in infos)
            days = (time.time() - max(info.mtime.timestamp() for info in infos)) / 86400
            lines.append(f"  {kind:<40} {shards:>7,} shards {size / 1e6:>11,.1f} MB   last used {days:.1f} days ago")
        return "\n".join(lines)

    def prune(self, days: float) -> int:
        """Remove shards unused for `days`, manifests first, and return the bytes freed."""
        freed = 0
        for files in self._shards().values():
            if max(info.mtime.timestamp() for _, info in files) < time.time() - days * 86400:
                for name, info in sorted(files, key=lambda file: not file[0].endswith(".json")):
                    (self.root / name).delete()
                    freed += info.size
        return freed
