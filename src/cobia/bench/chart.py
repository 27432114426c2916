"""The ratios as a chart that is small enough for a README: a row a family of ops, and a dot a case."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import Any

from cobia.bench.report import Report, rows

_FASTER, _SLOWER, _TEXT, _RULE = "#2a7f62", "#c0563b", "#24292f", "#e3e6ea"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.color": _TEXT,
    "svg.fonttype": "none",  # Text as text, not as outlines.
    "svg.hashsalt": "cobia",  # The same figures then give the same file.
}


def _groups(report: Report) -> dict[str, list[float]]:
    others = (row for result in report.results if result.kind not in ("op", "zoo") for row in rows(result))
    families = {name: ratios for name, ratios in report.op_ratios.items() if name != "all ops"}
    ranked = sorted(families.items(), key=lambda family: -statistics.geometric_mean(family[1]))
    return dict(ranked) | {row.name: [row.ratio] for row in others if row.ratio}


def draw(report: Report, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    groups = _groups(report)
    with rc_context(_STYLE):
        figure = Figure(figsize=(7, 0.9 + 0.2 * max(len(groups), 2)), layout="constrained")
        axes = figure.subplots()
        _draw_axes(axes, groups)
        for row, ratios in enumerate(groups.values()):
            colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios]
            axes.scatter(ratios, [row] * len(ratios), 30, colours, alpha=0.75, linewidths=0, zorder=3)
            mean = f"{statistics.geometric_mean(ratios):.2f}x"
            axes.text(1.09, row, mean, transform=axes.get_yaxis_transform(), ha="right", va="center")
        where = report.versions.get("GPU", "the CPU")
        axes.set_title(f"PyTorch's time over cobia's, on {where}", loc="left", fontsize=10, weight="bold")
        axes.set_xlabel("A dot is a case; on the right, the geometric mean. Above 1x, cobia is faster.")
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)


def _draw_axes(axes: Any, groups: dict[str, list[float]]) -> None:
    """The scale is logarithmic, so that half as fast is as far from a tie as twice as fast."""
    ratios = [1.0, *(ratio for group in groups.values() for ratio in group)]
    low, high = min(ratios) / 1.3, max(2.0, *ratios) * 1.15
    ticks = [2.0**power for power in range(-12, 13) if low <= 2.0**power <= high]
    axes.set_xscale("log")
    axes.set(xlim=(low, high), ylim=(max(len(groups), 1) - 0.4, -0.6))
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(groups)), list(groups))
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(color=_RULE)
    axes.axvline(1, color=_TEXT, linewidth=0.8)
