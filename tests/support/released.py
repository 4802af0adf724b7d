"""Runs the command line of a released commit, to write the files that later releases must open."""

import io
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELEASES = {"0.1.0": "d2538eb"}


class Release:
    def __init__(self, commit, folder):
        archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
        if archive.returncode:
            pytest.skip(f"this checkout lacks the released commit {commit}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder / "covey", filter="data")
        (folder / "covey" / "__init__.py").touch()  # or it would merge with the installed package
        self._folder = folder

    def start(self, place, command):
        return subprocess.Popen(
            [sys.executable, "-m", "covey.launch", *command.split()],
            cwd=place,
            env=os.environ | {"PYTHONPATH": str(self._folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def __call__(self, place, command):
        return finish(self.start(place, command))


def finish(process, status=0):
    output, _ = process.communicate()
    assert process.returncode == status, output
    return output
