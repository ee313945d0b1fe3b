import json
import shutil
import sys
from itertools import combinations, pairwise
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Kernels, N, i32, make_queue, refused, zeros

import cmdbuf
from cmdbuf import CommandBuffer
from cmdbuf.inspect.timeline import Span, Timeline

AWKWARD = 'a "b" <i>&amp;</i> \\N {x|y} 核 ядро'


def test_the_listing(queue, kernels):
    other, data = make_queue(queue.context), zeros(queue)
    cb = CommandBuffer([queue, other], max_commands=5000, max_bytes=10**6)
    first = cb.fill_buffer(data, i32(0), queue=queue, label="clear\nit")
    for _ in range(1000):
        first = cb.nd_range_kernel(
            kernels.add, (N,), (8,), data, i32(1), queue=other, wait_for=[first]
        )
        first = cb.barrier([first], queue=queue)
    header, *rows = (" ".join(line.split()) for line in str(cb).splitlines())
    assert header.endswith(
        "(in-order, in-order): 2,001 of 5,000 commands, 256,064 of 1,000,000 bytes"
    )
    assert [row.split(" test_inspect.py:")[0] for row in rows] == [
        '1 q0 fill_buffer 256 B "clear\\nit"',
        "2 q1 add 64/8 after 1",
        "3 q0 barrier after 2",
        "4 ... to 2001: the 2 commands above, 999 more times",
    ]
    assert all("test_inspect.py:" in row for row in rows[:3])


def test_a_long_listing_without_repetition_is_cut(queue):
    cb = CommandBuffer(queue)
    assert len(str(cb).splitlines()) == 1
    for number in range(500):
        cb.barrier(label=str(number))
    lines = str(cb).splitlines()
    assert len(lines) == 52
    assert "... to 490: not shown" in lines[41]
    assert '"499"' in lines[-1]


def test_the_graph_shows_queues_merges_and_labels_as_text(queue, kernels):
    other, data = make_queue(queue.context), zeros(queue)
    cb = CommandBuffer([queue, other])
    cb.fill_buffer(data, i32(0), queue=queue, label=AWKWARD)
    filled = cb.fill_buffer(data, i32(1), queue=queue)
    cb.copy_buffer(zeros(queue), data, queue=other, wait_for=[filled])
    cb.finalize(optimize=True)
    dot = cb.to_dot()
    assert {"edge [arrowsize=0.6]", "n1 -> n2 [style=dashed]", "n2 -> n3"} <= set(dot.splitlines())
    if shutil.which("dot") is None:
        assert dot._repr_svg_() is None
        return
    texts = {each.text for each in ElementTree.fromstring(dot._repr_svg_()).findall(".//{*}text")}
    assert {AWKWARD, "queue 1, in order", "merged: element-wise"} <= texts


def test_a_notebook_cell_is_named_by_its_number(queue, monkeypatch):
    cb, file = CommandBuffer(queue), "ipykernel_7/4168364998.py"
    exec(compile("\ncb.barrier()", file, "exec"), {"cb": cb})
    cb.barrier()
    compiler = SimpleNamespace(format_code_name={file: ("Cell", "In[3]")}.get)
    for shell, place in (None, "4168364998.py:2"), (SimpleNamespace(compile=compiler), "In[3]:2"):
        monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda s=shell: s))
        for text in str(cb), cb.to_dot():
            assert place in text
            assert "test_inspect.py:" in text


def test_a_trace_names_its_tracks_and_shows_labels():
    spans = (
        Span(1, "add", None, None, 1, 0, 3000),
        Span(2, "add", "left\nhalf", "a.py:1", 0, 500, 2000),
        Span(3, "scale", None, None, 1, 1000, 2000),
        Span(4, "copy_buffer", "save", None, 1, 3000, 4000),
    )
    events = json.loads(Timeline(spans).to_chrome_trace())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = [e for e in events if e["ph"] == "X"]
    assert [(tracks[e["tid"]], e["name"], e["cat"], e["ts"], e["dur"]) for e in slices] == [
        ("queue 0", "left\\nhalf (add)", "add", 0.5, 1.5),
        ("queue 1, track 1", "add", "add", 0, 3),
        ("queue 1, track 1", "save (copy_buffer)", "copy_buffer", 3, 1),
        ("queue 1, track 2", "scale", "scale", 1, 1),
    ]
    assert slices[1]["args"] == {"sync point": 1}


