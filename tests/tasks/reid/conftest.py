import pytest

from covey.node.config import Config
from covey.node.experiment import prepare
from support.crowds import SMALL, TINY


@pytest.fixture
def load():
    """Prepares a run as the launcher does. Keywords are the config's, or else the `[reid]` table's."""

    def load(data, nodes=("0",), **settings):
        own = {key: settings.pop(key) for key in list(settings) if key not in Config.model_fields}
        usual = {"task": "reid", "method": "fedpav", "model": TINY, "batch_size": 8, "tables": {"reid": SMALL | own}}
        return prepare(Config(data=str(data), **usual | settings), nodes, nodes)

    return load
