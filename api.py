"""Covey from Python: `from covey.api import run, load`."""

import fcntl
import json
import os
import select
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .errors import CoveyError, InputError
from .evaluation.curves import NodeLog
from .evaluation.summary import summarise
from .node.config import OPTIONS
from .node.founding import choose_folder
from .node.run_folder import RunFolder

if TYPE_CHECKING:
    from torch import nn

    from .evaluation.trained import Trained

__all__ = ["CoveyError", "InputError", "NodeResult", "Result", "load", "run"]

_LINES_KEPT = 200


@dataclass(frozen=True)
class NodeResult:
    state: str
    honest: bool
    metrics: dict[str, float | None]
    rounds: list[dict[str, Any]] = field(repr=False)
    """The node's `round` events, in order."""


@dataclass(frozen=True)
class Result:
    """Where a `node` is not named, the first honest one's model is used. `settings` are those of `--set`."""

    path: Path
    metrics: dict[str, float | None]
    """Held-out scores, as the mean over honest nodes. One that was not finite is None."""
    nodes: dict[str, NodeResult] = field(repr=False)

    def _trained(self, node: str | int | None, device: str, settings: Mapping[str, Any] | None) -> "Trained":
        from .evaluation.trained import Trained

        return Trained.load(RunFolder(self.path), None if node is None else str(node), device, settings)

    def model(
        self, node: str | int | None = None, *, device: str = "cpu", settings: Mapping[str, Any] | None = None
    ) -> "nn.Module":
        """A node's final model, in evaluation mode."""
        return self._trained(node, device, settings).model

    def evaluate(
        self,
        data: str | Path,
        node: str | int | None = None,
        *,
        device: str = "cpu",
        settings: Mapping[str, Any] | None = None,
    ) -> dict[str, float]:
        """A final model's scores on labelled data."""
        return self._trained(node, device, settings).evaluate(str(data))

    def predict(
        self,
        source: str | Path,
        out: str | Path,
        node: str | int | None = None,
        *,
        device: str = "cpu",
        settings: Mapping[str, Any] | None = None,
    ) -> int:
        """Write a final model's predictions to `out`, and return how many there are."""
        return self._trained(node, device, settings).predict(str(source), Path(out))

    def report(self, out: str | Path | None = None) -> Path:
        """Write the HTML report, and return where it is."""
        from .evaluation.report import write_report

        return write_report([self.path], Path(out) if out else None)[0]


def load(path: str | Path) -> Result:
    """The results in a run folder, finished or not."""
    folder = RunFolder.open(Path(path).absolute())
    summary = summarise(folder)
    nodes = {
        name: NodeResult(node["state"], node["honest"], node["metrics"], [*NodeLog.read(folder, name).rounds.values()])
        for name, node in summary["nodes"].items()
    }
    return Result(folder.path, summary["metrics"], nodes)


def _plain(value: Any) -> Any:
    """What JSON has no spelling for: a path, or a number or array from NumPy or torch."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not hasattr(value, "tolist"):
        raise InputError(f"a {type(value).__name__} cannot be a setting; put code in a file, and give 'file.py:name'")
    return value.tolist()


def _assignments(settings: Mapping[str, Any], table: str = "") -> Iterator[str]:
    """As `--set` takes them: an option's text as it is, and anything else in TOML, which spells values as JSON does."""
    for name, value in settings.items():
        key = table + name
        if isinstance(value, Mapping):
            yield from _assignments(value, f"{key}.")
        elif value is not None:
            text = json.dumps(value, default=_plain, ensure_ascii=False)
            yield f"--set={key}={json.loads(text) if key.replace('-', '_') in OPTIONS else text}"


def _command(arguments: list[str], quiet: bool) -> tuple[int, str]:
    """Run `covey` in a fresh interpreter, and return its exit status and last lines. It has ended when this does."""
    lines: deque[str] = deque(maxlen=_LINES_KEPT)
    with subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", __name__, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as launcher:
        assert launcher.stdout
        try:
            for line in launcher.stdout:
                lines.append(line)
                if not quiet:
                    print(line, end="", flush=True)
        except BaseException:
            launcher.terminate()
            launcher.stdout.read()
            raise
        finally:
            launcher.wait()
    return launcher.returncode, "".join(lines)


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
    folder = choose_folder(out).path
    arguments = ["run", f"--out={folder}", *_assignments({**(settings or {}), **options})]
    arguments += ["--", os.fspath(config)] if config else []
    status, output = _command(arguments, quiet)
    if status in (0, 3):
        return load(folder)
    message = f"\n{output}".rpartition("\ncovey: ")[2].strip() or f"the run in {folder} ended with status {status}"
    raise InputError(message) if status == InputError.exit_status else CoveyError(message)


def _stop_with_the_caller() -> None:
    """Standard input is a pipe that closes when the caller dies, however it dies, and the kernel then signals us.

    A thread that watched the pipe would be simpler, but this process is about to fork.
    """
    signal.signal(signal.SIGIO, lambda *_: signal.raise_signal(signal.SIGTERM))
    lifeline, nothing = os.dup(0), os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([lifeline], [], [], 0)[0]:
        sys.exit(1)


if __name__ == "__main__":
    from .launch import main

    _stop_with_the_caller()
    main()