def test_the_timeline(queue, kernels):
    cb, data = CommandBuffer(make_queue(queue.context, profiling=True)), zeros(queue)
    cb.fill_buffer(data, i32(0), label=AWKWARD)
    cb.barrier()
    points = [cb.nd_range_kernel(kernels.add, (N,), None, data, i32(1)) for _ in range(3)]
    cb.finalize()
    done = cb.enqueue(events=True)
    timeline = cmdbuf.timeline(done)
    assert [(span.id, span.name) for span in timeline.commands[:2]] == [
        (1, "fill_buffer"),
        (3, "add"),
    ]
    assert all(a.start <= b.start <= b.end for a, b in pairwise(timeline.commands))
    profiles = [done.event_of(point).profile for point in points]
    assert timeline.by_kernel["add"] == sum(each.end - each.start for each in profiles)
    assert "3 x  add" in str(timeline)
    slices = [e for e in json.loads(timeline.to_chrome_trace())["traceEvents"] if e["ph"] == "X"]
    assert (len(slices), slices[0]["args"]["label"]) == (4, AWKWARD)
    with refused(-7):
        cmdbuf.timeline(cb.enqueue(queue, events=True))


def test_races_against_brute_force(queue):
    queues = [queue, make_queue(queue.context), make_queue(queue.context)]
    step = queue.device.mem_base_addr_align // 8
    parent, other = zeros(queue, step), zeros(queue, step)
    views = [(parent, 0, 0), (other, 1, 0), (parent.get_sub_region(step, 3 * step), 0, 1)]
    place = st.tuples(st.sampled_from(views), st.integers(0, 1))
    command = st.tuples(
        st.sampled_from(["fill", "fill", "copy", "copy", "barrier"]),
        *(place, place, st.integers(1, 2), st.sampled_from(queues)),
        st.sets(st.integers(0, 30), max_size=2),
    )

    @settings(max_examples=150)
    @given(st.lists(command, max_size=30))
    def check(program):
        cb, points, commands = CommandBuffer(queues), [], []
        for kind, *places, length, on, waits in program:
            (dest, to), (src, at) = ((view[0], start * step) for view, start in places)
            written, read = ({(v[1], v[2] + s + k) for k in range(length)} for v, s in places)
            waits = {wait for wait in waits if wait < len(points)}
            order = {"queue": on, "wait_for": [points[wait] for wait in waits]}
            if kind == "barrier":
                points.append(cb.barrier(**order))
                written, read, waits = set(), set(), waits or set(range(len(commands)))
            elif kind == "fill" or written & read:
                points.append(cb.fill_buffer(dest, i32(0), to, length * step, **order))
                read = set()
            else:
                points.append(cb.copy_buffer(dest, src, length * step, at, to, **order))
            waits |= {n for n, c in enumerate(commands) if c["queue"] is on or not c["written"]}
            before = waits.union(*(commands[wait]["before"] for wait in waits))
            commands.append({"queue": on, "written": written, "read": read, "before": before})
        expected = {
            (points[i], points[j])
            for (i, a), (j, b) in combinations(enumerate(commands), 2)
            if i not in b["before"]
            and (a["written"] & (b["written"] | b["read"]) or a["read"] & b["written"])
        }
        races = cb.find_races()
        assert len(races) == len(expected)
        assert {(race.first, race.second) for race in races if race.certain} == expected

    check()


def test_races_between_kernels(queue):
    source = """
    kernel void put(global int *to, global int *from) { to[get_global_id(0)] = from[0]; }
    kernel void count(global int *to, global const int *from) { atomic_add(to, from[0]); }
    """
    program, queues = Kernels(queue.context, source), [queue, make_queue(queue.context)]
    a, b, c = (zeros(queue) for _ in range(3))

    def races(first, second):
        cb = CommandBuffer(queues)
        for on, (kernel, offset, *arguments) in zip(queues, (first, second), strict=True):
            cb.nd_range_kernel(kernel, (8,), None, *arguments, global_offset=(offset,), queue=on)
        return cb.find_races()

    assert races((program.put, 0, a, c), (program.put, 8, a, c)) == []
    assert races((program.count, 0, a, c), (program.count, 0, b, c)) == []
    (possible,) = races((program.count, 0, a, c), (program.count, 0, b, a))
    assert not possible.certain
    (race,) = races((program.put, 0, a, c), (program.put, 6, a, c))
    assert race.certain
    assert race.first_source == race.second_source != None  # noqa: E711
    assert "writes 8 bytes that command 2" in str(race)
    assert str(race).endswith("Add sync point 1 to the wait_for of command 2")


def test_a_flood_of_races_is_cut_at_the_limit(queue):
    queues, host = [queue, make_queue(queue.context)], np.zeros(4, i32)
    cb = CommandBuffer(queues)
    for number in range(200):
        cb.read_buffer(host, zeros(queue), queue=queues[number % 2])
    assert (len(cb.find_races()), len(cb.find_races(limit=10**6))) == (1000, 100 * 100)
