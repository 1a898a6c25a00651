"""A sweep's picture: a panel for each env and one for all, with each algorithm's IQM, interval and seeds."""

import math
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from zoo.evaluation.plot import METRICS, STYLE, line_style, literal_text
from zoo.files import atomic
from zoo.recipes.algorithms import ALGORITHMS


def draw_summary(summary: dict[str, Any], out: Path) -> None:
    results = [result for result in summary["results"] if result["scores"]]
    algorithms = list(dict.fromkeys(result["algorithm"] for result in results))
    envs = dict.fromkeys(result["env"] for result in results)
    panels = [(env, METRICS["reward"], [result for result in results if result["env"] == env]) for env in envs]
    if summary["aggregate"]:
        panels.append(("All envs", "Return, from worst run (0) to best (1)", summary["aggregate"]))
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    size = (5.2 if len(panels) == 1 else 3.6 * columns), rows * (1.0 + 0.36 * len(algorithms)) + 0.25
    with mpl.rc_context(STYLE), atomic(out) as partial:
        figure = Figure(figsize=size, layout="constrained")
        for place, (title, label, estimates) in enumerate(panels):
            axes = figure.add_subplot(rows, columns, place + 1, title=literal_text(title), xlabel=label)
            _draw_panel(axes, estimates, algorithms)
        legend = f"Line: interquartile mean. Band: {summary['confidence']:.0%} bootstrap interval. Dots: seeds."
        figure.supxlabel(legend, fontsize=8, color="#555555")
        figure.savefig(partial)


def _draw_panel(axes: Axes, estimates: list[dict[str, Any]], algorithms: list[str]) -> None:
    for estimate in estimates:
        row = algorithms.index(estimate["algorithm"])
        colour = line_style(row)["color"]
        if estimate["ci_low"] is not None:
            span = estimate["ci_low"], estimate["ci_high"]
            axes.fill_between(span, row - 0.28, row + 0.28, color=colour, alpha=0.25, linewidth=0)
        axes.vlines(estimate["iqm"], row - 0.28, row + 0.28, color=colour, linewidth=2.2)
        seeds = estimate.get("scores", [])
        axes.scatter(seeds, [row] * len(seeds), s=12, color=colour, alpha=0.7, linewidths=0)
    axes.set_yticks(range(len(algorithms)), [ALGORITHMS[name].class_name for name in algorithms])
    axes.set_ylim(len(algorithms) - 0.45, -0.55)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", visible=False)
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]))
