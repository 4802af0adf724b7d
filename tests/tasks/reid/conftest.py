import pytest

from covey.node.config.schema import Config
from covey.node.control.create_run import create_run, local_members
from covey.node.learning.preparation import prepare
from covey.node.storage.model_files import save_model
from covey.node.storage.run_folder import RunFolder
from covey.topology.load import load_graph
from support.crowds import SMALL, TINY


@pytest.fixture
def load():
    """Prepares a run as the launcher does. Keywords are the config's, or else the `[reid]` table's."""

    def load(data, nodes=("0",), **settings):
        own = {key: settings.pop(key) for key in list(settings) if key not in Config.model_fields}
        usual = {"task": "reid", "method": "fedpav", "model": TINY, "batch_size": 8, "tables": {"reid": SMALL | own}}
        return prepare(Config(data=str(data), **usual | settings), nodes, nodes)

    return load


@pytest.fixture
def finish(tmp_path):
    """The folder of a run whose first node ended with these tensors."""

    def finish(experiment, state):
        run, config, names = RunFolder(tmp_path / "run"), experiment.config, experiment.names
        create_run(run, config, load_graph("full", names, 0), *local_members(config, names))
        run.node(names[0]).path.mkdir(parents=True, exist_ok=True)
        save_model(run.node(names[0]).model, state, {"encoding": experiment.task.encoding})
        return run

    return finish
