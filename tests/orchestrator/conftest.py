import logging
import os
from unittest import mock

import pytest

from raykto.orchestrator import cli, logs
from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def cluster():
    with Cluster(cpus=2) as started, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", started.address)
        yield started


@pytest.fixture
def raykto(capsys):
    """The command, in this process. Returns the exit status, the output, and the error message."""

    def call(*arguments):
        capsys.readouterr()
        with mock.patch.dict(os.environ):  # a job sets variables, such as a private cluster's token
            status, message = cli.outcome(lambda: cli._dispatch(list(map(str, arguments))))
        logs.log.handlers = [logging.NullHandler()]
        return status, capsys.readouterr().out, message

    return call
