import contextlib
import io
import logging
import os
from unittest import mock

import pytest

from raykto.orchestrator.cli import commands
from raykto.orchestrator.logs import log
from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def cluster():
    with Cluster(cpus=2) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", started.address)
        yield started


class _Terminal(io.StringIO):
    def fileno(self):
        return 1  # Ray registers a fault handler on it


@pytest.fixture(scope="session")
def raykto():
    """The command, in this process. Returns the exit status, the output, and the error message."""

    def call(*arguments):
        with (
            mock.patch.dict(os.environ),  # a job sets variables, such as a private cluster's token
            contextlib.redirect_stdout(_Terminal()) as output,
        ):
            status, message = commands.outcome(lambda: commands._dispatch(list(map(str, arguments))))
        log.handlers = [logging.NullHandler()]
        return status, output.getvalue(), message

    return call
