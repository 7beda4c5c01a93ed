"""Runs a storage test on the local disk and again in a bucket."""

import pytest

from fewshot.storage import parse_uri


@pytest.fixture(params=["local", "s3"])
def location(request, tmp_path):
    """A directory that does not exist yet."""
    return parse_uri(tmp_path if request.param == "local" else request.getfixturevalue("bucket")) / "location"
