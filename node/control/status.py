"""How each node of a run is: from its own report where it answers, and otherwise from its files."""

from typing import Any

from ...protocol.messages import Report
from ...protocol.peers import FINISHED
from ...text import columns, printable
from ...topology.graph import quoted
from ...topology.roster import Member, Roster
from ..daemon.addresses import Address, address_of
from ..daemon.answers import Answers, Silence, reports_in
from ..deploy import by_hand
from ..storage.history import History
from ..storage.run_folder import RunFolder
from .commands import query
from .progress import describe_waiting, format_metrics

NodeStatus = dict[str, Any]

MAY_DIFFER = ("running", "failed", "unreachable")
"""A node that all refuse soon gives up, but its peers still know why."""
NOT_ASKED = Silence("unreachable", "only the operator can ask it")


def _from_report(name: str, state: dict[str, Any], roster: Roster, rounds: int) -> NodeStatus:
    status = {key: value for key, value in state.items() if key not in ("name", "run", "used", "links", "budget")}
    status |= {"state": "running", "trusted": [peer for peer in state["used"] if peer != name], "detail": ""}
    if (state["run"], state["name"]) != (roster.run, name):
        return status | {"state": "another run", "detail": f"node {state['name']} of run {state['run']} listens there"}
    return status | ({"state": "finished"} if state["round"] >= rounds else {})


def _from_files(
    run: RunFolder, member: Member, history: History, silence: Silence, rounds: int, running: bool | None
) -> NodeStatus:
    """`running` is what the node's machine says, if it can be asked."""
    address = address_of(run, member)
    state, detail = silence.kind, silence.detail + (f" ({address})" if address else "")
    if running is False or (running is None and silence.kind == "unreachable" and history.exit):
        if silence.kind == "unreachable" or member.address is None:
            state, detail = history.state(False, rounds), (history.exit or {}).get("reason", "").rpartition("\n")[2]
    elif running and silence is NOT_ASKED:
        state, detail = "running", ""
    elif silence is NOT_ASKED:
        state, detail = history.state(False, rounds), silence.detail
    elif running and silence.kind == "unreachable":
        if address is None or Address.parse(address).is_loopback:
            state, detail = "starting", ""
        else:
            detail = f"it runs, but {address} cannot be reached from here: it is still starting, or there is a firewall"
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


def _mark_unknown(
    node: NodeStatus, name: str, reports: dict[str, Report], clues: list[str | None], rounds: int
) -> None:
    """Silence says nothing of a node whose log is elsewhere, as it exits once it has finished. Its peers may know."""
    node["round"] = node["round"] or None
    if witnesses := [peer for peer, report in reports.items() if report.state["absent"].get(name) == FINISHED]:
        node |= {"state": "finished", "round": rounds, "detail": f"as it told node {quoted(witnesses[0])}"}
    elif not any(name in report.state["absent"] or name in report.state["waiting"] for report in reports.values()):
        node |= {"state": by_hand.UNKNOWN, "detail": "; ".join(filter(None, [*clues, node["detail"]]))}


def _mark_mismatches(nodes: dict[str, NodeStatus], reports: dict[str, Report]) -> None:
    """Refusal is mutual, so the odd one out is the node that more peers refuse than its accuser is refused by."""
    refusals: dict[str, dict[str, str]] = {name: {} for name in nodes}
    for accuser, report in reports.items():
        for name, reason in report.state["absent"].items():
            if reason.startswith("refused: ") and name in nodes:
                refusals[name][accuser] = reason.removeprefix("refused: ")
    for name, accusers in refusals.items():
        for accuser, reason in accusers.items():
            if len(accusers) >= len(refusals[accuser]) and nodes[name]["state"] in MAY_DIFFER:
                kind = "different model" if reason.startswith("tensor ") else "different settings"
                nodes[name] |= {"state": "another run" if "another run" in reason else kind}
                nodes[name]["detail"] = f"as node {accuser} sees it, {reason}"


def _ask_machines(run: RunFolder, roster: Roster, names: list[str]) -> dict[str, bool]:
    """Whether each of these has a daemon, where that can be found out."""
    if roster.is_over_ssh and names:
        from ..deploy.ssh.remote import look

        return look(run, [roster.member(name) for name in names])
    held = {name: run.node(name).pid() is not None for name in names}
    return {name: is_held for name, is_held in held.items() if is_held or roster.is_local}


def _ask_nodes(run: RunFolder, roster: Roster) -> Answers:
    if roster.is_by_hand and not run.operator_key_file.exists():  # a site's folder
        return dict.fromkeys(roster.names, NOT_ASKED)
    return query(run, roster.members)


def run_status(run: RunFolder) -> dict[str, Any]:
    """Each node's state. A `round` is None where it is not known, and `advice` then says how to find out."""
    roster = run.roster().roster
    answers = _ask_nodes(run, roster)
    reports, silent = reports_in(answers), [name for name, answer in answers.items() if isinstance(answer, Silence)]
    running = _ask_machines(run, roster, silent)
    histories = {name: run.node(name).history() for name in silent}
    rounds = by_hand.total_of(run, roster, histories.values())
    sightings, nodes = by_hand.sightings(histories, rounds), {}
    for member in roster.members:
        if isinstance(answer := answers[name := member.name], Report):
            nodes[name] = _from_report(name, answer.state, roster, rounds)
            continue
        nodes[name] = _from_files(run, member, histories[name], answer, rounds, running.get(name))
        if answer.kind == "unreachable" and by_hand.is_unknown(run, roster, name, histories[name]):
            ending = f"its log here {by_hand.breaking_off(histories[name])}" if histories[name].start else None
            _mark_unknown(nodes[name], name, reports, [ending, sightings.get(name)], rounds)
    _mark_mismatches(nodes, reports)
    unknown = [name for name, node in nodes.items() if node["state"] == by_hand.UNKNOWN]
    advice = by_hand.advice(run, unknown) if unknown else None
    return {"rounds": rounds, "topology": roster.eras[-1].source, "nodes": nodes, "advice": advice}


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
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
                f"{'?' if node['round'] is None else node['round']}/{status['rounds']}",
                node["role"] or "",
                format_metrics(dict(list(node["metrics"].items())[:1])),
                ", ".join(trusted) if len(trusted) < 10 else f"{len(trusted)} peers",
                "" if node["round"] is None else format_bytes(node["bytes_sent"]),
                node["detail"] or describe_waiting(node["waiting"]),
            ]
        )
    return columns(rows) + (f"\n{printable(status['advice'])}" if status["advice"] else "")
