/* The replay loop: walks a schedule of table rows and enqueues them, without the GIL.
 * The rows come from rows.py, the schedule from table.py. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#undef Py_RETURN_NONE /* that of 3.12 takes no reference, and so a wheel built there would crash 3.11 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "scalars.h"

typedef void *handle;
typedef const word *sizes;

#define EVENTS unsigned, const handle *, handle *
#define OPENCL(X) \
    X(SetKernelArg, handle, unsigned, size_t, const void *) \
    X(SetKernelArgSVMPointer, handle, unsigned, const void *) \
    X(SetKernelExecInfo, handle, unsigned, size_t, const void *) \
    X(EnqueueNDRangeKernel, handle, handle, unsigned, sizes, sizes, sizes, EVENTS) \
    X(EnqueueFillBuffer, handle, handle, const void *, size_t, size_t, size_t, EVENTS) \
    X(EnqueueReadBuffer, handle, handle, unsigned, size_t, size_t, void *, EVENTS) \
    X(EnqueueMarkerWithWaitList, handle, EVENTS) \
    X(EnqueueWaitForEvents, handle, unsigned, const handle *) \
    X(EnqueueMarker, handle, handle *) \
    X(GetEventInfo, handle, unsigned, size_t, void *, size_t *) \
    X(RetainEvent, handle) \
    X(ReleaseEvent, handle) \
    X(Flush, handle)

#define DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct { OPENCL(DECLARE) } cl;

enum { CL_OUT_OF_HOST_MEMORY = -6, CL_INVALID_VALUE = -30, CL_EVENT_STATUS = 0x11D3 };
enum row_kind { NOTHING, LAUNCH, CALL, REPEAT, READ_SCALAR, EVALUATE };
enum setter_kind { VALUE, SLOT, LOCAL, SVM, EXEC_INFO, SERIES, EXECUTION, BATCH };
enum entry_flag { SIGNALS = 1, FLUSHES = 2 };
enum run_flag { MAY_FLUSH = 1, HOLD_UNTIL_BEGUN = 2, KEEP_EVENTS = 4, MAY_STOP_EARLY = 8,
                MAY_BLOCK = 16, NO_FIRST_EVENT = 32, NO_LAST_EVENT = 64, DOWNLOADS_BLOCK = 128 };
enum { IN_THIS_ROW = 1, IF_DOWNLOADS_BLOCK = 2 }; /* in the place of a slot's address */
enum { MOST_OPERANDS = 9, HAS_LEFT = 1 /* a code that no driver has */ };
#define NO_ROW UINT32_MAX

/* A run longer than PACED commands stays at most two windows ahead of the device. Until that has
 * begun, it may be behind a user event, so the run goes on; after BACKLOG commands it gives up. */
enum { PACED = 8192, BACKLOG = 16384, FIRST_WINDOW = 16, LAST_WINDOW = 2048 };
enum { SLEEP_MICROSECONDS = 100, SLEEPS_UNBEGUN = 16, SLEEPS_SLOW = 128, READS_PER_SIGNAL_CHECK = 1024 };
static PyThread_type_lock never_free; /* waiting for it is a sleep on every system */

struct queue { handle queue; word in_order, is_legacy; handle scratch; };
struct operand { word slot, addend; };
/* Adds to an operand this execution's offset, or else the address of its pattern. */
struct series { word operand, values, origin, stride, is_offset; };
struct call { word kind, function, count, series_count; struct operand operands[]; /* then series */ };
struct repeat { word kind; struct operand count; word batch; };
struct setter { uint32_t kind, index, size, length; word data[]; };
struct launch { word kind, kernel, setters, dimensions, global[3], local[3], offset[3], rest[]; };
struct read_scalar { word kind; struct operand memory; word offset, type, size, result, column; };
/* `body_end` is the last entry of the body that a REPEAT begins, and otherwise 0. */
struct entry { uint32_t row, queue, flags, body_end, first_wait, wait_count; };
/* An argument stream. ArgumentStream in stream.py describes its fields. */
struct stream { char *rows; word stride; char *block; word block_size; char *mask, *reading;
              word flag_size, goes_on_if, executions, has_stopped, period;
              double *registers; uint64_t *log; word columns, carried, exit; };

