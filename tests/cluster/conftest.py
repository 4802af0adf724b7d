import json
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from support.hosts import Lan
from support.processes import wait_for


@pytest.fixture
def status(workplace):
    """What `covey status` says of each node."""
    return lambda run="run", **how: json.loads(workplace("status --json", run, **how).out)["nodes"]


@pytest.fixture
def await_state(status):
    """A starved daemon may miss one `covey status`, so a test asks until it gets the answer."""

    def wait(name, state, run="run", **how):
        return wait_for(lambda: (node := status(run, **how)[name])["state"] == state and node, f"{name} to be {state}")

    return wait


@pytest.fixture
def lan():
    """Makes one from the hosts' names. Its folder has a short path, which sockets need."""
    with TemporaryDirectory(dir="/tmp", prefix="covey-lan-") as folder, ExitStack() as made:
        yield lambda names: made.enter_context(closing(Lan(Path(folder), names.split())))
