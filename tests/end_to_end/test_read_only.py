"""Commands refuse a folder that they cannot write to, before any work."""

import os
from pathlib import Path

import pytest

from covey import launch
from covey.errors import InputError
from support.clusters import init
from support.processes import Workplace


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    workplace = Workplace(tmp_path_factory.mktemp("read-only"))
    init(workplace, 2)
    (workplace.folder / "run/nodes/1/events.jsonl").touch()
    return workplace.folder


@pytest.mark.parametrize(
    ("locked", "command"),
    [
        ("run", "topology set run ring"),
        ("run", "node run --name 0"),
        ("run", "pack run"),
        ("run", "gather run"),
        ("run", "report run"),
        ("run", "remove run --name 1"),
        ("run", "keygen run/site.key"),
        ("run", "survey run --name 0 --out run/survey.json"),
        ("run", "predict run rows.csv --out run/predictions.csv"),
        ("run", "compare --out run/comparison"),
        ("run/nodes/1", "resume run --rounds 9"),
        ("run/nodes/1", "node run --name 1"),
        ("run/nodes/1/events.jsonl", "resume run --rounds 9"),
    ],
)
def test_a_read_only_place_is_named_and_nothing_is_changed(folder, monkeypatch, locked, command):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    before, access = contents(), os.access
    monkeypatch.chdir(folder)
    # Permissions would not stop root, and a read-only mount needs more than a user has.
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode: not (mode & os.W_OK and Path(path).absolute() == folder / locked) and access(path, mode),
    )
    with pytest.raises(InputError, match=f"cannot write to {locked}.* is read-only for you"):
        launch.cli.main(command.split(), standalone_mode=False)
    assert contents() == before
