"""The user's cache folder. Nothing in it is needed by any run."""

import os
from pathlib import Path


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("COVEY_CACHE") or shared / "covey")
