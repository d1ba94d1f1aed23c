"""Every client's share of every round, and how suspect each one looks."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from fbftl_flwr.report.charts.chart import COLOURS, Chart, Readings, counting_axis, legend_above
from fbftl_flwr.report.timeline import attack_window
from fbftl_flwr.runtime.errors import merge_faults
from fbftl_flwr.store.result import BranchRound, Result, RoundLine, Suspicion
from fbftl_flwr.wire.suspicion import MOST_EVIDENCE

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TURNED_AWAY, FAULT, NO_UPDATE = "Turned away", "Fault", "No update"
# The same on a light and a dark page, since they are pixels of one image.
KEY = {
    "Honest": "#1d6fb9",
    "Attacker": "#c2410d",
    TURNED_AWAY: "#000001",
    FAULT: "#c026d3",
    NO_UPDATE: "#ffffff",
}
ROLE_COLOURS = {"honest": COLOURS["no_attackers"], "attacker": COLOURS["attacked"]}
PALEST = 0.2  # Any share shows, however small.
MOST_LABELS = 64


def client_charts(result: Result, rounds: Sequence[RoundLine]) -> list[Chart]:
    shares = [_shares(result, rounds)] if rounds else []
    return shares + ([_suspicion(result, result.suspicion)] if result.suspicion else [])


def _parts(branch: BranchRound) -> dict[int, float | str]:
    """Each client's share as a multiple of an equal one, or why it had none."""
    faults = merge_faults(branch.rejected, branch.failed, branch.missing)
    shares = {c: share * len(branch.shares) or TURNED_AWAY for c, share in branch.shares.items()}
    return {**dict.fromkeys(faults, FAULT), **shares}


@cache
def _plain(name: str) -> tuple[int, ...]:
    return tuple(bytes.fromhex(KEY[name][1:]))


def _colour(part: float | str, role: str) -> tuple[int, ...]:
    if isinstance(part, str):
        return _plain(part)
    strength = PALEST + (1 - PALEST) * min(1, part / 2)
    return tuple(round(255 - strength * (255 - value)) for value in _plain(role.capitalize()))


def _shares(result: Result, rounds: Sequence[RoundLine]) -> Chart:
    clients, columns = result.clients, [_parts(line.attacked) for line in rounds]
    parts = [[column.get(client.partition, NO_UPDATE) for column in columns] for client in clients]
    last, window = rounds[-1].round, attack_window(result)

    def draw(axes: "Axes") -> None:
        pixels = [[_colour(p, c.role) for p in row] for c, row in zip(clients, parts, strict=True)]
        extent = (0.5, last + 0.5, len(clients) - 0.5, -0.5)
        axes.imshow(np.array(pixels, np.uint8), extent=extent, aspect="auto", interpolation="none")
        for name, colour in KEY.items():
            axes.fill([], [], facecolor=colour, edgecolor=COLOURS["soft"], lw=0.5, label=name)
        if window:
            edges = [window.start - 0.5, window.stop - 0.5]
            bar: dict[str, Any] = {
                "color": COLOURS["ink"],
                "lw": 2.5,
                "solid_capstyle": "butt",
                "clip_on": False,
            }
            above = [1 + 3 / (height - 60)] * 2
            axes.plot(edges, above, transform=axes.get_xaxis_transform(), label="Attack", **bar)
        rows = range(0, len(clients), -(-len(clients) // MOST_LABELS))
        axes.set_yticks(rows, [str(clients[row].partition) for row in rows], fontsize=6)
        axes.set(ylabel="Client", ylim=extent[2:])
        counting_axis(axes, "Round", 1, last)
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0.6)

    cells = [
        [part if isinstance(part, str) else f"{part:.3g} times an equal share" for part in row]
        for row in parts
    ]
    readings = Readings(
        [f"Round {line.round}" for line in rounds],
        [f"Client {client.partition}, {client.role}" for client in clients],
        cells,
    )
    caption = "Stronger colour is more weight in that round's step, up to twice an equal share."
    height = 60 + max(115, 6.5 * min(len(clients), MOST_LABELS), len(clients))
    return Chart("Clients' shares by round", caption, draw, readings, height, top=32)


def _suspicion(result: Result, suspicion: Suspicion) -> Chart:
    scores, roles = suspicion.scores, {client.partition: client.role for client in result.clients}
    numbers = range(min(scores), max(scores) + 1)

    def draw(axes: "Axes") -> None:
        width = min(10, 150 / len(numbers))
        for role, colour in ROLE_COLOURS.items():
            if own := [client for client in scores if roles.get(client) == role]:
                tops = [scores[client] for client in own]
                axes.vlines(own, 0, tops, colors=colour, lw=width)
                axes.fill([], [], color=colour, label=role.capitalize())
        axes.axhline(suspicion.threshold, color=COLOURS["ink"], ls="dashed", lw=1, label="Suspect")
        axes.set(ylabel="Suspicion score", ylim=(0, MOST_EVIDENCE), yticks=range(0, 7, 2))
        counting_axis(axes, "Client", numbers[0], numbers[-1])
        legend_above(axes, 3)

    cells = [
        f"Score {scores[n]:.2f}{', a suspect' * (n in suspicion.suspects)}"
        if n in scores
        else "No score"
        for n in numbers
    ]
    columns = [f"Client {number}, {roles.get(number, 'absent')}" for number in numbers]
    caption = (
        "How far each client's updates stood out, at the end of the attack. A high score is "
        "evidence, not proof, and a low one clears nobody."
    )
    return Chart("Suspicion by client", caption, draw, Readings(columns, [""], [cells]), top=28)
