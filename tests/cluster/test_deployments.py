"""The one interface to all ways to deploy."""

import pytest

from covey.errors import InputError
from covey.node.config.schema import Config
from covey.node.control.create_run import create_run, local_members
from covey.node.control.headline import describe_method
from covey.node.deploy.registry import deployment_of
from covey.node.storage.run_folder import RunFolder
from covey.topology.load import load_graph
from covey.topology.roster import DeploymentKind


def deployment(path, kind):
    run, config, graph = RunFolder(path), Config(), load_graph("full", 2, 0)
    create_run(run, config, graph, *local_members(config, graph.names), kind)
    return deployment_of(run)


@pytest.mark.parametrize("kind", DeploymentKind)
def test_the_roster_alone_chooses_the_deployment(tmp_path, kind):
    chosen = deployment(tmp_path, kind)
    assert chosen.kind == kind
    assert "--rounds 7" in chosen.resume_command(7) and "--rounds" not in chosen.resume_command()


@pytest.mark.parametrize("kind", [DeploymentKind.LOCAL, DeploymentKind.SLURM])
def test_a_run_without_hosts_cannot_grow(tmp_path, kind):
    with pytest.raises(InputError, match="made with --hosts"):
        deployment(tmp_path, kind).add("127.0.0.1:7600", None, None)


def test_the_parts_that_replace_a_methods_own_are_named():
    assert describe_method(Config(method="fedavg")) == "fedavg"
    config = Config(method="/a/own.py:Own", trainer="dpsgd", aggregator="/a/own.py:Mix", outer="adam")
    assert describe_method(config) == "own.py:Own with trainer dpsgd, aggregator own.py:Mix, outer optimiser adam"
