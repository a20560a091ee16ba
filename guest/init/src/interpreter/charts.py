"""Reads a drawn matplotlib figure back into data, in the shape that E2B's clients parse."""

import importlib
import math
import re
from typing import Any, Dict, List, Optional, Set

Chart = Dict[str, Any]

MOST_POINTS = 500_000
UNIT = re.compile(r"\s\(([^()]+)\)\s*$|\[([^\[\]]+)\]\s*$")


class Scale:
    """Turns places on an axis back into the dates, names or numbers that were plotted."""

    def __init__(self, axis: Any) -> None:
        self.axis = axis
        self.name: str = axis.get_scale()
        self.categories: Dict[float, str] = {}
        # Since matplotlib 3.10, the attribute is deprecated.
        is_new = hasattr(axis, "get_converter")
        self.converter = kinds(axis.get_converter() if is_new else axis.converter)
        if "StrCategoryConverter" in self.converter:
            self.name = "categorical"
            self.categories = {n: name for name, n in axis.units._mapping.items()}
        elif any("DateConverter" in kind for kind in self.converter):
            self.name = "datetime"

    def value(self, place: float) -> Any:
        if self.name != "datetime":
            return self.categories.get(place, float(place))
        # pandas plots a regular series by the count of its periods.
        if "PeriodConverter" in self.converter:
            pandas = importlib.import_module("pandas")
            period = pandas.Period(ordinal=int(place), freq=self.axis.axes.freq)
            return period.to_timestamp().isoformat()
        date = importlib.import_module("matplotlib.dates").num2date(place)
        return date.replace(tzinfo=None).isoformat()

    def tick_labels(self) -> List[str]:
        return [label.get_text() for label in self.axis.get_majorticklabels()]


class Labels:
    """Names a bar or a box by the nearest tick, unless the ticks are only a ruler."""

    def __init__(self, axis: Any) -> None:
        self.scale = Scale(axis)
        self.ticks: Dict[float, str] = {}
        if kinds(axis.get_major_locator()) & {"FixedLocator", "StrCategoryLocator"}:
            self.ticks = dict(zip(axis.get_majorticklocs(), self.scale.tick_labels()))

    def at(self, place: float) -> str:
        nearest = min(self.ticks, key=lambda tick: abs(tick - place), default=math.inf)
        if abs(nearest - place) <= 0.5 and self.ticks[nearest]:
            return self.ticks[nearest]
        value = self.scale.value(place)
        return value if isinstance(value, str) else f"{value:.12g}"


def kinds(thing: Any) -> Set[str]:
    return {kind.__name__ for kind in type(thing).__mro__}


def those(things: Any, kind: str) -> List[Any]:
    return [thing for thing in things if kind in kinds(thing)]


def extract(figure: Any) -> Chart:
    shown = [axes for axes in figure.axes if axes.get_visible()]
    charts = [chart(axes) for axes in shown if axes.get_label() != "<colorbar>"]
    title = figure._suptitle.get_text() if figure._suptitle else None
    if len(charts) == 1:
        return {**charts[0], "title": charts[0]["title"] or title}
    kind = "superchart" if charts else "unknown"
    return {"type": kind, "title": title, "elements": charts}


def chart(axes: Any) -> Chart:
    titles = [axes.get_title(side) for side in ("center", "left", "right")]
    found = None
    if axes.name == "rectilinear":
        found = pie(axes) or boxes(axes) or bars(axes) or points(axes)
    return {
        "title": next(filter(None, titles), None),
        **(found or {"type": "unknown", "elements": []}),
    }


def captions(axes: Any) -> Chart:
    return {
        "x_label": axes.get_xlabel() or None,
        "y_label": axes.get_ylabel() or None,
        "x_unit": unit(axes.get_xlabel()),
        "y_unit": unit(axes.get_ylabel()),
    }


def unit(label: str) -> Optional[str]:
    match = UNIT.search(label)
    return (match.group(1) or match.group(2)) if match else None


