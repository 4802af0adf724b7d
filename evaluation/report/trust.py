"""The report's view of who trusted whom: on the graph, as a matrix, and round by round with the logged reasons."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from ...topology.graph import Graph
from ...topology.layout import positions
from ..record import Record
from .axes import Axis, shortened
from .drawings import HALF, WIDE, Drawing, Folded, Mark, Name, Network, Plot, Section, Span, Strip, strip_plot

LEVELS = 5
KEY = [("t0", "0"), *((f"t{level}", f"≤ {level / LEVELS:g}") for level in range(1, LEVELS + 1))]
MAX_EDGES = 1000
MAX_NAMED = 100
MAX_LEVEL_NAMES = 12
LONGEST_NAME = 13
MAX_COLUMNS = 100
MAX_CELLS = 5000
"""In one figure, and in the single nodes' figures together. Past it, a column covers several rounds."""
MIN_COLUMNS = 10
LARGEST_NODE = 16


class Verdict(NamedTuple):
    round: int
    trust: float
    reason: str


Verdicts = Mapping[str, Mapping[str, Sequence[Verdict]]]
"""By judge and then by peer, in order of round."""


def _gather(record: Record, judged: bool) -> Verdicts:
    """Where the method logs no judgements, a model's weight against the heaviest peer's stands in for trust."""
    verdicts: dict[str, dict[str, list[Verdict]]] = {}
    for judge, log in record.logs.items():
        given = defaultdict(list)
        for round, event in log.rounds.items():
            if judge in record.faulty and event["leader"] is None:  # as a leader, a faulty node combines honestly
                continue
            if judged:
                for peer, judgement in event["judgements"].items():
                    if "trust" in judgement:
                        trust = min(1.0, max(0.0, judgement["trust"] or 0.0))
                        given[peer].append(Verdict(round, trust, str(judgement.get("reason", ""))))
            elif shares := {peer: share for peer, share in event["used"].items() if peer != judge and share}:
                heaviest = max(shares.values())
                for peer, share in shares.items():
                    given[peer].append(Verdict(round, share / heaviest, f"it has {share:.1%} of the mix"))
        if peers := {peer: given[peer] for peer in record.logs if peer in given and peer != judge}:
            verdicts[judge] = peers
    return verdicts


def _style(trust: float | None) -> str:
    return "unjudged" if trust is None else f"t{math.ceil(trust * LEVELS)}"


def _label(record: Record, name: str) -> str:
    return f"{shortened(name, 18)} (faulty)" if name in record.faulty else name


def _name_beside(name: str, at: tuple[float, float], outward: tuple[float, float], gap: float, crowded: bool) -> Name:
    """Above or below the node or, in a crowd, along the ray from the middle and never upside down."""
    (x, y), text, angle = at, shortened(name, LONGEST_NAME), math.atan2(-outward[1], outward[0])
    if not crowded:
        return Name(x, y + math.copysign(gap + 11, angle), text)
    style, turn = ("small leftward", angle + math.pi) if outward[0] < 0 else ("small rightward", angle)
    return Name(x + math.cos(angle) * (gap + 4), y + math.sin(angle) * (gap + 4), text, style, math.degrees(turn))


def _network(record: Record, verdicts: Verdicts, word: str) -> Network:
    config, last = record.config, max(1, record.last_round)
    latest = {(judge, peer): given[-1] for judge, peers in verdicts.items() for peer, given in peers.items()}
    if config.mode == "leader":
        graph = Graph.from_edges(record.logs, latest)
    else:
        graph = record.roster.graph(last, config.seed, config.gossip.redraw_every)
    count, edges = len(graph.names), graph.edges
    radius = min(LARGEST_NODE, max(2.0, 560 / count))
    inside = all(len(name) <= 2 for name in graph.names) and radius > 9
    longest = min(LONGEST_NAME, max(map(len, graph.names)))
    spots, margin = positions(graph), 22 if inside or count > MAX_NAMED else radius + max(24, 6 * longest)
    reach, top = min(HALF / 2 - margin, 70 + 11 * count), max(y for _, y in spots.values())
    places = {name: (HALF / 2 + x * reach, margin + (top - y) * reach) for name, (x, y) in spots.items()}
    halves = []
    for one, other in edges if len(edges) <= MAX_EDGES else ():
        middle = " ".join(f"{(a + b) / 2:.0f}" for a, b in zip(places[one], places[other], strict=True))
        for judge, peer in ((one, other), (other, one)):
            verdict = latest.get((judge, peer))
            tip = f"{judge} gives {peer} {verdict.trust:.2f}: {verdict.reason}" if verdict else ""
            path = f"M{places[peer][0]:.0f} {places[peer][1]:.0f}L{middle}"
            halves.append(Mark(path, _style(verdict.trust if verdict else None), tip))
    nodes, labels = [], []
    for name, (x, y) in places.items():
        got = [latest[judge, name].trust for judge in graph.neighbours[name] if (judge, name) in latest]
        tip = _label(record, name) + (f": mean {word} {fmean(got):.2f} from {len(got)} of its peers" if got else "")
        style = _style(fmean(got) if got else None)
        nodes.append((x, y, style + " outlined" * (name in record.faulty), tip))
        if inside:
            labels.append(Name(x, y, name, style))
        elif count <= MAX_NAMED:
            labels.append(_name_beside(name, (x, y), spots[name], radius, count > MAX_LEVEL_NAMES))
    title = f"The graph, by latest {word}" if verdicts else "The graph"
    title += f" (its {len(edges)} edges are too many to draw)" * (len(edges) > MAX_EDGES)
    key = [*KEY * bool(verdicts), *[("unjudged outlined", "faulty")] * bool(record.faulty)]
    halves.sort(key=lambda half: half.style != "unjudged")
    height, thickness = margin + max(y for _, y in places.values()), min(4.0, 16 / math.sqrt(len(edges) + 1) + 0.3)
    return Network(title, HALF, height, radius, thickness, halves, nodes, labels, key)


