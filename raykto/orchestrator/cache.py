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
from typing import Any

import pyarrow as pa

from raykto.workers.records import deserialize, serialize
from raykto.workers.storage import Location, checksum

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
        try:
            content = json.loads(manifest.read())
            body, sealed = content["body"], content["seal"] == key_of(key, content["body"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None
        if not sealed or (file := self.root / kind / f"{key}.{body['checksum']}.arrow").checksum() != body["checksum"]:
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

    def _files(self) -> dict[str, Any]:
        return {name: info for name, info in self.root.list(recursive=True).items() if info.is_file}

    def describe(self) -> str:
        kinds = defaultdict(list)
        for name, info in self._files().items():
            kinds[name.rpartition("/")[0]].append(info)
        lines = [f"{self.root}{'' if kinds else ' is empty.'}"]
        for kind, files in kinds.items():
            shards, size = sum(info.path.endswith(".json") for info in files), sum(info.size for info in files)
            days = (time.time() - max(info.mtime.timestamp() for info in files)) / 86400
            lines.append(f"  {kind:<40} {shards:>7,} shards {size / 1e6:>11,.1f} MB   last used {days:.1f} days ago")
        return "\n".join(lines)

    def prune(self, days: float) -> int:
        """Remove shards unused for `days`, manifests first, and return the bytes freed."""
        shards, freed = defaultdict(list), 0
        for name, info in self._files().items():
            folder, _, file = name.rpartition("/")
            shards[folder, file.partition(".")[0] or file].append((name, info))
        for files in shards.values():
            if max(info.mtime.timestamp() for _, info in files) < time.time() - days * 86400:
                for name, info in sorted(files, key=lambda file: not file[0].endswith(".json")):
                    (self.root / name).delete()
                    freed += info.size
        return freed