/* The launch whose arguments a kernel has now. Its slots may have been bound anew since then. */
struct arguments { const struct launch *of; word are_slots_stale; };

struct run {
    sizes *rows;
    const struct entry *entries;
    const uint32_t *entry_waits;
    const handle *kernels, *gates;
    const struct queue *queues;
    struct stream *stream;
    size_t kernel_count, entry_count, queue_count, gate_count, shared_gate_count;
    uint64_t execution, batch, issued, window, commands; /* those of one execution, unmerged */
    int flags, begun_status;

    struct arguments *arguments;   /* by kernel */
    handle *events, *waits, *held; /* `events` has each entry's latest */
    size_t held_count, held_capacity, failed_entry;
    handle head, checkpoint;
    time_t signals_checked_at;
    PyThreadState *python;
};

static int status_of(handle event) {
    int status, code = cl.GetEventInfo(event, CL_EVENT_STATUS, sizeof status, &status, NULL);
    return code ? code : status;
}

static int has_begun(const struct run *run) { return status_of(run->head) <= run->begun_status; }

static void replace_event(handle *place, handle event) {
    if (event) cl.RetainEvent(event);
    if (*place) cl.ReleaseEvent(*place);
    *place = event;
}

static void flush(const struct run *run, size_t first, size_t count) {
    for (size_t at = first; run->flags & MAY_FLUSH && at < first + count; at++)
        cl.Flush(run->queues[at].queue);
}

static word value_of(const struct operand *operand, const void *row) {
    word slot = operand->slot;
    return operand->addend + (slot == IN_THIS_ROW ? (word)row : slot ? *(const word *)slot : 0);
}

static const struct setter *next_setter(const struct setter *s) {
    return (const void *)(s->data + (s->length + sizeof(word) - 1) / sizeof(word));
}

static const void *bytes_of(const struct setter *s) {
    return s->kind == SLOT ? (const void *)s->data[0] : s->data;
}

static int apply(const struct run *run, handle kernel, const struct setter *s) {
    switch (s->kind) {
    case VALUE:
    case SLOT: return cl.SetKernelArg(kernel, s->index, s->size, bytes_of(s));
    case LOCAL: return cl.SetKernelArg(kernel, s->index, s->size, NULL);
    case SVM: return cl.SetKernelArgSVMPointer(kernel, s->index, (void *)value_of(bytes_of(s), s));
    case EXEC_INFO: return cl.SetKernelExecInfo(kernel, s->index, s->size, s->data);
    case SERIES:
        return cl.SetKernelArg(kernel, s->index, s->size,
                               (char *)s->data[0] + (run->execution - s->data[1]) * s->size);
    case EXECUTION: return cl.SetKernelArg(kernel, s->index, s->size, &run->execution);
    case BATCH: return cl.SetKernelArg(kernel, s->index, s->size, &run->batch);
    }
    return CL_INVALID_VALUE;
}

/* Sets only what differs from the kernel's last launch. */
static int set_arguments(struct run *run, const struct launch *launch) {
    struct arguments last = run->arguments[launch->kernel];
    const struct setter *wanted = (const void *)launch->rest, *had = NULL;
    if (last.of && last.of->setters == launch->setters) had = (const void *)last.of->rest;
    run->arguments[launch->kernel] = (struct arguments){launch, 0};
    for (word left = launch->setters; left; left--) {
        int may_be_set = wanted->kind < (last.are_slots_stale ? SLOT : EXEC_INFO);
        int is_set = had && may_be_set && !memcmp(had, wanted, sizeof *had) &&
                     !memcmp(bytes_of(had), bytes_of(wanted), had->kind == SLOT ? had->size : had->length);
        int code = is_set ? 0 : apply(run, run->kernels[launch->kernel], wanted);
        if (code) return code;
        wanted = next_setter(wanted);
        had = had ? next_setter(had) : NULL;
    }
    return 0;
}

#define EVENTS_NAMED unsigned count, const handle *waits, handle *event
#define ORDER count, waits, event