def _matrix(record: Record, verdicts: Verdicts, word: str) -> Plot:
    names = list(record.logs)
    column = {name: index for index, name in enumerate(names)}
    has_tips = sum(map(len, verdicts.values())) <= MAX_EDGES
    strips = []
    for judge, peers in verdicts.items():
        means = {peer: fmean(verdict.trust for verdict in given) for peer, given in peers.items()}
        spans = [
            Span(column[peer] - 0.48, column[peer] + 0.48, _style(mean), f"{judge} gives {peer} {mean:.2f}" * has_tips)
            for peer, mean in means.items()
        ]
        strips.append(Strip(judge, spans if has_tips else _joined(spans)))
    every = math.ceil(len(names) * (min(9, max(map(len, names))) + 1) / 60)
    ticks = {float(column[name]): shortened(name, max(9, 55 // len(names))) for name in names[::every]}
    axis, unit = Axis(-0.5, len(names) - 0.5, ticks), "each row gives, each column gets"
    return strip_plot(f"Mean {word} over the run", strips, axis, unit, KEY, height=500 if len(strips) > 14 else 640)


def _joined(spans: Sequence[Span]) -> list[Span]:
    """Cells that touch and look alike, as one."""
    joined: list[Span] = []
    for span in spans:
        if joined and joined[-1].style == span.style and span.start - joined[-1].stop < 0.5:
            span = span._replace(start=joined.pop().start)
        joined.append(span)
    return joined


def _commonest_reason(verdicts: Iterable[Verdict]) -> str:
    return Counter(verdict.reason for verdict in verdicts).most_common(1)[0][0]


def _strip(label: str, verdicts: Iterable[Verdict], stride: int, last: int) -> Strip:
    columns: dict[int, list[Verdict]] = defaultdict(list)
    for verdict in verdicts:
        columns[(verdict.round - 1) // stride].append(verdict)
    cells = [
        (column, _style(fmean(verdict.trust for verdict in found)), _commonest_reason(found))
        for column, found in sorted(columns.items())
    ]
    spans = []
    for (_, style, reason), group in groupby(enumerate(cells), lambda each: (each[1][0] - each[0], *each[1][1:])):
        alike = [column for _, (column, *_) in group]
        first, stop = alike[0] * stride + 1, min(last, (alike[-1] + 1) * stride)
        trust = fmean(verdict.trust for column in alike for verdict in columns[column])
        when = f"round {first}" if first == stop else f"rounds {first} to {stop}"
        spans.append(Span(first - 0.5, stop + 0.5, style, f"{when}: {trust:.2f}; {reason}"))
    return Strip(label, spans, cells[-1][2])


def _over_time(record: Record, title: str, rows: Mapping[str, Sequence[Verdict]], columns: int) -> Plot:
    last = record.last_round
    stride = math.ceil(last / min(MAX_COLUMNS, max(MIN_COLUMNS, columns)))
    strips = [_strip(_label(record, name), given, stride, last) for name, given in rows.items() if given]
    unit = "round" if stride == 1 else f"round, in means of {stride}"
    return strip_plot(title, strips, Axis.of_rounds(1, last), unit, width=WIDE, height=330)


def _by_judge(record: Record, verdicts: Verdicts) -> Folded:
    columns = MAX_CELLS // sum(map(len, verdicts.values()))
    plots, room = [], MAX_CELLS // min(MIN_COLUMNS, record.last_round)
    for judge, peers in verdicts.items():
        plots.append(_over_time(record, f"As node {judge} saw the others", peers, columns))
        if (room := room - len(peers)) < 0:
            break
    rest = f" (the first {len(plots)} of {len(verdicts)}; the rest are in events.jsonl)" * (len(plots) < len(verdicts))
    return Folded(f"Each node's own view{rest}", plots)


def trust_section(record: Record) -> Section:
    judged = _gather(record, judged=True)
    verdicts, word = (judged, "trust") if judged else (_gather(record, judged=False), "weight")
    drawings: list[Drawing] = [_network(record, verdicts, word)]
    if not verdicts:
        return Section("Trust", "No node has judged or used another's model.", drawings)
    got = {name: [each for peers in verdicts.values() for each in peers.get(name, ())] for name in record.logs}
    title = f"The mean {word} that each node got, and the latest reason most often given"
    drawings += [_matrix(record, verdicts, word), _over_time(record, title, got, MAX_CELLS // len(got))]
    note = f"The half of an edge that touches a node shows the {word} that it gets from the other end. "
    if not judged:
        note += "This method passes no judgement, so a model's weight is shown, as a share of the heaviest peer's. "
    return Section("Trust", note + "Point at anything for its reason.", [*drawings, _by_judge(record, verdicts)])
