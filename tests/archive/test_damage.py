"""A file that is cut short, damaged, too new or too large is refused, with its cause."""

import copy
import random
import zipfile

import pytest
from archive_support import RandomGraph, edited, entries_of, write_entries
from support import make_queue, refused

import cmdbuf
from cmdbuf.archive import container, format
from cmdbuf.opencl import programs

WRONG_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    64,
    2**31,
    2**61,
    2**70,
    1.5,
    "",
    "x",
    "image",
    [],
    [0],
    [[]],
    {},
]


@pytest.fixture(scope="module")
def original(context, device, tmp_path_factory):
    graph = RandomGraph(1, [make_queue(context), make_queue(context)], [device], commands=20)
    graph.cb.save(path := tmp_path_factory.mktemp("damage") / "original", graph.memory)
    return path


@pytest.fixture
def target(tmp_path):
    return tmp_path / "damaged"


@pytest.fixture(autouse=True)
def each_program_built_once(monkeypatch, built={}):  # noqa: B006
    build = programs.build

    def remembered(device, source, options, **keywords):
        if (key := (source, *options)) not in built:
            built[key] = build(device, source, options, **keywords)
        return built[key]

    monkeypatch.setattr(programs, "build", remembered)


@pytest.fixture
def trials(request):
    return 5000 if request.config.getoption("long") else 150


def test_a_file_that_is_cut_short(queue, original, target):
    data = original.read_bytes()
    for size in [0, 1, *range(10, len(data), len(data) // 20), len(data) - 1]:
        target.write_bytes(data[:size])
        with refused(-30, "cannot load .*damaged: it is cut short"):
            cmdbuf.load(target, queue)


def test_a_changed_byte_is_refused_or_is_of_no_account(queue, original, target, tmp_path, trials):
    data, choices, refusals = original.read_bytes(), random.Random(0), 0
    cmdbuf.load(original, queue).save(tmp_path / "expected")
    for trial in range(trials):
        changed = bytearray(data)
        at = -choices.randrange(1, 1500 if trial % 2 else len(data))  # the directory is last
        changed[at] ^= choices.choice([1, 8, 128, 255])
        target.write_bytes(changed)
        try:
            cmdbuf.load(target, queue).save(tmp_path / "found")
        except cmdbuf.Error:
            refusals += 1
        else:
            assert entries_of(tmp_path / "found") == entries_of(tmp_path / "expected")
    assert refusals > trials / 2


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list) and key != "options":  # which are the compiler's
            yield from places_in(value[key])


@pytest.mark.parametrize("part", [0, 1], ids=["manifest", "commands"])
def test_a_changed_record_is_refused_or_loads(queue, original, target, part, trials):
    """Nothing is run, since a kernel with other sizes may rightly be anything."""
    choices, refusals = random.Random(part), 0

    def damage(*parts):
        places = list(places_in(parts[part]))
        holder, key = choices.choice(places)
        if choices.random() < 0.2:
            del holder[key]
        else:
            other, at = choices.choice(places)
            holder[key] = copy.deepcopy(choices.choice([*WRONG_VALUES, *[other[at]] * 5]))

    for _ in range(trials):
        try:
            assert str(cmdbuf.load(edited(original, target, damage), queue))
        except cmdbuf.Error as error:
            assert str(target) in error.what
            refusals += 1
    assert refusals > trials / 2


def first(commands, call):
    return next(each for each in commands if each["call"] == call)


def a_block(manifest):
    return next(each for each in manifest["blocks"] if each["kind"] == "buffer")


def huge_temporary(manifest, _):
    record = {"kind": "buffer", "size": 2**50}
    manifest["memory"].append(record | {"block": len(manifest["blocks"]), "is_temporary": True})
    manifest["blocks"].append(record | {"has_contents": False})


REPEAT, END = {"call": "repeat", "count": 2}, {"call": "end_repeat"}


def only(*commands):
    def edit(manifest, saved):
        manifest["commands"], saved[:] = len(commands), commands

    return edit


@pytest.mark.parametrize(
    ("code", "cause", "edit"),
    [
        (-30, "of version 2.*newer cmdbuf", lambda m, c: m.update(version=2, novelty=1)),
        (-30, "not that of a command buffer", lambda m, c: m.update(format="other")),
        (-30, "lacks the key 'blocks'", lambda m, c: m.pop("blocks")),
        (-30, "unknown key 'wait'", lambda m, c: c[3].update(wait=[1])),
        (-30, "does not have the .* commands", lambda m, c: c.pop()),
        (-30, "does not have the .* commands", lambda m, c: c.append(c[0])),
        (-5, "commands were asked for|sync points were", lambda m, c: m.update(commands=10**9)),
        (-30, "memory/.*bin has .* should have", lambda m, c: a_block(m).update(size=2**40)),
        (-5, "bytes in one allocation", huge_temporary),
        (-30, "has no contents", lambda m, c: a_block(m).update(has_contents=False)),
        (-5, "bytes of Series", lambda m, c: m["series"][0].update(count=2**40)),
        (-30, "'O' is not a dtype", lambda m, c: m["series"][0].update(dtype="O")),
        (-1139, "command 3: it waits", lambda m, c: c[2].update(wait_for=[3])),
        (-30, "no call '__class__'", lambda m, c: c[0].update(call="__class__")),
        (-30, "past the end of mem", lambda m, c: first(c, "fill_buffer").update(offset=4096)),
        (-30, "multiples of the pattern", lambda m, c: first(c, "fill_buffer").update(offset=2)),
        (
            -8,
            "overlap",
            lambda m, c: (e := first(c, "copy_buffer")).update(
                src=e["dest"], src_offset=0, dst_offset=4
            ),
        ),
        (
            -38,
            "not the kind of memory",
            lambda m, c: (e := first(c, "read_buffer")).update(dest=e["src"]),
        ),
        (-54, "local_size", lambda m, c: first(c, "nd_range_kernel").update(local_size=[0])),
        (-52, "parameters", lambda m, c: first(c, "nd_range_kernel")["args"].pop()),
        (
            -38,
            "argument 0",
            lambda m, c: first(c, "nd_range_kernel")["args"].__setitem__(0, {"bytes": "41" * 8}),
        ),
        (-48, "no kernel 'x'", lambda m, c: m["kernels"][0].update(name="x")),
        (-5, "33 nested repeats", only(*[REPEAT] * 40, *[END] * 40)),
        (-30, "has no end", only(REPEAT)),
        (-30, "does not end a repeat", only(END)),
    ],
)
def test_the_cause_is_named(queue, original, target, code, cause, edit):
    with refused(code, cause):
        cmdbuf.load(edited(original, target, edit), queue)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("manifest.json", "[" * 200_000, "nested too deeply|not JSON"),
        ("manifest.json", b"\xff", "not JSON"),
        ("manifest.json", None, "no entry manifest.json"),
        ("commands.jsonl", "{", "command 1.*not JSON"),
        ("memory/1.bin", None, "no entry memory/1.bin"),
        ("programs/0.cl", "", "not text"),
    ],
    ids=range(6),
)
def test_a_bad_entry_is_named(queue, original, target, name, data, cause):
    entries = {k: v for k, v in (entries_of(original) | {name: data}).items() if v is not None}
    with refused(-30, cause):
        cmdbuf.load(write_entries(target, entries), queue)


