"""Write the dependency graph for Graphviz, as `cb.to_dot()` returns it."""

import shutil
import subprocess
from collections.abc import Iterator, Sequence

from cmdbuf.inspect import printable, short_place
from cmdbuf.ir.command import Barrier
from cmdbuf.ir.graph import Graph
from cmdbuf.ir.launch import Launch
from cmdbuf.optimize.report import Merged

_MOST_LINES_DRAWN = 2000  # beyond which Graphviz takes minutes


class Dot(str):
    """Hold DOT text, which Jupyter shows as a picture if Graphviz is installed."""

    def _repr_svg_(self) -> str | None:
        if shutil.which("dot") is None or self.count("\n") > _MOST_LINES_DRAWN:
            return None
        return subprocess.check_output(["dot", "-Tsvg"], input=self, encoding="utf-8")


def to_dot(graph: Graph, merged: Sequence[Merged]) -> Dot:
    """Return a graph as DOT text, with a cluster for each queue and for each merged launch."""
    lines = [
        "digraph commands {",
        'graph [fontname="sans-serif", fontsize=11, labeljust=l, color="#9aa0a6", ranksep=0.4]',
        'node [fontname="sans-serif", fontsize=10, shape=box, style="filled,rounded"]',
        "edge [arrowsize=0.6]",  # a full head leaves a short edge no room for its dashes
    ]
    for queue, in_order in enumerate(graph.in_order):
        title = f"queue {queue}, {'in order' if in_order else 'out of order'}"
        lines.append(f"subgraph cluster_queue{queue} {{ label={_text(title)}")
        lines += [_node(graph, at) for at, node in enumerate(graph.nodes) if node.queue == queue]
        for run in merged:
            if graph.nodes[run.first - 1].queue == queue:
                members = " ".join(f"n{id}" for id in range(run.first, run.last + 1))
                title = _text(f"merged: {run.kind}")
                style = 'style=filled; fillcolor="#e6f4ea"'
                lines.append(
                    f"subgraph cluster_run{run.first} {{ label={title}; {style}; {members} }}"
                )
        lines.append("}")
    return Dot("\n".join([*lines, *_edges(graph), "}\n"]))


def _node(graph: Graph, index: int) -> str:
    node = graph.nodes[index]
    line = node.line and short_place(node.line)
    label = _text(*filter(None, [f"{index + 1}  {node.command}", node.label, line]))
    color = {Launch: "#d2e3fc", Barrier: "#e8eaed"}.get(type(node.command), "#feefc3")
    return f'n{index + 1} [label={label}, fillcolor="{color}"]'


def _edges(graph: Graph) -> Iterator[str]:
    """Yield the edges: solid from a wait list, and dashed from a queue's order or a barrier."""
    for index, (node, waits) in enumerate(zip(graph.nodes, graph.dependencies(), strict=True)):
        listed = set(node.waits)
        for wait in sorted(waits):
            yield f"n{wait + 1} -> n{index + 1}{'' if wait in listed else ' [style=dashed]'}"


def _text(*lines: str) -> str:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines) + '"'
