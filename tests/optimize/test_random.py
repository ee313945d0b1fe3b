"""Random OpenCL C, merged against plain. `--long` tries many more."""

import random
import warnings

import numpy as np
from support import Kernels, both_ways, large

TYPES = {"uint": np.uint32, "ulong": np.uint64, "float": np.float32}
PAD = 8


class Writer:
    """A writer of programs with no race or undefined behaviour: a work-item owns `a[i]`."""

    def __init__(self, seed):
        self.choose = random.Random(seed)
        self.type = self.choose.choice(list(TYPES))
        self.count = 0
        self.has_groups = seed % 3 == 0
        self.reads = ["b[i]"]
        # Products of what a compiler may know are left unmerged, so most programs hide it.
        self.hidden = "((v) * s)" if self.type == "float" and seed % 3 else "(v)"

    def pick(self, *options):
        option = self.choose.choice(options)
        return option() if callable(option) else option

    def number(self):
        whole = self.choose.randrange(1, 9)
        return f"0.{whole}f" if self.type == "float" else f"(T){whole}"

    def index(self):
        bits = "as_uint(x)" if self.type == "float" else "(uint)x"
        return f"({self.pick('i', 'i', bits, '(i >> 1)', '(i + n)')} & 3)"

    def known(self):
        ids = "(i & 7)", "get_local_id(0)", "get_local_size(0)"
        return f"KNOWN((T){self.pick('E', self.number, *ids[: 3 if self.has_groups else 1])})"

    def value(self, depth=2):
        if depth == 0:
            return self.pick("x", "y", "s", "a[i]", *self.reads, *[self.known] * 3)
        a, b = self.value(depth - 1), self.value(depth - 1)
        operators = "+-*" if self.type == "float" else "+-*^&|"
        return self.pick(
            *[f"({a} {self.choose.choice(operators)} {b})"] * 3,
            *(f"{name}({a}, {b})" for name in ("MIX", "helper", "min", "PASTE(ma, x)")),
            f"SCALED({a})",
            lambda: f"({self.condition()} ? {a} : {b})",
            lambda: f"KNOWN(table[{self.index()}])",
            a,
        )

    def condition(self):
        return self.pick(
            lambda: f"{self.value(0)} < {self.value(0)}",
            lambda: f"{self.index()} == {self.choose.randrange(4)}",
            "i < n / 2",
        )

    def statement(self, depth=2):
        simple = [lambda: f"{self.pick('x', 'y', 'a[i]')} {self.pick('=', '+=')} {self.value()};"]
        simple += [lambda: f"bump({self.pick('a + i', '&a[i]')}, {self.value(1)});"]
        compound = [self.branch, self.chain, self.switch, self.loop, self.conditional, self.private]
        if depth and self.choose.random() < 0.6:
            return self.choose.choice([*compound, self.union])(depth - 1)
        return self.pick(*simple)

    def block(self, depth):
        return " ".join(self.statement(depth) for _ in range(self.choose.randint(1, 2)))

    def branch(self, depth):
        otherwise = self.pick("", "else return;", lambda: f"else {{ {self.block(depth)} }}")
        return f"if ({self.condition()}) {{ {self.block(depth)} }} {otherwise}"

    def chain(self, depth):
        index, joint = self.index(), self.pick(" ", " else ")
        tests = (f"{index} == {n} || {index} == {self.pick(n, n - 1)}" for n in (1, 2, 3))
        return joint.join(f"if ({test}) {{ {self.block(0)} }}" for test in tests)

    def switch(self, depth):
        labels = self.choose.sample(["case 0", "case 1", "case 2", "default"], 3)
        cases = (f"{each}: {{ {self.block(depth)} }} {self.pick('', 'break;')}" for each in labels)
        return f"switch ({self.index()}) {{ {' '.join(cases)} }}"

    def loop(self, depth):
        self.count += 1
        k, body = f"k{self.count}", self.block(depth)
        return self.pick(
            f"for (int {k} = 0; {k} < 3; {k}++) {{ {body} }}",
            f"for (int {k} = 4; {k} > 0; {k} -= 2) {{ {body} if (x < y) break; }}",
            f"do {{ {body} }} while (0);",
        )

    def conditional(self, depth):
        test = self.pick(
            *("FAST", "defined(FAST) && !defined(SLOW)", "LEVEL * 2 > 5", "LEVEL % 2 ? 0 : 1"),
            *("defined\tcl_khr_fp64", "-1 < 0u", "PASTE(LE, VEL) == 3", "UNKNOWN"),
        )
        return f"\n#if {test}\n{self.block(depth)}\n#else\n{self.block(depth)}\n#endif\n"

    def private(self, depth):
        values = ", ".join(self.value(0) for _ in range(4))
        store = f"own[{self.index()}] = {self.value(1)};"
        return f"{{ T own[4] = {{{values}}}; {store} y += own[{self.index()}]; }}"

    def union(self, depth):
        part = f"u.parts[{self.pick(0, lambda: self.index() + ' & 1')}]"
        return f"{{ overlay u; u.whole = {self.value(1)}; {part} ^= 5; x = u.whole; }}"

    def kernel(self, name):
        self.reads = self.pick(["b[i]"], ["b[i]"], ["b[i]", "b[i + 1]", "*(b + 3)"])
        body = " ".join(self.statement() for _ in range(self.choose.randint(1, 3)))
        # Infinities would breed NaNs, whose bits no standard fixes.
        result = "clamp(x + y + a[i], -4.0f, 4.0f)" if self.type == "float" else "x + y + a[i]"
        if self.has_groups and self.choose.random() < 0.5:  # short, so that a driver unrolls it
            body, result = f"y = {self.known()};", f"b[i] - y * {self.number()}"
        return f"""kernel void {name}(global T *a, global const T *b, T s, int n) {{
            {self.pick("int", "long", "size_t")} i = get_global_id(0);
            T x = a[i], y = KNOWN({self.number()}); {body} a[i] = {result}; }}"""

    def program(self):
        return f"""typedef {self.type} T;
        #define PASTE(a, b) a ## b
        #define E {self.number()}
        #define KNOWN(v) {self.hidden}
        #define MIX(f, e) ((f) * {self.number()} + (e))
        #define SCALED(f) ((T)(1.5f) * (f))
        typedef union {{ T whole; uchar parts[sizeof(T)]; }} overlay;
        constant T table[4] = {{{", ".join(self.number() for _ in range(4))}}};
        T helper(T x, T y) {{ return x < y ? y - x : x * E; }}
        void bump(global T *p, T by) {{ *p += by; }}
        {self.kernel("first")}
        {self.kernel("second")}"""


