"""The code and library versions that produced a result."""

import hashlib
import json
import os
import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

COMMIT_VARIABLE = "FEWSHOT_COMMIT"
_PACKAGE_DIRECTORY = Path(__file__).parent
_LIBRARIES = ("torch", "transformers", "tokenizers", "ray", "pyarrow", "numpy")


def get_commit() -> str | None:
    """Return the commit from `COMMIT_VARIABLE` (an uploaded copy's only source), a checkout, or pip's metadata."""
    if commit := os.environ.get(COMMIT_VARIABLE):
        return commit
    with suppress(OSError, subprocess.CalledProcessError, metadata.PackageNotFoundError, KeyError):
        if (_PACKAGE_DIRECTORY.parent / ".git").exists():
            return subprocess.check_output(["git", "-C", _PACKAGE_DIRECTORY, "rev-parse", "HEAD"], text=True).strip()
        direct_url = json.loads(metadata.distribution("fewshot").read_text("direct_url.json") or "{}")
        return direct_url["vcs_info"]["commit_id"]
    return None


def get_provenance() -> dict[str, Any]:
    """Return the commit, a hash of the package's source, and the versions of Python and the main libraries."""
    source_hash = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py"))))
    versions = {"python": platform.python_version()} | {name: metadata.version(name) for name in _LIBRARIES}
    return {"commit": get_commit(), "source_sha256": source_hash.hexdigest(), "versions": versions}
