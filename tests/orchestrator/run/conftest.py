import boto3
import pytest

from tests.support.cluster import BIN, free_port, server

KEYS = {
    "AWS_ACCESS_KEY_ID": "test-key-id",
    "AWS_SECRET_ACCESS_KEY": "very-secret-key",
    "AWS_DEFAULT_REGION": "us-east-1",
}


@pytest.fixture(scope="module")
def s3():
    """Makes URIs that carry the endpoint and the credentials themselves."""
    port = free_port()
    with server([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], port), pytest.MonkeyPatch.context() as patch:
        for name, value in KEYS.items():
            patch.setenv(name, value)
        boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}").create_bucket(Bucket="bucket")
        yield (
            lambda path: (
                f"s3://user:hunter2pass@bucket/{path}?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
            )
        )
