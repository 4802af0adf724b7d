"""Chooses whose model a command uses. It does not import torch."""

from ..errors import InputError
from ..node.deploy.registry import deployment_of
from ..node.storage.run_folder import RunFolder
from ..node.storage.saved_models import SavedModel, newest_model
from ..topology.graph import quoted


def choose_model(run: RunFolder, name: str | None) -> tuple[str, SavedModel]:
    """Return that node's newest model or, without a name, that of the first honest node that got furthest."""
    names, rounds = run.roster(name).roster.names, run.config().rounds
    found, reached = {}, 0
    for each in names if name is None else [name]:
        history = run.node(each).history()
        if history.honest or name is not None:
            reached = max(reached, history.round)
            if saved := newest_model(run.node(each), history, rounds):
                found[each] = saved
    if found:
        return max(found.items(), key=lambda item: item[1].round)
    whose = "no honest node has a model" if name is None else f"node {quoted(name)} has no model"
    deployment = deployment_of(run)
    if deployment.model_advice:
        raise InputError(f"{run.path}: {whose} here; {deployment.model_advice}")
    if name is None and not any(run.node(each).history().honest for each in names):
        raise InputError(f"{run.path}: every node is faulty; choose one with --node")
    why = ", nor a checkpoint to take it from; train it again" if reached else " yet; go on"
    raise InputError(f"{run.path}: {whose}{why} with `{deployment.resume_command()}`")
