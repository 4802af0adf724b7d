"""How each node of a run is: from its own report where it answers, and otherwise from its files."""

from typing import Any

from ..protocol.messages import Query, Report
from ..text import columns
from ..topology.roster import Member, Roster
from .operating import link_to, reports_in
from .progress import describe_waiting, format_metrics
from .run_folder import RunFolder
from .transport import Silence

NodeStatus = dict[str, Any]


def _from_report(name: str, state: dict[str, Any], roster: Roster, rounds: int) -> NodeStatus:
    status = {key: value for key, value in state.items() if key not in ("name", "run", "used")}
    status |= {"state": "running", "trusted": [peer for peer in state["used"] if peer != name], "detail": ""}
    if (state["run"], state["name"]) != (roster.run, name):
        return status | {"state": "another run", "detail": f"node {state['name']} of run {state['run']} listens there"}
    return status | ({"state": "finished"} if state["round"] >= rounds else {})


def _from_files(run: RunFolder, member: Member, silence: Silence, rounds: int, is_local: bool) -> NodeStatus:
    folder = run.node(member.name)
    history, running = folder.history(), is_local and folder.pid() is not None
    state, detail = silence.kind, silence.detail + (f" ({member.address})" if member.address else "")
    if not running and (is_local or (silence.kind == "unreachable" and history.exit)):
        state, detail = history.state(False, rounds), (history.exit or {}).get("reason", "").rpartition("\n")[2]
    elif running and silence.kind == "unreachable":
        state, detail = "starting", ""
    return {
        "state": state,
        "detail": detail,
        "round": history.round,
        "role": None,
        "metrics": history.metrics,
        "trusted": [peer for peer in history.last_round.get("used", {}) if peer != member.name],
        "bytes_sent": history.bytes_sent,
        "waiting": {},
    }


def _mark_mismatches(nodes: dict[str, NodeStatus], reports: dict[str, Report]) -> None:
    """Refusal is mutual, so the odd one out is the node that more peers refuse than its accuser is refused by."""
    refusals: dict[str, dict[str, str]] = {name: {} for name in nodes}
    for accuser, report in reports.items():
        for name, reason in report.state["absent"].items():
            if reason.startswith("refused: ") and name in nodes:
                refusals[name][accuser] = reason.removeprefix("refused: ")
    for name, accusers in refusals.items():
        for accuser, reason in accusers.items():
            if len(accusers) >= len(refusals[accuser]) and nodes[name]["state"] == "running":
                kind = "different model" if reason.startswith("tensor ") else "different settings"
                nodes[name] |= {"state": "another run" if "another run" in reason else kind}
                nodes[name]["detail"] = f"as node {accuser} sees it, {reason}"


def run_status(run: RunFolder) -> dict[str, Any]:
    roster, rounds = run.roster().roster, run.config().rounds
    with link_to(run, roster.members) as link:
        answers = link.ask(Query())
    nodes = {
        member.name: _from_report(member.name, answer.state, roster, rounds)
        if isinstance(answer := answers[member.name], Report)
        else _from_files(run, member, answer, rounds, roster.is_local)
        for member in roster.members
    }
    _mark_mismatches(nodes, reports_in(answers))
    return {"rounds": rounds, "topology": roster.eras[-1].source, "nodes": nodes}


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def format_status(status: dict[str, Any]) -> str:
    rows = [["node", "state", "round", "role", "score", "trusts", "sent", "waits for"]]
    for name, node in status["nodes"].items():
        trusted = node["trusted"]
        rows.append(
            [
                name,
                node["state"],
                f"{node['round']}/{status['rounds']}",
                node["role"] or "",
                format_metrics(dict(list(node["metrics"].items())[:1])),
                ", ".join(trusted) if len(trusted) < 10 else f"{len(trusted)} peers",
                format_bytes(node["bytes_sent"]),
                node["detail"] or describe_waiting(node["waiting"]),
            ]
        )
    return columns(rows)
