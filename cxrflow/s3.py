"""S3-compatible storage, with one source of credentials for cxrflow's own requests and Lance's."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from cxrflow.errors import CxrflowError

_METADATA_PROVIDERS = ("iam-role", "container-role")
_DELETES_PER_REQUEST = 1_000


def lance_options() -> dict[str, str]:
    """Settings that leave Lance nothing to look up, on a metadata address or elsewhere."""
    session, client = _connection()
    options = {"aws_region": client.meta.region_name}
    if not client.meta.endpoint_url.endswith(".amazonaws.com"):
        options |= {"aws_endpoint": client.meta.endpoint_url, "allow_http": "true"}
    with _translating_errors("S3"):
        credentials = session.get_credentials()
        keys = credentials and credentials.get_frozen_credentials()
    if keys is None:
        blank = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
        return options | blank | {"aws_skip_signature": "true"}
    options |= {"aws_access_key_id": keys.access_key, "aws_secret_access_key": keys.secret_key}
    return options | ({"aws_session_token": keys.token} if keys.token else {})


def read(uri: str, limit: int | None = None) -> bytes:
    with _translating_errors(uri) as client:
        try:
            part = {} if limit is None else {"Range": f"bytes=0-{limit - 1}"}
            return bytes(client.get_object(**_object(uri), **part)["Body"].read())
        except ClientError as error:
            if error.response["Error"]["Code"] == "InvalidRange":  # The object is empty.
                return b""
            raise


def write(uri: str, data: bytes) -> None:
    with _translating_errors(uri) as client:
        client.put_object(**_object(uri), Body=data)


def objects(prefix: str) -> Iterator[dict[str, Any]]:
    """Each object whose URI starts with ``prefix``, in order, with that URI under ``uri``."""
    for page in _pages(prefix):
        for entry in page.get("Contents", ()):
            yield entry | {"uri": f"s3://{page['Name']}/{entry['Key']}"}


def names_in(folder: str) -> list[str]:
    return [
        entry[field].rstrip("/").rpartition("/")[2]
        for page in _pages(f"{folder}/", Delimiter="/")
        for kind, field in (("CommonPrefixes", "Prefix"), ("Contents", "Key"))
        for entry in page.get(kind, ())
        if entry[field] != page["Prefix"]
    ]


def delete(uris: list[str]) -> None:
    for start in range(0, len(uris), _DELETES_PER_REQUEST):
        keys = [{"Key": _object(uri)["Key"]} for uri in uris[start : start + _DELETES_PER_REQUEST]]
        with _translating_errors(uris[start]) as client:
            reply = client.delete_objects(
                Bucket=_object(uris[0])["Bucket"], Delete={"Objects": keys}
            )
        for failure in reply.get("Errors", ()):
            raise CxrflowError(f"S3 would not delete {failure['Key']}: {failure['Message']}")


def _pages(prefix: str, **options: str) -> Iterator[dict[str, Any]]:
    place = _object(prefix)
    with _translating_errors(prefix) as client:
        listing = client.get_paginator("list_objects_v2")
        yield from listing.paginate(Bucket=place["Bucket"], Prefix=place["Key"], **options)


def _object(uri: str) -> dict[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return {"Bucket": bucket, "Key": key}


@contextmanager
def _translating_errors(uri: str) -> Iterator[Any]:
    """Only a missing object becomes FileNotFoundError. Any other failure must stop the job."""
    try:
        yield _connection()[1]
    except (BotoCoreError, ClientError) as error:
        if isinstance(error, ClientError) and error.response["Error"]["Code"] == "NoSuchKey":
            raise FileNotFoundError(2, "No such object", uri) from None
        raise CxrflowError(
            f"Cannot use {uri}: {error}\nCheck the bucket, AWS_ENDPOINT_URL and the AWS keys, then "
            "repeat the command. To use an instance role, set AWS_EC2_METADATA_DISABLED=false."
        ) from error


def _connection() -> tuple[Any, Any]:
    return _connect(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@functools.lru_cache(maxsize=1)
def _connect(settings: frozenset[tuple[str, str]]) -> tuple[Any, Any]:
    core = botocore.session.get_session()
    try:
        # Any other defaults mode may ask the metadata address for its region.
        core.set_config_variable("defaults_mode", "standard")
        if dict(settings).get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
            for provider in _METADATA_PROVIDERS:
                core.get_component("credential_provider").remove(provider)
        session = boto3.Session(botocore_session=core)
        config = Config(
            signature_version=UNSIGNED if session.get_credentials() is None else None,
            max_pool_connections=64,
            request_checksum_calculation="when_required",
        )
        return session, session.client("s3", session.region_name or "us-east-1", config=config)
    except (BotoCoreError, ValueError) as error:
        raise CxrflowError(f"The AWS settings are not usable: {error}") from error
