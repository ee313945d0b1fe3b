"""The planner, against reachability worked out by brute force from the specification's rules."""

from hypothesis import given, settings
from hypothesis import strategies as st

from cmdbuf.ir.command import Barrier
from cmdbuf.ir.graph import Graph, Node
from cmdbuf.replay.plan import ScheduleEntry, plan

WORK = object()


@st.composite
def graphs(draw):
    queues = draw(st.integers(1, 3))
    orders = st.tuples(*[st.booleans()] * queues)
    nodes = []
    for index in range(draw(st.integers(0, 24))):
        waits = tuple(draw(st.sets(st.integers(0, index - 1), max_size=3))) if index else ()
        command = Barrier(waits_for_all=not waits) if draw(st.integers(0, 5)) == 0 else WORK
        nodes.append(Node(command, draw(st.integers(0, queues - 1)), waits))
    return Graph(nodes, draw(orders)), draw(orders)


def closure(predecessors):
    ancestors = []
    for earlier in predecessors:
        ancestors.append(set(earlier).union(*(ancestors[each] for each in earlier)))
    return ancestors


def specified_ancestors(graph):
    def has_edge(index, earlier, later):
        return (
            index in later.waits
            or (earlier.queue == later.queue and graph.in_order[later.queue])
            or isinstance(earlier.command, Barrier)
            or (isinstance(later.command, Barrier) and not later.waits)
        )

    return closure(
        [index for index, earlier in enumerate(graph.nodes[:at]) if has_edge(index, earlier, later)]
        for at, later in enumerate(graph.nodes)
    )


def queue_order(entries, in_order, at):
    queue = entries[at].queue
    return [index for index in range(at) if entries[index].queue == queue and in_order[queue]]


@settings(max_examples=400)
@given(graphs())
def test_plans_keep_every_edge_with_no_needless_wait(case):
    graph, in_order = case
    entries = plan(graph, in_order)
    edges = [
        [*entry.waits, *queue_order(entries, in_order, at)] for at, entry in enumerate(entries)
    ]
    ancestors = closure(edges)
    work = {
        entry.node: at
        for at, entry in enumerate(entries)
        if entry.node is not None and graph.nodes[entry.node].command is WORK
    }
    assert list(work) == [at for at, node in enumerate(graph.nodes) if node.command is WORK]

    specified = specified_ancestors(graph)
    for node, at in work.items():
        planned = {other for other, entry in work.items() if entry in ancestors[at]}
        assert planned >= specified[node] & work.keys()
        assert any(in_order) or planned <= specified[node]
    for at, entry in enumerate(entries):
        implied = set().union(*(ancestors[each] for each in edges[at]))
        assert not implied.union(queue_order(entries, in_order, at)) & set(entry.waits)
        assert at == 0 or 0 in ancestors[at]
    assert ancestors[-1] == set(range(len(entries) - 1))
    assert entries[0].queue == entries[-1].queue == 0


def test_an_in_order_queue_needs_no_events():
    nodes = [Node(WORK), Node(Barrier(waits_for_all=True)), Node(WORK, waits=(0,))]
    assert plan(Graph(nodes, (False,)), (True,)) == [ScheduleEntry(0, 0), ScheduleEntry(2, 0)]


def test_a_barrier_becomes_wait_lists():
    nodes = [Node(WORK), Node(WORK), Node(Barrier(waits_for_all=True)), Node(WORK)]
    assert plan(Graph(nodes, (False,)), (False,)) == [
        ScheduleEntry(None, 0),
        ScheduleEntry(0, 0, (0,)),
        ScheduleEntry(1, 0, (0,)),
        ScheduleEntry(3, 0, (1, 2)),
    ]


def test_a_wide_barrier_is_joined_once():
    nodes = [Node(WORK)] * 1000 + [Node(Barrier(waits_for_all=True))] + [Node(WORK)] * 1000
    assert sum(len(entry.waits) for entry in plan(Graph(nodes, (False,)), (False,))) == 4000
