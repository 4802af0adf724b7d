"""Shows a cluster's progress from copies of its logs, through dropped connections, until no daemon runs."""

import threading
import time

from ....errors import CoveyError
from ....topology.graph import listed
from ...control.progress import Progress
from ...control.roster_watch import RosterWatch
from ...storage.run_folder import RunFolder
from .machines import Machine, Machines

POLL = 0.3
RETRY = 3.0


class Detached(CoveyError):
    """The operator has stopped watching."""

    exit_status = 130


class _Watcher(threading.Thread):
    """Keeps one machine's logs coming, so that a host that hangs holds up no other."""

    def __init__(self, machine: Machine, over: threading.Event) -> None:
        super().__init__(daemon=True)
        self.machine, self._over = machine, over
        self.has_synced = False
        self.error: CoveyError | None = None
        self.reached_at = time.monotonic()
        self.start()

    def run(self) -> None:
        while self.machine.members and not self._over.is_set():
            try:
                if self.machine.connection is None:
                    self.machine.connect()
                self.machine.sync_logs()
                self.error, self.reached_at = None, time.monotonic()
            except CoveyError as error:
                self.error = error
            self.has_synced = True
            self._over.wait(RETRY if self.error else POLL)


def _show(watcher: _Watcher, progress: Progress, said: set[object]) -> None:
    machine = watcher.machine
    if watcher.error and (key := (machine.login, watcher.reached_at)) not in said:
        said.add(key)
        progress.say(f"{watcher.error}; no news of {listed(machine.names)} until it is back")
    for name in machine.names:
        if watcher.has_synced and (watcher.error or name not in machine.running):
            progress.gone.add(name)
        else:
            progress.gone.discard(name)


def _is_over(watchers: list[_Watcher], timeout: float, give_up: float) -> bool:
    reached = [watcher for watcher in watchers if not watcher.error]
    away = min((time.monotonic() - each.reached_at for each in watchers if each.error), default=float("inf"))
    if not reached and away > give_up:
        raise CoveyError(f"no host could be reached for {give_up:g} s")
    is_quiet = all(watcher.has_synced and not watcher.machine.running for watcher in reached)
    return bool(reached) and is_quiet and away > timeout


def watch(run: RunFolder, machines: Machines, quiet: bool, resume_command: str) -> None:
    """Show the run's progress until no daemon runs. Raises `Detached` on Ctrl-C, which leaves the daemons running."""
    config, over = run.config(), threading.Event()
    watchers, said = dict[str, _Watcher](), set[object]()
    hint = f"the daemons go on until they finish or `covey stop` ends them; to see them again: {resume_command}"
    try:
        with Progress(run.histories(run.roster().roster.names), config.rounds, quiet) as progress:
            roster_watch = RosterWatch(run, config.topology, progress.say)
            while True:
                roster = run.roster().roster  # nodes may be added and removed meanwhile
                machines.assign(roster.members)
                progress.gone |= progress.histories.keys() - set(roster.names)
                for login, machine in machines.by_login.items():
                    if machine.members and not (login in watchers and watchers[login].is_alive()):
                        watchers[login] = _Watcher(machine, over)
                    for name in set(machine.names) - progress.histories.keys():
                        progress.histories[name] = run.node(name).history()
                current = [watcher for watcher in watchers.values() if watcher.machine.members]
                for watcher in current:
                    _show(watcher, progress, said)
                progress.refresh()
                roster_watch.check()
                if _is_over(current, config.network.timeout, config.network.give_up):
                    break
                time.sleep(POLL / 2)
    except KeyboardInterrupt:
        raise Detached(hint) from None
    except CoveyError as error:
        raise CoveyError(f"{error}; {hint}") from None
    finally:
        over.set()
    for watcher in current:
        if watcher.error:
            machines.lost[watcher.machine.login] = watcher.error
        else:
            watcher.join()
            machines.lost.pop(watcher.machine.login, None)
