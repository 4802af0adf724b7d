"""Covey from Python: `from covey.api import run, load`."""

import subprocess
import sys
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any

from .errors import CoveyError, InputError
from .evaluation.curves import NodeLog
from .evaluation.summary import summarise
from .node.config_file import dump_config, load_config
from .node.founding import choose_folder
from .node.run_folder import RunFolder

if TYPE_CHECKING:
    from torch import nn

    from .evaluation.trained import Trained

__all__ = ["CoveyError", "InputError", "NodeResult", "Result", "load", "run"]


@dataclass(frozen=True)
class NodeResult:
    state: str
    honest: bool
    metrics: dict[str, float]
    rounds: list[dict[str, Any]]
    """The node's `round` events, in order."""


@dataclass(frozen=True)
class Result:
    path: Path
    metrics: dict[str, float]
    """Held-out scores, as the mean over honest nodes."""
    nodes: dict[str, NodeResult]

    def _trained(self, node: str | None) -> "Trained":
        from .evaluation.trained import Trained

        return Trained.load(RunFolder(self.path), node)

    def model(self, node: str | None = None) -> "nn.Module":
        """A node's final model, on the CPU and in evaluation mode."""
        return self._trained(node).model

    def evaluate(self, data: str | Path, node: str | None = None) -> dict[str, float]:
        return self._trained(node).evaluate(str(data))

    def predict(self, source: str | Path, out: str | Path, node: str | None = None) -> int:
        return self._trained(node).predict(str(source), Path(out))


def load(path: str | Path) -> Result:
    """The results in a run folder, finished or not."""
    folder = RunFolder.open(Path(path).absolute())
    summary = summarise(folder)
    nodes = {
        name: NodeResult(node["state"], node["honest"], node["metrics"], [*NodeLog.read(folder, name).rounds.values()])
        for name, node in summary["nodes"].items()
    }
    return Result(folder.path, summary["metrics"], nodes)


def _relay(stream: IO[str], to: IO[str] | None, lines: list[str]) -> None:
    for line in stream:
        lines.append(line)
        if to:
            print(line, end="", file=to, flush=True)


def run(
    config: str | Path | None = None,
    *,
    out: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Do what `covey run` does. `options` are its options, and `settings` what `--set` takes, by dotted key.

    The daemons are started from a fresh interpreter, so it is safe to have used torch in this one.
    """
    given = {
        key: str(value) if isinstance(value, Path) else value for key, value in {**(settings or {}), **options}.items()
    }
    loaded, folder = load_config(Path(config) if config else None, given), choose_folder(out)
    errors: list[str] = []
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "settings.toml")
        file.write_text(dump_config(loaded), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "covey.launch", "run", str(file), f"--out={folder.path}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
            assert launcher.stdout and launcher.stderr
            relay = threading.Thread(target=_relay, args=(launcher.stderr, None if quiet else sys.stderr, errors))
            relay.start()
            try:
                _relay(launcher.stdout, None if quiet else sys.stdout, [])
            except KeyboardInterrupt:
                launcher.terminate()
                launcher.stdout.read()
                raise
            finally:
                launcher.wait()
                relay.join()
    if launcher.returncode not in (0, 3):
        message = "".join(errors).strip().removeprefix("covey: ") or f"the run in {folder.path} did not finish"
        raise (InputError if launcher.returncode == 2 else CoveyError)(
            message.removeprefix(f"{file}:").lstrip("0123456789: ")
        )
    return load(folder.path)
