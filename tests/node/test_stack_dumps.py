"""The supervisor finds the trainer's stack in what `faulthandler` writes."""

import faulthandler
import threading

from covey.node.daemon.supervision import stack_in


def test_a_thread_is_found_by_its_id_and_the_main_thread_stands_in(tmp_path):
    started, released = threading.Event(), threading.Event()

    def train():
        started.set()
        released.wait()

    thread = threading.Thread(target=train, daemon=True)
    thread.start()
    started.wait()
    with (tmp_path / "dump").open("wb") as file:
        faulthandler.dump_traceback(file)
    released.set()
    dump = (tmp_path / "dump").read_text()
    assert "train" in [frame.name for frame in stack_in(dump, thread.ident)]
    assert stack_in(dump, 0) == stack_in(dump, threading.main_thread().ident) != stack_in(dump, thread.ident)
