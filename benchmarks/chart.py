"""The chart of sizes.py. It needs matplotlib."""

from matplotlib import rc_context
from matplotlib.figure import Figure

LINES = {  # for each entrant: its label, its colour, and its style of line
    "whole loop": ("cmdbuf.jit, whole loop", "#1a73e8", "-"),
    "called": ("cmdbuf.jit, called step", "#1a73e8", "--"),
    "JAX, whole loop": ("JAX, whole loop", "#e8710a", "-"),
    "JAX, called": ("JAX, called step", "#e8710a", "--"),
    "PyOpenCL": ("plain PyOpenCL", "#5f6368", "-"),
}


def draw(sizes, gains, device, path):
    """`gains` has a list for each entrant, of how many times faster it is at each size."""
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for name, (label, color, style) in LINES.items():
        if name in gains:
            axes.loglog(sizes, gains[name], style, color=color, marker="o", ms=4, label=label)
    ticks = [each for each in (1, 2, 5, 10, 20, 50, 100) if each < axes.get_ylim()[1]]
    axes.set_yticks(ticks, [f"{each}x" for each in ticks])
    axes.set_xlabel("items in an array")
    axes.set_title(f"How many times faster than plain PyOpenCL\n{device}", size=11)
    axes.legend(frameon=False, loc="center left", bbox_to_anchor=(1, 0.5))
    axes.grid(axis="y", color="#e0e0e0")
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