def merges(queue, seed):
    writer = Writer(seed)
    choose, source, dtype = writer.choose, writer.program(), TYPES[writer.type]
    program = Kernels(queue.context, source, ["-w", "-DFAST=true", "-D", "LEVEL=3"])
    kernels = [program.first, program.second]
    items = choose.choice([7, 64, large(queue.device, barely=True)])
    items, group = (64, (16,)) if writer.has_groups else (items, None)
    launches = [(choose.choice(kernels), choose.sample(range(3), 2)) for _ in range(4)]

    def record(cb, *buffers):
        for kernel, (to, given) in launches:
            arguments = buffers[to], buffers[given], dtype(1.5), np.int32(items)
            cb.nd_range_kernel(kernel, (items,), group, *arguments)

    values = np.random.default_rng(seed).random((3, items + PAD)) * (
        1 if dtype is np.float32 else 99
    )
    print(f"seed {seed}\n{source}")
    return both_ways(queue, list(values.astype(dtype)), record, choose.choice([1, 2])).launches < 4


def test_random_kernels(queue, request, generator):
    if queue.device.platform.name == "Oclgrind":  # it gives up on some, which the check notices
        warnings.filterwarnings("ignore", "optimize=True has no effect")
    seeds = range(200 if request.config.getoption("--long") else 8)
    merged = sum(merges(queue, seed) for seed in seeds)
    print(f"{len(seeds)} programs: {merged} merged")
    assert merged >= len(seeds) // 3


def interleaved_kernel(choose, name, kind, width):
    """Write a kernel whose work-items load and store their own records' fields in any order."""

    def field():
        buffer = choose.choice("aabc")
        return "c[i]" if buffer == "c" else f"{buffer}[{width} * i + {choose.randrange(width)}]"

    def statement():
        target = choose.choice([field(), field(), "x"])
        value = choose.choice([field(), f"s * {field()}", f"x - {field()}", "x"])
        guard = choose.choice([""] * 6 + [f"if (x < {field()})"])
        return f"{guard} {target} {choose.choice(['=', '+='])} {value};"

    body = " ".join(statement() for _ in range(choose.randint(3, 6)))
    return f"""kernel void {name}(global {kind} *a, global {kind} *b, global {kind} *c, {kind} s)
        {{ {choose.choice(["int", "long"])} i = get_global_id(0); {kind} x = {field()}; {body} }}"""


