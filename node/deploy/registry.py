"""Chooses the way to deploy: from the roster for an existing run, and from the command for a new one."""

from ..config.schema import Config
from ..storage.run_folder import RunFolder
from .base import Deployment, Launcher
from .by_hand import ByHand
from .common.cluster import Cluster
from .local import Local
from .slurm import Slurm
from .ssh.deployment import Ssh

DEPLOYMENTS = {way.kind: way for way in (Local, ByHand, Ssh, Slurm)}


def deployment_of(run: RunFolder) -> Deployment:
    """Return the deployment of an existing run."""
    return DEPLOYMENTS[run.roster().roster.deployment](run)


def launcher_for(config: Config) -> type[Launcher]:
    """Return the way in which `covey run` starts a run with these settings."""
    return Local if config.hosts is None else Ssh


def cluster_for(config: Config) -> type[Cluster]:
    """Return the way for which `covey init` creates a run with these settings."""
    return Slurm if config.hosts is None else ByHand
