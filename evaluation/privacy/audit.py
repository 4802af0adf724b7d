"""The privacy audit of a finished run, and how the terminal and the report show it."""

from typing import Any

from ...errors import InputError
from ...node.control.runs import reopen
from ...node.deploy.registry import deployment_of
from ...node.storage.run_folder import RunFolder
from ...panels import Bars, Lines, Panel, Table
from ...tasks.common.plugins import blame_user_code

Privacy = dict[str, Any]

NOTHING_TO_ATTACK = "no round had usable uploads from two honest nodes, so there was nothing to attack"
NOTE = (
    "Attacks on the models as they were uploaded, averaged over rounds. Source inference names the node that a "
    "training record came from; membership inference tells a node's training records from its held-out ones. "
    "A model that has learned nothing also scores chance, so read these beside the uploads' accuracy. "
    "A stronger attack may find more."
)
COLUMNS = {
    "sia_accuracy": "source",
    "mia_accuracy": "membership",
    "chained_accuracy": "chained",
    "model_accuracy": "upload's accuracy",
}


def audit(run: RunFolder) -> Privacy:
    if not deployment_of(run).on_one_machine:
        raise InputError(f"{run.path}: the audit reads every node's records in one place; audit a run on one machine")
    from .attacks import attack_run

    experiment = reopen(run, run.roster().roster.names)
    with blame_user_code("auditing the uploads"):
        return attack_run(run, experiment)


def describe_audit(privacy: Privacy) -> list[str]:
    if not privacy["rounds"]:
        return [f"audit: {NOTHING_TO_ATTACK}"]
    exposure = {name: node["sia_accuracy"] for name, node in privacy["nodes"].items()}
    least, *_, most = (f"{exposure[name]:.3f} (node {name})" for name in sorted(exposure, key=exposure.__getitem__))
    return [
        f"audit of {len(exposure)} nodes in {len(privacy['rounds'])} rounds; "
        f"their uploads have held-out accuracy {privacy['model_accuracy']:.3f}",
        "  source inference {sia_accuracy:.3f} (chance {sia_chance:.3f}), "
        "{tracking_accuracy:.3f} when tracked over rounds".format_map(privacy),
        f"  by node from {least} to {most}",
        "  EOD {eod:.3f} (chance {eod_chance:.3f}), CoV {cov:.3f}, fairness index {fi:.3f}".format_map(privacy),
        "  membership inference {mia_accuracy:.3f} (chance {mia_chance:.3f}); "
        "chained {chained_accuracy:.3f} (chance {chained_chance:.3f})".format_map(privacy),
    ]


def panels(privacy: Privacy) -> list[Panel]:
    if not privacy["rounds"]:
        return [Panel("Privacy", f"{NOTHING_TO_ATTACK.capitalize()}.")]

    def series(**keys: str) -> dict[str, dict[int, float | None]]:
        rounds = privacy["rounds"].items()
        return {label: {int(round): figures[key] for round, figures in rounds} for key, label in keys.items()}

    def row(label: str, *keys: str) -> list[str | float | None]:
        return [label, *(privacy.get(key) for key in keys)]

    chance, nodes = ("chance", privacy["sia_chance"]), privacy["nodes"]
    attacks = [
        row("source", "sia_accuracy", "sia_chance", "cov", "fi", "eod"),
        row("source, by loss", "", "", "cov_loss", "fi_loss", ""),
        row("source, tracked over rounds", "tracking_accuracy", "sia_chance", "", "", ""),
        row("membership", "mia_accuracy", "mia_chance", "mia_cov", "mia_fi", "mia_eod"),
        row("membership, then source", "chained_accuracy", "chained_chance", "", "", ""),
    ]
    title = f"Attacks on uploads whose held-out accuracy is {privacy['model_accuracy']:.3f}"
    curves = series(sia_accuracy="source inference", eod="EOD", model_accuracy="uploads' accuracy")
    figures = (
        Bars("Source inference by node", {name: node["sia_accuracy"] for name, node in nodes.items()}, chance),
        Lines("By round", curves, chance),
        Table(title, ["attack", "accuracy", "chance", "CoV", "fairness index", "EOD"], attacks),
        Table(
            "By node", ["node", *COLUMNS.values()], [[name, *map(node.get, COLUMNS)] for name, node in nodes.items()]
        ),
    )
    return [Panel("Privacy", NOTE, figures)]
