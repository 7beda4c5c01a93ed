"""Resolves a command's --out."""

import os
from pathlib import Path

from fewshot.errors import UserError
from fewshot.storage import Location, Uri, parse_uri


def resolve_output(uri: Uri | None) -> Location:
    """Parse `uri`. Raise `UserError` if it is missing, or inside a Ray job's temporary working directory."""
    if not uri:
        raise UserError("--out is missing. Pass a local path or an s3:// URI.")
    location = parse_uri(uri)
    is_in_runtime_env = location.is_local and "runtime_resources" in Path(str(location)).parts
    if is_in_runtime_env and "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ:
        raise UserError(
            f"--out {uri} is inside the job's temporary working directory, and would vanish with it. "
            "Pass an s3:// URI, or an absolute path that all nodes mount."
        )
    return location
