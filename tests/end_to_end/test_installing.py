"""Installs the committed code, without extras, into a new environment."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def test_a_wheel_and_a_git_url_each_run_beside_the_users_own_modules(tmp_path):
    clone, venv, work = tmp_path / "clone", tmp_path / "venv", tmp_path / "work"
    call("git", "clone", ROOT, clone)
    call(sys.executable, "-m", "venv", venv)
    pip, covey = venv / "bin" / "pip", venv / "bin" / "covey"
    call(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
    work.mkdir()
    (work / "evaluation.py").write_text("WIDTH = 5\n")
    (work / "node.py").write_text(
        "from evaluation import WIDTH\nfrom torch import nn\n\n\ndef net(inputs, classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, WIDTH), nn.Linear(WIDTH, classes))\n"
    )
    for number, source in enumerate([*tmp_path.glob("covey-*.whl"), f"git+file://{clone}"]):
        call(pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)
        run = f"run{number}"
        output = call(covey, "run", "--rounds", "1", "--nodes", "3", "--model", "node.py:net", "--out", run, cwd=work)
        assert "held-out accuracy" in output
        assert "report.html" in call(covey, "report", run, cwd=work)
        installed = next(venv.glob("lib/*/site-packages/covey"))
        shipped = {path.relative_to(installed) for path in installed.rglob("*.py")}
        tracked = map(Path, call("git", "ls-files", "*.py", cwd=clone).split())
        assert shipped == {
            path for path in tracked if path.parts[0] not in ("tests", "examples", "benchmarks", "tools")
        }
        assert (installed / "py.typed").exists()
        call(pip, "uninstall", "--yes", "covey")
    shutil.rmtree(venv)
