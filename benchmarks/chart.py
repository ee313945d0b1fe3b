"""The bar chart of replay.py. It needs matplotlib."""

from matplotlib import rc_context
from matplotlib.figure import Figure


def draw(medians, device, path):
    names = sorted(medians, key=medians.get)
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes = figure.subplots()
    colors = ["#1a73e8" if name.startswith("cmdbuf") else "#bdc1c6" for name in names]
    bars = axes.barh(names, [medians[name] for name in names], color=colors)
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.set_title(f"Microseconds for each of 1,000 small launches\n{device}", loc="left", size=11)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelbottom=False)
    axes.margins(x=0.08)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
