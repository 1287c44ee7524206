import contextlib
import io
import logging
import os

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


@contextlib.contextmanager
def _environment_restored():
    """A job sets variables, such as a private cluster's token. Only those are undone: Ray's threads read the rest."""
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@pytest.fixture(scope="session")
def raykto():
    """The command, in this process. Returns the exit status, the output, and the error message."""

    def call(*arguments):
        with (
            _environment_restored(),
            contextlib.redirect_stdout(_Terminal()) as output,
        ):
            status, message = commands.outcome(lambda: commands._dispatch(list(map(str, arguments))))
        log.handlers = [logging.NullHandler()]
        return status, output.getvalue(), message

    return call