def test_random_kernels_on_interleaved_data(queue, request, generator):
    for seed in range(200 if request.config.getoption("--long") else 3):
        choose = random.Random(seed)
        kind, dtype = choose.choice([*TYPES.items(), ("float", np.float32), ("uchar", np.uint8)])
        width, items = choose.choice([2, 2, 3, 4]), choose.choice([256, 203])
        source = "".join(interleaved_kernel(choose, name, kind, width) for name in ("one", "two"))
        program = Kernels(queue.context, source)

        def record(cb, *buffers, kernels=(program.one, program.two), items=items, dtype=dtype):
            for kernel in kernels:  # in larger groups, PoCL's own launches get some of these wrong
                cb.nd_range_kernel(kernel, (items,), (1,), *buffers, dtype(3))

        print(f"seed {seed}\n{source}")
        values = (np.random.default_rng(seed).random((3, 1024)) * 99).astype(dtype)
        assert both_ways(queue, list(values), record).launches == 1


def branching_kernel(choose, name, kind, calls):
    """Write a kernel whose branches load and store, so that no compiler makes selects of them."""
    is_float = kind == "float"

    def leaf():
        return choose.choice(["x", "y", "s", "a[i]", "b[i]", "b[i + 1]", "b[3]"])

    def test():
        joined = [f"{leaf()} < {leaf()} {each} {leaf()} > {leaf()}" for each in ("&&", "||")]
        return choose.choice([*joined, f"{leaf()} < {leaf()}", "i < n", "(i & 3) == 1"])

    def value(depth=2):
        if not depth:
            return leaf()
        p, q = value(depth - 1), value(depth - 1)
        options = [f"({test()} ? {p} : {q})"] * 4 + [f"({p} - {q})", f"(-{p})", f"(T)({p} < {q})"]
        if is_float:
            options += [f"({p} / s)", f"(T)(ulong)as_uint({p})"]
            options += [f"fabs({p})", f"fmax({p}, {q})"] * calls
        else:
            options += [f"({p} * {q})", f"({p} >> {q})", f"(T)(uchar){p}", f"b[{p} & 7]"]
            options += [f"min({p}, {q})", f"({p} % 7)"] * calls
        return choose.choice([*options, p])

    def statement(depth=2):
        store = f"{choose.choice(['x', 'y', 'a[i]'])} {choose.choice(['=', '+='])} {value(1)};"
        if not depth:
            return store
        p, q, picked = statement(depth - 1), statement(depth - 1), "(as_int((float)x) & 3)"
        return choose.choice([
            *(f"if ({test()}) {{ {p} }}", f"if ({test()}) {{ {p} }} else {{ {q} }}", f"{p} {q}"),
            f"if ({picked} == 0) {{ {p} }} else if ({picked} == 1) {{ {q} }} else {store}",
            f"for (int k = 0; k < 2; k++) {{ {p} if ({test()}) break; }}",
            f"if ({test()}) return; {p}",
            store,
        ])  # fmt: skip

    return f"""kernel void {name}(global T *a, global const T *b, T s, int n) {{
        int i = get_global_id(0); T x = a[i], y = s; {statement()} a[i] = {value()}; }}"""


def branching_merges(queue, seed):
    choose = random.Random(seed)
    kind, dtype = choose.choice(list(TYPES.items()))
    sources = (branching_kernel(choose, name, kind, seed % 2) for name in ("one", "two"))
    program = Kernels(queue.context, source := f"typedef {kind} T; {''.join(sources)}", ["-w"])

    def record(cb, a, b, c):
        for kernel, *buffers in (program.one, a, b), (program.two, c, b):
            cb.nd_range_kernel(kernel, (100,), (1,), *buffers, dtype(40), np.int32(60))

    print(f"seed {seed}\n{source}")
    values = (1 + np.random.default_rng(seed).random((3, 100 + PAD)) * 99).astype(dtype)
    return both_ways(queue, list(values), record).launches == 1


def test_random_kernels_that_branch(queue, request):
    seeds = range(300 if request.config.getoption("--long") else 4)
    assert sum(branching_merges(queue, seed) for seed in seeds) >= len(seeds) // 2