static int join(const struct queue *on, unsigned count, const handle *waits, handle *event) {
    static const uint32_t zero;
    if (on->scratch) return cl.EnqueueFillBuffer(on->queue, on->scratch, &zero, 4, 0, 4, ORDER);
    if (!on->is_legacy) return cl.EnqueueMarkerWithWaitList(on->queue, ORDER);
    int code = count ? cl.EnqueueWaitForEvents(on->queue, count, waits) : 0;
    return code || !event ? code : cl.EnqueueMarker(on->queue, event);
}

/* Calls a clEnqueue function. Each operand is passed as a word is, so only their number matters. */
static int call(const struct run *run, const struct call *c, handle queue, EVENTS_NAMED) {
    word w[MOST_OPERANDS];
    for (word at = 0; at < c->count && at < MOST_OPERANDS; at++)
        w[at] = c->operands[at].slot == IF_DOWNLOADS_BLOCK ? !!(run->flags & DOWNLOADS_BLOCK)
                                                           : value_of(&c->operands[at], c);
    const struct series *s = (const void *)&c->operands[c->count];
    for (word left = c->series_count; left; left--, s++) {
        word address = s->values + (word)(run->execution - s->origin) * s->stride;
        w[s->operand] += s->is_offset ? *(const word *)address : address;
    }
#define WITH(...) ((int (*)(handle, word, word, word, word, __VA_ARGS__))c->function)
    switch (c->count) {
    case 4: return WITH(EVENTS)(queue, w[0], w[1], w[2], w[3], ORDER);
    case 5: return WITH(word, EVENTS)(queue, w[0], w[1], w[2], w[3], w[4], ORDER);
    case 9:
        return WITH(word, word, word, word, word, EVENTS)(
            queue, w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], ORDER);
    }
    return CL_INVALID_VALUE;
}

static int read_scalar(struct run *run, const struct read_scalar *r, handle queue, EVENTS_NAMED) {
    struct stream *stream = run->stream;
    uint64_t *bits = &stream->log[stream->executions * stream->columns + r->column];
    *bits = 0;
    int code = cl.EnqueueReadBuffer(queue, (handle)value_of(&r->memory, r), 1, r->offset, r->size, bits, ORDER);
    stream->registers[r->result] = number_in(*bits, r->type, r->size);
    return code;
}

/* A row of the log ends with the registers that its execution begins with. */
static void log_carried(struct stream *stream) {
    uint64_t *end = &stream->log[(stream->executions + 1) * stream->columns];
    memcpy(end - stream->carried, stream->registers, stream->carried * sizeof(double));
}

static void forget_slots(struct run *run) {
    for (size_t at = 0; at < run->kernel_count; at++) run->arguments[at].are_slots_stale = 1;
}

static int issue(struct run *run, const struct entry *entry, unsigned count, handle *event) {
    const struct queue *on = &run->queues[entry->queue];
    const word *row = entry->row == NO_ROW ? NULL : run->rows[entry->row];
    const handle *waits = count ? run->waits : NULL;
    if (row && *row == CALL) return call(run, (const void *)row, on->queue, ORDER);
    if (row && *row == READ_SCALAR) return read_scalar(run, (const void *)row, on->queue, ORDER);
    if (row && *row == EVALUATE) {
        const struct evaluate *e = (const void *)row;
        if (!evaluate(e, run->stream->registers)) return run->stream->exit = e->exit, HAS_LEFT;
        forget_slots(run);
    }
    if (!row || *row != LAUNCH) return count || event ? join(on, ORDER) : 0;
    const struct launch *k = (const void *)row;
    int code = set_arguments(run, k), has_offset = k->offset[0] || k->offset[1] || k->offset[2];
    return code ? code : cl.EnqueueNDRangeKernel(
        on->queue, run->kernels[k->kernel], (unsigned)k->dimensions, has_offset ? k->offset : NULL,
        k->global, k->local[0] ? k->local : NULL, ORDER);
}

static unsigned gather_waits(struct run *run, const struct entry *entry) {
    unsigned count = 0;
    for (; count < (run->head ? run->shared_gate_count : run->gate_count); count++)
        run->waits[count] = run->gates[count];
    if (entry == run->entries && run->head && !run->queues[0].in_order)
        run->waits[count++] = run->events[run->entry_count - 1]; /* of the execution before */
    for (uint32_t i = 0; i < entry->wait_count; i++)
        run->waits[count++] = run->events[run->entry_waits[entry->first_wait + i]];
    return count;
}

