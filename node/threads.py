"""A thread that does jobs for the event loop, one after another."""

import asyncio
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

Value = TypeVar("Value")


class JobThread:
    """Unlike an executor's, this thread never holds up the exit: a stop must not wait for an hour's training."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], object]]] = SimpleQueue()
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, job: Callable[[], Value], then: Callable[[Value], object]) -> None:
        """`then` runs on the loop. So does the job's exception, which ends up at the loop's exception handler."""
        self._jobs.put((job, then))

    def _serve(self) -> None:
        while True:
            self._run(*self._jobs.get())

    def _run(self, job: Callable[[], Any], then: Callable[[Any], object]) -> None:
        try:
            self._loop.call_soon_threadsafe(then, job())
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._loop.call_exception_handler, {"message": "", "exception": error})
