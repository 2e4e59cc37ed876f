"""Charts as SVG data URLs. In an <img>, nothing in them can run or fetch."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

from catalog.report.measures import Scale
from loaders.arrays.columns import Array

CHOSEN, CORPUS = "#2563c9", "#c3cad5"
SERIES = (CHOSEN, "#f0a030", "#2a9d8f", "#d1495b", "#8d6cc4", "#7cc0ea", "#8a6a4a")

_WIDTH = 3.7  # Inches. A card is about as wide on a phone as on a desktop.
_LABEL_LETTERS = 16
_INK = "#556070"
_AMOUNT = LinearSegmentedColormap.from_list("amount", ["#f3f7fd", "#6fa0e6", "#12356f"])
_RATIO = LinearSegmentedColormap.from_list("ratio", ["#c2410c", "#f1f2f4", "#12356f"])
_STYLE: dict[str, Any] = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "shardcat",
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "font.size": 9,
    "axes.edgecolor": CORPUS,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(("axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("xtick.color", "ytick.color"), CORPUS),
}


def short(number: float) -> str:
    """2,500,000 as 2.5M."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size * 0.9995:
            return f"{number / size:.3g}{letter}"
    return f"{number:.3g}"


def histogram(scale: Scale, shares: Sequence[Array]) -> str:
    """The first series in colour, over the second in grey if there is one."""
    with _axes(2.1) as axes:
        axes.stairs(shares[-1], scale.edges, fill=True, color=CORPUS if shares[1:] else CHOSEN)
        if shares[1:]:
            axes.stairs(shares[0], scale.edges, color=CHOSEN, linewidth=1.6)
        if scale.log:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(ticker.NullLocator())
        else:
            axes.locator_params(axis="x", nbins=5)
        if scale.log or np.ptp(scale.edges) > 5000:
            axes.xaxis.set_major_formatter(lambda value, _: short(value))
        axes.margins(x=0)
        axes.locator_params(axis="y", nbins=4)
        axes.yaxis.set_major_formatter(_percent)
        return _url(axes)


def stacked(shares: Array, colours: Sequence[str]) -> str:
    """Shares that sum to 1, from the first row of a manifest to its last."""
    with _axes(2.1) as axes:
        edges = np.linspace(0, 1, shares.shape[1] + 1)
        closed = np.column_stack([shares, shares[:, -1]])
        axes.stackplot(edges, closed, colors=colours, step="post", linewidth=0)
        axes.set(xlim=(0, 1), ylim=(0, 1), yticks=[0, 0.5, 1])
        axes.set_xticks([0, 0.5, 1], ["first row", "middle", "last row"])
        axes.yaxis.set_major_formatter(_percent)
        return _url(axes)


def heat_map(
    cells: Array, names: Sequence[str], labels: Sequence[Sequence[str]], most: float | None
) -> str:
    """Amounts up to `most`, or without that, ratios around 1. NaN is left blank."""
    across = sum(len(_label(text)) + 1 for text in labels[1]) <= 64
    with _axes(min(4.2, 2.0 + 0.25 * len(cells)) + (0 if across else 0.6)) as axes:
        colours = _RATIO if most is None else _AMOUNT
        mesh = axes.pcolormesh(cells, cmap=colours, vmin=0, vmax=most or 2, ec="white", lw=0.4)
        for axis, name, texts in zip((axes.yaxis, axes.xaxis), names, labels, strict=True):
            axis.set_ticks(np.arange(len(texts)) + 0.5, list(map(_label, texts)))
            axis.set_tick_params(length=0, labelsize=9 if len(texts) < 9 else 6.5)
            axis.set_label_text(_label(name))
        axes.tick_params(axis="x", labelrotation=0 if across else 90)
        axes.invert_yaxis()
        axes.spines[:].set_visible(False)
        key = axes.figure.colorbar(mesh, ax=axes, location="top", shrink=0.85, aspect=30, pad=0.03)
        key.ax.spines[:].set_visible(False)
        if most is None:
            key.set_ticks([0, 1, 2], labels=["none", "as wanted", "≥ double"])
        else:
            key.locator = ticker.MaxNLocator(4)
            key.formatter = ticker.FuncFormatter(lambda value, _: short(value))
        return _url(axes)


@contextmanager
def _axes(height: float) -> Iterator[Axes]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser draws the text, with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield Figure((_WIDTH, height), layout="constrained").subplots()


def _url(axes: Axes) -> str:
    figure, svg = axes.figure, io.BytesIO()
    assert isinstance(figure, Figure)
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _label(text: str) -> str:
    """Short, and without the control characters that XML forbids."""
    cut = text if len(text) <= _LABEL_LETTERS else text[: _LABEL_LETTERS - 1] + "…"
    return "".join(letter if letter.isprintable() else " " for letter in cut)


def _percent(share: float, _: object) -> str:
    return f"{100 * share:.3g}%"