static int hold(struct run *run, handle event) {
    if (run->held_count == run->held_capacity) {
        handle *larger = realloc(run->held, (2 * run->held_capacity + 4) * sizeof(handle));
        if (!larger) return CL_OUT_OF_HOST_MEMORY;
        run->held = larger;
        run->held_capacity = 2 * run->held_capacity + 4;
    }
    cl.RetainEvent(run->held[run->held_count++] = event);
    return 0;
}

static int enqueue_entry(struct run *run, size_t at, int signals) {
    const struct entry *entry = &run->entries[at];
    handle event = NULL;
    signals |= entry->flags & SIGNALS || run->flags & (HOLD_UNTIL_BEGUN | KEEP_EVENTS);
    signals |= !run->head && !(run->flags & NO_FIRST_EVENT);
    int code = issue(run, entry, gather_waits(run, entry), signals ? &event : NULL);
    run->failed_entry = at;
    run->issued++;
    if (code) return code;
    if (run->events[at]) cl.ReleaseEvent(run->events[at]);
    run->events[at] = event;
    if (!run->head) replace_event(&run->head, event);
    else if (run->flags & HOLD_UNTIL_BEGUN) code = hold(run, event);
    if (run->flags & HOLD_UNTIL_BEGUN && has_begun(run)) run->flags &= ~HOLD_UNTIL_BEGUN;
    if (entry->flags & FLUSHES) flush(run, entry->queue, 1);
    return code;
}

static int is_interrupted(struct run *run) {
    PyEval_RestoreThread(run->python);
    int failed = PyErr_CheckSignals();
    run->python = PyEval_SaveThread();
    return failed;
}

/* Waits for the window before the last, unless the run may be behind an unset user event.
 * The window grows while that takes little time, so Ctrl-C leaves little work queued. */
static int pace(struct run *run, handle latest, int may_stop) {
    int sleeps = 0;
    flush(run, 0, run->queue_count);
    while (run->checkpoint && status_of(run->checkpoint) > 0) {
        if (++sleeps > SLEEPS_UNBEGUN && !(run->flags & MAY_BLOCK) && !has_begun(run)) {
            if (may_stop && run->flags & MAY_STOP_EARLY && run->issued > BACKLOG) return 1;
            break;
        }
        if (may_stop && sleeps % SLEEPS_SLOW == 0 && is_interrupted(run)) return -1;
        PyThread_acquire_lock_timed(never_free, SLEEP_MICROSECONDS, 1);
    }
    if (sleeps < SLEEPS_SLOW && run->window < LAST_WINDOW) run->window *= 2;
    replace_event(&run->checkpoint, latest);
    return may_stop && is_interrupted(run);
}

static const char *next_row(const struct stream *stream) {
    return stream->rows + stream->executions % stream->period * stream->stride;
}

static void bind_row(struct run *run, const struct stream *stream) {
    memcpy(stream->block, next_row(stream), stream->block_size);
    forget_slots(run);
}

/* Reads the stream's flag on the host, since no command can keep a later one from running. */
static int read_flag(struct run *run, struct stream *stream, handle latest) {
    word place[2], is_set = 0;
    memcpy(place, next_row(stream) + stream->block_size, sizeof place);
    flush(run, 1, run->queue_count - 1);
    int code = cl.EnqueueReadBuffer(run->queues[0].queue, (handle)place[0], 1, place[1],
                                    stream->flag_size, stream->reading, 1, &latest, NULL);
    for (word at = 0; at < stream->flag_size; at++) is_set |= (stream->reading[at] & stream->mask[at]) != 0;
    stream->has_stopped |= is_set != stream->goes_on_if;
    return code;
}

/* A loop that waits in each execution is never paced, so it has to look for signals by itself. */
static void look_for_signals(struct run *run, struct stream *stream) {
    time_t now = time(NULL);
    int is_due = now != run->signals_checked_at || stream->executions % READS_PER_SIGNAL_CHECK == 0;
    if (is_due && is_interrupted(run)) stream->has_stopped = 1;
    run->signals_checked_at = now;
}

