"""Runs the command line in real processes. They are forked from a server that has imported torch, to save time."""

import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from covey.node.storage.events import EventReader
from covey.node.storage.run_folder import RunFolder

PATIENCE = 240
"""Seconds. It is spent only by a test that fails, so it can allow for a crowded machine."""
TOY = str(Path(__file__).with_name("gated_task.py"))

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "covey.launch",
        "covey.node.deploy.common.local_processes",
        "covey.evaluation.conclusion",
        "covey.evaluation.summary",
        "torch._dynamo",
        "psutil",
    ]
)


def _main(arguments, folder, output, first):
    from covey.launch import main

    if first:
        first()
    os.chdir(folder)
    for stream, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(output + suffix, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv = ["covey", *arguments]
    main()


def wait_for(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return found


def die_at_the_file_size_limit():
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def with_little_patience():
    """A trainer is stuck after three times `network.timeout`, which a test can set."""
    from covey.node.daemon import supervision, watchdog

    watchdog.SHORT_LIMIT, watchdog.LONG_LIMIT, supervision.PROBE_SECONDS = 0, 5, 1


def is_gone(pid):
    """A process shows as a zombie once its first thread has ended, but holds its locks and ports until the last has."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    return True


class Command:
    def __init__(self, arguments, folder, output, first):
        self._output = output
        self.process = _context.Process(target=_main, args=(arguments, folder, str(output), first))
        self.process.start()
        self.pid = self.process.pid

    def _read(self, suffix):
        path = self._output.with_suffix(suffix)
        return path.read_text() if path.exists() else ""

    out = property(lambda self: self._read(".out"))
    err = property(lambda self: self._read(".err"))

    def wait(self, status=0):
        self.process.join(PATIENCE)
        assert self.process.exitcode == status, self.out[-1000:] + self.err
        return self


class Workplace:
    """A folder to give commands in. Whatever they leave running is killed at the end of the test."""

    def __init__(self, folder):
        self.folder, self._commands = folder, []

    def start(self, *arguments, first=None):
        """The first argument is split at spaces. `first`, from `support` or a library, is called in the new process."""
        words = [*arguments[0].split(), *map(str, arguments[1:])]
        self._commands.append(Command(words, self.folder, self.folder / f".output-{len(self._commands)}", first))
        return self._commands[-1]

    def __call__(self, *arguments, status=0, first=None):
        return self.start(*arguments, first=first).wait(status)

    def toy(self, options="", out="run", first=None):
        """Start a small run on the gated task. Later options win."""
        small = "--nodes 3 --rounds 6 --epochs 1 --method fedavg"
        return self.start(f"run {small} --out {out} {options}", "--task", f"{TOY}:Gated", first=first)

    def run(self, name="run"):
        return RunFolder(self.folder / name)

    def events(self, node, kind="round", run="run"):
        return [event for event in EventReader(self.run(run).node(str(node)).events).new() if event["event"] == kind]

    def wait_for(self, condition, what):
        """For what one of the commands should bring about, so it fails as soon as they have all ended."""

        def look():
            is_over = all(command.process.exitcode is not None for command in self._commands)
            found = condition()
            assert found or not is_over, f"no {what}\n" + "".join(command.err for command in self._commands)
            return found

        return wait_for(look, what)

    def _first(self, nodes, condition, kind, run, what):
        readers = [EventReader(self.run(run).node(str(node)).events) for node in nodes]
        matches = lambda: (e for log in readers for e in log.new() if e["event"] == kind and condition(e))  # noqa: E731
        return self.wait_for(lambda: next(matches(), None), what)

    def until(self, node, condition=lambda event: True, kind="round", run="run"):
        """Wait for the node's first such event."""
        return self._first([node], condition, kind, run, f"{kind} event of node {node}")

    def until_mixed(self, names, by=None, run="run"):
        """Wait for a round, from now on, in which one of them, or the node `by`, combines exactly these nodes."""
        since = time.time()
        mixes = lambda event: event["time"] > since and event["used"].keys() == set(names)  # noqa: E731
        return self._first(names if by is None else [by], mixes, "round", run, f"round of {names}")

    def pid(self, node, run="run"):
        return self.wait_for(self.run(run).node(str(node)).pid, f"start of node {node}")

    def models(self, run="run"):
        found = {path.parent.name: path.read_bytes() for path in (self.folder / run).glob("nodes/*/model.safetensors")}
        assert found
        return found

    def summary(self, run="run"):
        return json.loads(self.run(run).summary_file.read_text())

    def hold(self, node, training):
        """Make the node block until `release`, when it trains for that time since its start, or at `scoring N`."""
        (self.folder / f"hold-{node}-{training}").touch()

    def await_hold(self):
        self.wait_for((self.folder / "held").exists, "node at its hold")

    def stop_at_hold(self, command, how=signal.SIGTERM):
        """Interrupt the command while a node is held, and leave the run ready to resume."""
        self.await_hold()
        os.kill(command.pid, how)
        command.wait(130)
        self.release()

    def release(self):
        for path in self.folder.glob("h[oe]ld*"):
            path.unlink()

    def clean_up(self):
        for command in self._commands:
            if command.process.exitcode is None:
                with suppress(psutil.NoSuchProcess):
                    launcher = psutil.Process(command.pid)
                    for child in launcher.children():
                        child.kill()
                    launcher.terminate()
                command.process.join(5)
                command.process.kill()
