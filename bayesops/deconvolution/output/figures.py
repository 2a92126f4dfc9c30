"""What all figures share: labels, colours, the grid of panels, and their files."""

import textwrap
from collections.abc import Iterable
from io import BytesIO
from math import ceil
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from bayesops.deconvolution.output.fonts import drawable

WIDTH = 9.0  # inches: that of the report's page
FORMATS = ("png", "svg", "pdf")
LINE_HEIGHT = 0.19  # inches
_LINE = 30  # letters; longer lines would squeeze the panels
TITLE_LINE = 18  # letters, above one of several panels in a row
_OKABE_ITO = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#555555")
# Beyond those, dark and light take turns, so that neighbours in a stack differ.
_MANY = [to_hex(c) for c in (*mpl.colormaps["tab20"].colors, *mpl.colormaps["tab20b"].colors[::2])]
# Text stays text that a drawing program can edit, and the same result gives the same bytes.
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "bayesops", "pdf.fonttype": 42}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def one_line(label: object) -> str:
    """Users' names are shown as they are, not read as mathematics."""
    return drawable(str(label)).replace("$", r"\$")


def text(label: object, width: int = _LINE) -> str:
    """A long name takes several lines. Two names may differ anywhere, so none is cut."""
    name = str(label)
    return "\n".join(map(one_line, textwrap.wrap(name, width) if len(name) > width else [name]))


def lines_of(labels: Iterable[str]) -> int:
    """Of the tallest label."""
    return max((label.count("\n") + 1 for label in labels), default=1)


def colour(position: int, count: int = 1) -> str:
    """One of `count` different colours, up to 30."""
    palette = _OKABE_ITO if count <= len(_OKABE_ITO) else _MANY
    return palette[position % len(palette)]


def panels(
    figure: Figure, count: int, height: float, across: int = 4, sharey: bool = False
) -> list[Axes]:
    """In rows of nearly equal length."""
    rows = ceil(count / across)
    columns = ceil(count / rows)
    figure.set_layout_engine("constrained")
    figure.set_size_inches(WIDTH if count > 1 else WIDTH / 2, height * rows)
    grid = list(figure.subplots(rows, columns, squeeze=False, sharey=sharey).ravel())
    for spare in grid[count:]:
        spare.remove()
    for panel in grid[:count]:
        panel.spines[["top", "right"]].set_visible(False)
    return grid[:count]


def rendered(figure: Figure, formats: Iterable[str] = ("png",)) -> dict[str, bytes]:
    """Without pyplot, so that no window opens."""
    images = {}
    with mpl.rc_context(_SETTINGS):
        for kind in formats:
            image = BytesIO()
            dpi = 130 if kind == "png" else 300  # of the parts that are too many to draw as vectors
            figure.savefig(image, format=kind, dpi=dpi, metadata=_UNDATED.get(kind))
            figure.set_layout_engine("none")  # the first layout serves all formats
            images[kind] = image.getvalue()
    return images


def write(figure: Figure, folder: Path, name: str) -> bytes:
    """Write it in every format. Returns the PNG, for the report."""
    images = rendered(figure, FORMATS)
    for kind, image in images.items():
        (folder / f"{name}.{kind}").write_bytes(image)
    return images["png"]