/* Ends a run that has been left in mid-execution, with a marker for its last event. */
static int leave(struct run *run) {
    handle event = NULL;
    int code = join(&run->queues[0], 0, NULL, &event);
    run->stream->has_stopped = 1;
    if (!run->head) replace_event(&run->head, event);
    replace_event(&run->events[run->entry_count - 1], event);
    replace_event(&event, NULL);
    return code;
}

static int repeat(struct run *run, size_t first, size_t last, uint64_t count, uint64_t batch, int signals);

/* Enqueues entries `first` to `last` once. That stands for `batch` passes over them. */
static int pass(struct run *run, size_t first, size_t last, uint64_t batch, int last_signals) {
    int code = 0;
    for (size_t at = first; at <= last && !code; at++) {
        size_t end = run->entries[at].body_end;
        run->batch = batch;
        if (!end) {
            code = enqueue_entry(run, at, at == last && last_signals);
            continue;
        }
        const struct repeat *body = (const void *)run->rows[run->entries[at].row];
        word count = value_of(&body->count, body);
        if (!(code = enqueue_entry(run, at, !count)))
            code = repeat(run, at + 1, end, count, body->batch, end == last && last_signals);
        for (size_t skipped = at + 1; !count && skipped <= end; skipped++)
            replace_event(&run->events[skipped], run->events[at]);
        at = end;
    }
    return code;
}

/* Enqueues `count` passes over the whole schedule, which are executions, or over the body that
 * follows the entry `first - 1`. */
static int repeat(struct run *run, size_t first, size_t last, uint64_t count, uint64_t batch, int signals) {
    int is_whole = first == 0, is_long = count > PACED / (is_whole ? run->commands : last - first + 1);
    struct stream *stream = is_whole ? run->stream : NULL;
    int has_flag = stream && stream->flag_size, waits = has_flag || (stream && stream->registers);
    for (uint64_t paced_at = run->issued; count;) {
        uint64_t now = stream ? 1 : batch < count ? batch : count;
        count -= now;
        int paces = count && !waits && (is_long || run->issued > PACED) &&
                    run->issued + last - first + 1 - paced_at >= run->window;
        int is_awaited = count ? is_whole && !run->queues[0].in_order : signals;
        if (stream && stream->block_size) bind_row(run, stream);
        if (stream && stream->carried) log_carried(stream);
        int code = pass(run, first, last, now, paces || is_awaited || has_flag);
        if (code) return code == HAS_LEFT ? leave(run) : code;
        if (is_whole) run->execution += now;
        else replace_event(&run->events[first - 1], run->events[last]); /* the next pass follows it */
        if (has_flag) code = read_flag(run, stream, run->events[last]);
        if (waits) look_for_signals(run, stream);
        if (stream) stream->executions++;
        if (code || (stream && stream->has_stopped)) return code;
        if (paces && pace(run, run->events[last], is_whole)) break;
        if (paces) paced_at = run->issued;
    }
    return 0;
}

static PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!type) return Py_NewRef(Py_None);
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_DECREF(type);
    Py_XDECREF(traceback);
    return value;
}

