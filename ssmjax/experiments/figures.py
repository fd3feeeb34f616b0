"""Figures for a paper: a line for each group's mean, in a band of one standard deviation over its seeds."""

import importlib.util
import io
import itertools
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ssmjax.errors import UserError

_FORMATS = (".png", ".pdf", ".svg")
# Okabe and Ito's colours, which most colour-blind readers can tell apart. Markers do that in grey print.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS, _DASHES = "osD^vPX*", ("-", "--", "-.", ":")
_MOST_MARKED = 24  # points of a line
_STYLE = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "svg.fonttype": "none",
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
}


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray  # masked where this seed has no value


@dataclass
class Panel:
    x_label: str
    y_label: str
    groups: dict[str, list[Curve]]  # a curve for each seed
    title: str = ""
    levels: dict[str, float] = field(default_factory=dict)  # horizontal lines
    trained: tuple[int, ...] = ()  # lengths. With these, x doubles from tick to tick
    y_limits: tuple[float | None, float | None] = (None, None)
    x_doubles: bool = False  # as with `trained`, but with no line


def check(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise UserError(f"{path} is not a figure's name. Give --plot one that ends in {', '.join(_FORMATS)}.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("Figures need matplotlib. Install ssmjax with its [plot] extra.")


def band(curves: list[Curve]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """x, the mean and the spread. Seeds whose points are the same steps at other times meet at the mean time."""
    if len({len(curve.x) for curve in curves}) == 1:
        x, heights = np.mean([curve.x for curve in curves], 0), np.ma.array([curve.y for curve in curves])
    else:
        x = min(curves, key=lambda curve: curve.x[-1]).x
        heights = np.ma.array([np.interp(x, *curve) for curve in curves])
    return x, heights.mean(0).filled(np.nan), heights.std(0, ddof=min(1, len(curves) - 1)).filled(0)


def draw(panels: list[Panel], suffix: str) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure  # not pyplot, which would disturb the caller's own figures

    names = list(dict.fromkeys(name for panel in panels for name in panel.groups))
    styles = {
        name: {"color": colour, "marker": marker, "linestyle": _DASHES[place // len(_COLOURS) % len(_DASHES)]}
        for place, (name, colour, marker) in enumerate(zip(names, itertools.cycle(_COLOURS), itertools.cycle(_MARKERS)))
    }
    columns = min(3, len(panels))
    rows, content = math.ceil(len(panels) / columns), io.BytesIO()
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((1.6 + 2.9 * columns, 0.4 + 2.6 * rows), layout="constrained")
        lines: dict[str, Any] = {}
        for number, panel in enumerate(panels, 1):
            lines |= _draw_panel(figure.add_subplot(rows, columns, number), panel, styles)
        order = sorted(lines, key=lambda name: name not in styles)
        figure.legend([lines[name] for name in order], order, loc="center left", bbox_to_anchor=(1, 0.55))
        figure.savefig(content, format=suffix[1:].lower(), dpi=200, bbox_inches="tight")
    return content.getvalue()


def _draw_panel(axes: Any, panel: Panel, styles: dict[str, dict[str, str]]) -> dict[str, Any]:
    from matplotlib import ticker

    lines = {}
    for name, curves in panel.groups.items():
        x, mean, spread = band(curves)
        style = styles[name] | ({} if len(x) <= _MOST_MARKED else {"marker": ""})
        (lines[name],) = axes.plot(x, mean, linewidth=1.3, markersize=3.5, **style)
        axes.fill_between(x, mean - spread, mean + spread, color=style["color"], alpha=0.18, linewidth=0)
    for name, level in panel.levels.items():
        lines[name] = axes.axhline(level, color="0.35", linestyle="--", linewidth=0.9, zorder=1.5)
    for length in panel.trained:
        lines["trained length"] = axes.axvline(length, color="0.35", linestyle=":", linewidth=0.9, zorder=1.5)
    if panel.trained or panel.x_doubles:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    else:
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep="") if axes.get_xlim()[1] > 1e4 else "{x:g}")
    axes.set(xlabel=panel.x_label, ylabel=panel.y_label, title=panel.title, ylim=panel.y_limits)
    return lines
