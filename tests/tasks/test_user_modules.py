import sys

import pytest

from covey.errors import InputError
from covey.tasks.common.plugins import load_object
from covey.tasks.common.user_modules import imported_from

NET = """
from knobs import WIDTH
from parts.depth import DEPTH

def size():
    from later import EXTRA
    return WIDTH, DEPTH, EXTRA
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, number):
        (tmp_path / name / "parts").mkdir(parents=True, exist_ok=True)
        files = {"knobs.py": "WIDTH", "parts/depth.py": "DEPTH", "later.py": "EXTRA"}
        for file, constant in files.items():
            (tmp_path / name / file).write_text(f"{constant} = {number}")
        (tmp_path / name / "net.py").write_text(NET)
        return f"{tmp_path / name}/net.py:size"

    return write


def test_each_file_gets_the_modules_beside_it(project, tmp_path):
    first, second = project("a", 1), project("b", 2)
    assert [load_object(spec)() for spec in (first, second, first)] == [(1, 1, 1), (2, 2, 2), (1, 1, 1)]
    assert load_object(second) is load_object(second)
    assert list(map(str, imported_from(tmp_path / "a"))) == ["knobs.py", "later.py", "net.py", "parts/depth.py"]


def test_an_edit_is_seen_without_a_restart(project, tmp_path):
    spec = project("a", 1)
    assert load_object(spec)() == (1, 1, 1)
    (tmp_path / "a" / "parts" / "depth.py").write_text("DEPTH = 20")
    assert load_object(spec)() == (1, 20, 1)


def test_a_file_that_failed_to_import_is_tried_again(tmp_path):
    (tmp_path / "broken.py").write_text("size = 3\n1 / 0")
    for _ in range(2):
        with pytest.raises(InputError, match="ZeroDivisionError"):
            load_object(f"{tmp_path}/broken.py:size")


def test_a_file_that_is_named_as_an_installed_module_does_not_replace_it(tmp_path):
    (tmp_path / "json.py").write_text("size = 3")
    assert load_object(f"{tmp_path}/json.py:size") == 3
    assert hasattr(sys.modules["json"], "dumps")