/* _loop.pyi describes the arguments. The caller's lock keeps the rows and slots from changing. */
static PyObject *run(PyObject *module, PyObject *args) {
    struct run run = {.window = FIRST_WINDOW};
    PyObject *rows, *entries, *entry_waits, *kernels, *queues, *gates, *workspace;
    Py_ssize_t shared_gate_count;
    unsigned long long counter, stream, batch, count, commands;
    if (!PyArg_ParseTuple(args, "O!SSYSSnKKKKKiiY", &PyList_Type, &rows, &entries, &entry_waits, &kernels,
                          &queues, &gates, &shared_gate_count, &counter, &stream, &batch, &count, &commands,
                          &run.flags, &run.begun_status, &workspace))
        return NULL;
    run.entries = (const void *)PyBytes_AsString(entries);
    run.entry_waits = (const void *)PyBytes_AsString(entry_waits);
    run.kernels = (const void *)PyByteArray_AsString(kernels);
    run.queues = (const void *)PyBytes_AsString(queues);
    run.gates = (const void *)PyBytes_AsString(gates);
    run.entry_count = (size_t)PyBytes_Size(entries) / sizeof(struct entry);
    run.queue_count = (size_t)PyBytes_Size(queues) / sizeof(struct queue);
    run.gate_count = (size_t)PyBytes_Size(gates) / sizeof(handle);
    run.shared_gate_count = (size_t)shared_gate_count;
    run.commands = commands;
    run.stream = (struct stream *)(uintptr_t)stream;
    uint64_t *executions = (uint64_t *)(uintptr_t)counter;
    if (executions) run.execution = *executions;

    /* A large malloc here would make glibc coalesce the driver's free lists: 10% of a replay. */
    size_t row_count = (size_t)PyList_Size(rows);
    run.kernel_count = (size_t)PyByteArray_Size(kernels) / sizeof(handle);
    size_t kernel_bytes = run.kernel_count * sizeof(struct arguments);
    size_t words = row_count + 2 * run.entry_count + run.gate_count + 1;
    Py_ssize_t needed = (Py_ssize_t)(words * sizeof(word) + kernel_bytes);
    int is_new = PyByteArray_Size(workspace) < needed;
    if (is_new && PyByteArray_Resize(workspace, needed)) return NULL;
    run.arguments = (void *)PyByteArray_AsString(workspace);
    run.rows = (void *)(run.arguments + run.kernel_count);
    run.events = memset(run.rows + row_count, 0, run.entry_count * sizeof(handle));
    run.waits = run.events + run.entry_count;
    /* Unless it is new, the workspace has the rows and the arguments of this table's last run. */
    if (is_new) memset(run.arguments, 0, kernel_bytes);
    else forget_slots(&run);
    for (size_t i = 0; is_new && i < row_count; i++)
        run.rows[i] = (const void *)PyBytes_AsString(PyList_GetItem(rows, (Py_ssize_t)i));

    run.python = PyEval_SaveThread();
    handle tail = NULL;
    int code = repeat(&run, 0, run.entry_count - 1, count, batch, !(run.flags & NO_LAST_EVENT));
    if (code) memset(run.arguments, 0, kernel_bytes); /* a launch may have set only some */
    flush(&run, 0, run.queue_count);
    if (!code && run.events[run.entry_count - 1] != run.head)
        replace_event(&tail, run.events[run.entry_count - 1]);
    for (size_t at = 0; at < run.entry_count; at++) {
        if (!code && run.flags & KEEP_EVENTS) code = hold(&run, run.events[at]);
        replace_event(&run.events[at], NULL);
    }
    replace_event(&run.checkpoint, NULL);
    PyEval_RestoreThread(run.python);
    if (executions) *executions = run.execution;

    PyObject *interruption = take_exception();
    PyObject *held = PyBytes_FromStringAndSize((char *)run.held, run.held_count * sizeof(handle));
    free(run.held);
    return Py_BuildValue("inNNNN", code, (Py_ssize_t)run.failed_entry, PyLong_FromVoidPtr(run.head),
                         PyLong_FromVoidPtr(tail), held, interruption);
}

static PyObject *release_events(PyObject *module, PyObject *packed) {
    const handle *events = (const void *)PyBytes_AsString(packed);
    if (!events) return NULL;
    for (size_t i = 0; i < (size_t)PyBytes_Size(packed) / sizeof(handle); i++)
        cl.ReleaseEvent(events[i]);
    return Py_NewRef(Py_None);
}

static void *look_up(PyObject *address_of, const char *name) {
    PyObject *number = PyErr_Occurred() ? NULL : PyObject_CallFunction(address_of, "s", name);
    void *address = number ? PyLong_AsVoidPtr(number) : NULL;
    Py_XDECREF(number);
    return address;
}

static PyObject *bind(PyObject *module, PyObject *address_of) {
#define BIND(name, ...) cl.name = (int (*)(__VA_ARGS__))look_up(address_of, "cl" #name);
    OPENCL(BIND)
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"bind", bind, METH_O, NULL},
    {"run", run, METH_VARARGS, NULL},
    {"release_events", release_events, METH_O, NULL},
    {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_loop", .m_methods = methods};

PyMODINIT_FUNC PyInit__loop(void) {
    if (!(never_free = PyThread_allocate_lock())) return PyErr_NoMemory();
    PyThread_acquire_lock(never_free, WAIT_LOCK);
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddIntConstant(module, "BACKLOG", BACKLOG)) Py_CLEAR(module);
    return module;
}
