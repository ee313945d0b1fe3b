"""The bar chart of loops.py. It needs matplotlib."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(races, device, path):
    """Each race is a dict of times, with cmdbuf's first and its rival's last."""
    figure = Figure(figsize=(7.5, 0.8 + 0.27 * len(races)), layout="constrained")
    axes = figure.subplots()
    labels = [f"{name}, against {list(times)[-1]}" for name, times in races.items()]
    gains = [theirs / ours for ours, *_, theirs in map(dict.values, races.values())]
    colors = ["#1a73e8" if gain >= 1 else "#e8710a" for gain in gains]
    bars = axes.barh(labels, [gain - 1 for gain in gains], left=1, color=colors)
    axes.bar_label(bars, [f"{gain:.2f}x" for gain in gains], padding=3)
    axes.axvline(1, color="#5f6368", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xlim(min(gains) / 1.4, max(gains) * 1.4)
    axes.invert_yaxis()
    figure.suptitle(f"How many times faster cmdbuf runs a whole loop\n{device}", size=11)
    axes.spines[:].set_visible(False)
    axes.tick_params(which="both", length=0, labelbottom=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