def test_a_source_that_does_not_build_gives_the_compilers_words(queue, original, target):
    entries = entries_of(original) | {"programs/0.cl": "kernel void k() { undeclared_name; }"}
    with refused(-11, "undeclared_name"):
        cmdbuf.load(write_entries(target, entries), queue)


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [
        (format, "MAX_ENTRIES", "entries"),
        (format, "MAX_JSON_BYTES", "bytes of manifest|bytes in one command"),
        (format, "MAX_SOURCE_BYTES", "bytes of source"),
        (format, "MAX_COMMAND_BYTES", "bytes of commands"),
        (format, "MAX_SERIES_BYTES", "bytes of Series"),
        (container, "_MAX_DIRECTORY_BYTES", "list of entries"),
    ],
)
def test_a_limit_holds_both_ways(queue, original, target, monkeypatch, module, limit, cause):
    loaded = cmdbuf.load(original, queue)
    monkeypatch.setattr(module, limit, 5)
    with refused(-5, cause):
        cmdbuf.load(original, queue)
    if module is format:
        with refused(-5, cause):
            loaded.save(target)


def test_other_entries_are_left_alone_and_nothing_is_extracted(
    queue, original, target, monkeypatch
):
    (inner := target.parent / "inner").mkdir()
    monkeypatch.chdir(inner)
    write_entries(target, entries_of(original) | {"../escaped": "x", "notes.txt": "x"})
    assert str(cmdbuf.load(target, queue)) == str(cmdbuf.load(original, queue))
    assert sorted(target.parent.rglob("*")) == [target, inner]


def test_another_method_of_compression_is_refused(queue, target):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("manifest.json", "{}")
    with refused(-30, "another method"):
        cmdbuf.load(target, queue)
