"""A lock on an object store: a file that its holder keeps rewriting. One that stops changing is a dead job's."""

import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl, unquote

from raykto.orchestrator.logs import log
from raykto.workers.errors import LeaseLost, UsageError
from raykto.workers.storage import LeaseToken, Location

HEARTBEAT = 2.0  # seconds
LEASE = 6 * HEARTBEAT
TRIES = 3
_CONTENT = re.compile(rb"[0-9a-f]{32} [\d.]+")


def busy(folder: Location) -> UsageError:
    return UsageError(f"Another job is running in {folder}. Wait for it, or give another --output.")


class _AnyStore:
    """Without conditional writes: of two jobs that write together, the earlier finds out at its next renewal."""

    settling = 1.0  # seconds after which such a write would show

    def __init__(self, file: Location) -> None:
        self._file = file

    def read(self) -> tuple[bytes, Any]:
        """The content and its version; empty and None if there is no file."""
        content = self._file.read() if self._file.exists() else b""
        return content, content or None

    def replace(self, version: Any, content: bytes) -> bool:
        self._file.write(content)
        return True


class _S3:
    """pyarrow cannot write conditionally, so this talks to the same server through boto3."""

    settling = 0.0

    def __init__(self, file: Location) -> None:
        import boto3
        from botocore.config import Config

        base, _, query = file.root.removeprefix("s3://").partition("?")
        options = dict(parse_qsl(query))
        user, _, password = base.partition("/")[0].rpartition("@")[0].partition(":")
        endpoint = options.get("endpoint_override")
        if endpoint and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        self._client = boto3.client(
            "s3",
            endpoint_url=endpoint,
            region_name=file.filesystem.region or None,
            aws_access_key_id=unquote(user) or None,
            aws_secret_access_key=unquote(password) or None,
            # Other makers' servers may not know the checksums that boto3 adds by default.
            config=Config(connect_timeout=LEASE, read_timeout=LEASE, request_checksum_calculation="when_required"),
        )
        bucket, _, key = file.path.partition("/")
        self._object = {"Bucket": bucket, "Key": key}

    @contextmanager
    def _as_os_errors(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError) as error:
            raise OSError(str(error)) from None

    def read(self) -> tuple[bytes, Any]:
        with self._as_os_errors(), suppress(self._client.exceptions.NoSuchKey):
            response = self._client.get_object(**self._object)
            return response["Body"].read(), response["ETag"]
        return b"", None

    def replace(self, version: Any, content: bytes) -> bool:
        condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
        with self._as_os_errors():
            try:
                self._client.put_object(**self._object, Body=content, **condition)
            except self._client.exceptions.ClientError as error:
                status = error.response["ResponseMetadata"]["HTTPStatusCode"]
                if status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT, HTTPStatus.PRECONDITION_FAILED):
                    return False
                if status != HTTPStatus.NOT_IMPLEMENTED:
                    raise
                self.settling = _AnyStore.settling  # another maker's server, without conditional writes
                self._client.put_object(**self._object, Body=content)
        return True


class Lease:
    def __init__(self, folder: Location, on_loss: Callable[[], None]) -> None:
        self._folder, self._on_loss = folder, on_loss
        self._file = folder / ".lock"
        self._store = _S3(self._file) if folder.root.startswith("s3://") else _AnyStore(self._file)
        self._owner = uuid.uuid4().hex
        self.token: LeaseToken | None = LeaseToken(self._file, self._owner)
        self._renewed_at, self._is_lost = 0.0, False
        self._renewing = threading.RLock()  # a signal handler may ask again in the same thread
        self._released = threading.Event()
        self._heartbeat = threading.Thread(target=self._keep_renewing, daemon=True)

    def _write(self, version: Any) -> bool:
        asked_at = time.monotonic()
        if self._store.replace(version, f"{self._owner} {time.time()}".encode()):
            self._renewed_at = asked_at
        return self._renewed_at == asked_at

    def _renew(self) -> None:
        """A refused write is not yet a loss: a retry of our own, whose first try went through, is refused too."""
        with self._renewing:
            for _ in range(TRIES):
                content, version = self._store.read()
                self._is_lost |= not content.startswith(self._owner.encode())
                if self._is_lost or self._write(version):
                    return
        raise OSError(f"The server keeps refusing to rewrite {self._file}.")

    def _keep_renewing(self) -> None:
        while not self._released.wait(HEARTBEAT):
            with suppress(OSError):  # an outage is no loss, unless another job has used it
                self._renew()
            if self._is_lost:
                self._on_loss()
                return

    def acquire(self) -> None:
        found, version = self._store.read()
        if found and not _CONTENT.fullmatch(found):
            raise UsageError(f"{self._file} is not raykto's. Give another --output.")
        if found:
            log.info("%s has a lock; watching whether its job is alive.", self._folder)
        deadline = time.monotonic() + LEASE
        while version and time.monotonic() < deadline:
            time.sleep(HEARTBEAT / 2)
            content, version = self._store.read()
            if content not in (found, b""):
                raise busy(self._folder)
        self._write(version)
        time.sleep(self._store.settling)
        if not self._store.read()[0].startswith(self._owner.encode()):
            raise busy(self._folder)
        self._heartbeat.start()

    def require(self) -> None:
        """Before each write. A process that was paused has not heard of its loss yet."""
        if time.monotonic() - self._renewed_at > LEASE / 2:
            self._renew()
        if self._is_lost:
            raise LeaseLost(str(self._folder))

    def release(self) -> None:
        self._released.set()
        self._heartbeat.join()
        with suppress(OSError):
            self._renew()
            if not self._is_lost:
                self._file.delete()