def given_label(artist: Any) -> Optional[str]:
    """Those that matplotlib makes up begin with an underscore."""
    label = artist.get_label()
    return None if not label or label.startswith("_") else str(label)


def pie(axes: Any) -> Optional[Chart]:
    slices = [
        {
            "label": wedge.get_label(),
            # Shares may have been worked out in single precision.
            "angle": round(abs(float(wedge.theta2 - wedge.theta1)), 4),
            "radius": float(wedge.r),
        }
        for wedge in those(axes.patches, "Wedge")
    ]
    return {"type": "pie", "elements": slices} if slices else None


def boxes(axes: Any) -> Optional[Chart]:
    found = [box(axes, line) for line in axes.lines if hasattr(line, "coppice_box")]
    if not found:
        return None
    return {"type": "box_and_whisker", **captions(axes), "elements": found}


def box(axes: Any, median: Any) -> Chart:
    numbers = median.coppice_box
    xs, ys = median.get_xydata().T
    is_upright = xs[0] != xs[-1]
    labels = Labels(axes.xaxis if is_upright else axes.yaxis)
    return {
        "label": labels.at((xs if is_upright else ys).mean()),
        "min": float(numbers["whislo"]),
        "first_quartile": float(numbers["q1"]),
        "median": float(numbers["med"]),
        "third_quartile": float(numbers["q3"]),
        "max": float(numbers["whishi"]),
        "outliers": [float(flier) for flier in numbers.get("fliers", ())],
    }


def bars(axes: Any) -> Optional[Chart]:
    groups = [group for group in those(axes.containers, "BarContainer") if len(group)]
    found = [bar for n, group in enumerate(groups) for bar in bars_of(axes, group, n)]
    return {"type": "bar", **captions(axes), "elements": found} if found else None


def bars_of(axes: Any, group: Any, number: int) -> List[Chart]:
    # A histogram's label is on its first bar.
    name = given_label(group) or given_label(group[0]) or f"Group {number}"
    if getattr(group, "orientation", None) == "horizontal":
        labels = Labels(axes.yaxis)
        sizes = [(bar.get_y() + bar.get_height() / 2, bar.get_width()) for bar in group]
    else:
        labels = Labels(axes.xaxis)
        sizes = [(bar.get_x() + bar.get_width() / 2, bar.get_height()) for bar in group]
    return [
        {"label": labels.at(place), "group": name, "value": float(size)}
        for place, size in sizes
    ]


def points(axes: Any) -> Optional[Chart]:
    # A rule across the plot, as `axhline` draws, is not in the data's coordinates.
    lines = [line for line in axes.lines if line.get_transform() == axes.transData]
    dots = those(axes.collections, "PathCollection")
    series = [(line, line.get_xydata()) for line in lines]
    series += [(group, group.get_offsets()) for group in dots]
    series = [(artist, places) for artist, places in series if len(places)]
    if not series:
        return None
    if sum(len(places) for _, places in series) > MOST_POINTS:
        raise ValueError("too many points")
    x = Scale(axes.xaxis)
    y = Scale(axes.yaxis)
    is_joined = not dots and any(line.get_linestyle() != "None" for line in lines)
    elements = [
        {"label": given_label(artist) or f"Series {n}", "points": values(places, x, y)}
        for n, (artist, places) in enumerate(series)
    ]
    return {
        "type": "line" if is_joined else "scatter",
        **captions(axes),
        **ticks("x", x),
        **ticks("y", y),
        "elements": elements,
    }


def values(places: Any, x: Scale, y: Scale) -> List[List[Any]]:
    """Without the gaps, which are NaN or masked."""
    return [
        [x.value(across), y.value(up)]
        for across, up in places.tolist()
        if all(place is not None and math.isfinite(place) for place in (across, up))
    ]


def ticks(name: str, scale: Scale) -> Chart:
    return {
        f"{name}_scale": scale.name,
        f"{name}_ticks": [scale.value(tick) for tick in scale.axis.get_majorticklocs()],
        f"{name}_tick_labels": scale.tick_labels(),
    }
