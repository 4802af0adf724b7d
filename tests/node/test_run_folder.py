import fcntl
import os
import threading

import pytest

from covey.errors import InputError
from covey.node.storage import run_folder
from covey.node.storage.run_folder import NodeFolder


def test_a_name_is_kept_by_a_daemon_and_not_by_one_who_is_slow_to_look_at_it(tmp_path, monkeypatch):
    monkeypatch.setattr(run_folder, "LOCK_PATIENCE", 0)
    folder, looker = NodeFolder("a", tmp_path), (tmp_path / "pid").open("w")
    fcntl.flock(looker, fcntl.LOCK_SH)
    threading.Timer(0.1, looker.close).start()
    folder.claim()
    with pytest.raises(InputError, match=f"already running, as process {os.getpid()}"):
        folder.claim()
