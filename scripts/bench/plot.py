"""FILE: draws the speed-ups that arrive as JSON on stdin. Runs in the zoo's environment, for matplotlib."""

import json
import statistics
import sys

import matplotlib.pyplot as plt
from matplotlib.ticker import NullLocator

TITLES = {
    "unseen": "Zoo, unseen half",
    "working": "Zoo, working half",
    "recent": "Recent networks",
    "convolutional": "The first nine",
}
STYLES = (
    {"color": "#1f6feb", "marker": "o", "zorder": 3},
    {"color": "#d97706", "marker": "x"},
    {"color": "#8c8c8c", "marker": "+"},
)
TICKS = 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 6, 8

# By group, model and tool. A tool that failed has None.
Speedups = dict[str, dict[str, dict[str, float | None]]]


def draw(speedups: Speedups, path: str) -> None:
    groups = sorted(speedups, key=lambda group: [*TITLES, group].index(group))
    widths = [len(speedups[group]) + 2 for group in groups]
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "onnxopt"})
    figure, (panels,) = plt.subplots(
        ncols=len(groups),
        sharey=True,
        squeeze=False,
        width_ratios=widths,
        figsize=(11, 4),
        layout="constrained",
    )
    panels[0].set_yscale("log")
    panels[0].set_yticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    panels[0].yaxis.set_minor_locator(NullLocator())
    panels[0].set_ylabel("speed over the original in ONNX Runtime")
    for panel, group in zip(panels, groups, strict=True):
        _draw_group(panel, TITLES.get(group, group), speedups[group])
    values = [
        1,
        *(value for panel in panels for dots in panel.collections for _, value in dots.get_offsets()),
    ]
    panels[0].set_ylim(min(values) / 1.1, max(values) * 1.1)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=150, metadata={"Date": None} if path.endswith(".svg") else None)


def _draw_group(panel: plt.Axes, title: str, models: dict[str, dict[str, float | None]]) -> None:
    """The models in the order of the first tool's speed-up, and a line at each tool's geometric mean."""
    tools = list(next(iter(models.values())))
    names = sorted(models, key=lambda name: -(models[name][tools[0]] or 0))
    means = []
    for tool, style in zip(tools, STYLES, strict=False):
        if dots := {place: value for place, name in enumerate(names) if (value := models[name][tool])}:
            panel.scatter(list(dots), list(dots.values()), s=18, label=tool, **style)
            means.append(statistics.geometric_mean(dots.values()))
            panel.axhline(means[-1], color=style["color"], linewidth=0.8, linestyle="--")
    panel.axhline(1, color="black", linewidth=0.8)
    panel.set_xticks(range(len(names)), names, rotation=90)
    panel.set_xlim(-1, len(names))
    panel.set_title(f"{title}\n{' / '.join(f'{mean:.2f}x' for mean in means)}", fontsize=9)
    panel.set_axisbelow(True)
    panel.grid(color="#eeeeee")
    panel.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    draw(json.load(sys.stdin), sys.argv[1])
