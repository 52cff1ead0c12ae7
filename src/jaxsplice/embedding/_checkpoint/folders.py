"""The folder that a user means."""

import os
import re
from pathlib import Path

from jaxsplice.embedding._checkpoint.manifest import CheckpointError

_URL = re.compile(r"[a-z][a-z0-9+]+:/")  # With one slash, as `Path` drops the second.


def local_folder(folder: str | os.PathLike[str]) -> Path:
    """Expands `~`. Refuses a URL, which would be taken for a folder under the current one."""
    text = os.fspath(folder)
    if _URL.match(text):
        raise CheckpointError(
            f"{text} is a URL, but tables are stored only in a local or mounted folder"
        )
    return Path(os.path.expanduser(text))
