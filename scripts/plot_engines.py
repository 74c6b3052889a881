"""Draws what `bench_engine --output` wrote: python scripts/plot_engines.py RESULTS PICTURE.svg"""

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

STAGES = {"decode": "streams", "prefill": "tokens"}
COLOURS = {"kvbaton": "#1f6fb2", "mini-sglang": "#b0b0b0"}


def draw(axes, runs, stage):
    """Each engine's best run, as a share of the limit that was measured beside kvbaton."""
    limits = next(run for run in runs if run["engine"] == "kvbaton")[f"{stage}_limit"]
    for side, (engine, colour) in enumerate(COLOURS.items()):
        own = [run[stage] for run in runs if run["engine"].startswith(engine) and run[stage]]
        shares = [limit / min(times[size] for times in own) for size, limit in limits.items()]
        places = [index + 0.4 * side - 0.2 for index in range(len(shares))]
        axes.bar(places, shares, 0.4, color=colour, label=engine)
    axes.set(xticks=range(len(limits)), xticklabels=limits, xlabel=STAGES[stage], ylim=(0, 1))
    axes.set_title(f"{runs[0]['shape']}, {stage}")
    axes.spines[["top", "right"]].set_visible(False)


def main(results, picture):
    runs = [json.loads(line) for line in Path(results).read_text().splitlines()]
    shapes = dict.fromkeys(run["shape"] for run in runs if run["engine"] != "kvbaton")
    panels = [(shape, stage) for stage in STAGES for shape in shapes]
    figure = Figure((2.4 * len(panels), 2.6), layout="constrained")
    for axes, (shape, stage) in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        draw(axes, [run for run in runs if run["shape"] == shape], stage)
    figure.axes[0].set_ylabel("share of the limit")
    figure.axes[-1].legend(frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture, metadata={"Date": None} if picture.endswith("svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
