/* The replay loop: walks a schedule of table rows and enqueues them, without the GIL.
 * The rows come from cmdbuf/commands, the schedule from replay/table.py. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef size_t word;
typedef void *handle;
typedef const word *sizes;

#define EVENTS unsigned, const handle *, handle *
#define OPENCL(X) \
    X(SetKernelArg, handle, unsigned, size_t, const void *) \
    X(SetKernelArgSVMPointer, handle, unsigned, const void *) \
    X(SetKernelExecInfo, handle, unsigned, size_t, const void *) \
    X(EnqueueNDRangeKernel, handle, handle, unsigned, sizes, sizes, sizes, EVENTS) \
    X(EnqueueFillBuffer, handle, handle, const void *, size_t, size_t, size_t, EVENTS) \
    X(EnqueueCopyBuffer, handle, handle, handle, size_t, size_t, size_t, EVENTS) \
    X(EnqueueCopyBufferRect, handle, handle, handle, sizes, sizes, sizes, \
      size_t, size_t, size_t, size_t, EVENTS) \
    X(EnqueueReadBuffer, handle, handle, unsigned, size_t, size_t, void *, EVENTS) \
    X(EnqueueWriteBuffer, handle, handle, unsigned, size_t, size_t, const void *, EVENTS) \
    X(EnqueueFillImage, handle, handle, const void *, sizes, sizes, EVENTS) \
    X(EnqueueCopyImage, handle, handle, handle, sizes, sizes, sizes, EVENTS) \
    X(EnqueueCopyBufferToImage, handle, handle, handle, size_t, sizes, sizes, EVENTS) \
    X(EnqueueCopyImageToBuffer, handle, handle, handle, sizes, sizes, size_t, EVENTS) \
    X(EnqueueSVMMemFill, handle, void *, const void *, size_t, size_t, EVENTS) \
    X(EnqueueSVMMemcpy, handle, unsigned, void *, const void *, size_t, EVENTS) \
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
enum opcode {
    NOTHING, LAUNCH, FILL_BUFFER, COPY_BUFFER, COPY_RECT, READ_BUFFER, WRITE_BUFFER,
    FILL_IMAGE, COPY_IMAGE, BUFFER_TO_IMAGE, IMAGE_TO_BUFFER, FILL_SVM, COPY_SVM
};
enum setting_kind { VALUE, LOCAL, SVM, EXEC_INFO, SERIES, EXECUTION, BATCH };
enum step_flag { SIGNALS = 1, FLUSHES = 2 };
enum run_flag { MAY_FLUSH = 1, HOLD_UNTIL_BEGUN = 2, HOLD_ALL = 4 };
#define NO_ROW UINT32_MAX

/* A run longer than PACED commands stays at most two windows ahead of the device. */
enum { PACED = 8192, FIRST_WINDOW = 16, LAST_WINDOW = 2048 };
enum { NAP_MICROSECONDS = 100, NAPS_UNBEGUN = 16, NAPS_SLOW = 128 };
static PyThread_type_lock never_free; /* waiting for it is a sleep on every system */

struct lane { handle queue; word in_order, is_legacy; handle scratch; };
struct setting { word kind, index, size, length, data[]; };
struct launch { word slot, settings, dimensions, global[3], local[3], offset[3], rest[]; };
struct step { uint32_t row, lane, flags, wait_count, waits[]; };

struct run {
    sizes *rows;
    const struct step *schedule;
    const handle *kernels, *gates;
    const struct lane *lanes;
    size_t step_count, lane_count, gate_count, guard_count;
    uint64_t execution, batch;
    int flags, begun_status;

    const struct launch **last_launch; /* by kernel slot: whose arguments it has now */
    handle *events, *waits, *held;
    size_t held_count, held_room, failed_step;
    handle head, tail, checkpoint;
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
    for (size_t lane = first; run->flags & MAY_FLUSH && lane < first + count; lane++)
        cl.Flush(run->lanes[lane].queue);
}

static const struct setting *next_setting(const struct setting *setting) {
    return (const void *)(setting->data + (setting->length + sizeof(word) - 1) / sizeof(word));
}

static int apply(const struct run *run, handle kernel, const struct setting *s) {
    unsigned index = (unsigned)s->index;
    switch (s->kind) {
    case VALUE: return cl.SetKernelArg(kernel, index, s->size, s->data);
    case LOCAL: return cl.SetKernelArg(kernel, index, s->size, NULL);
    case SVM: return cl.SetKernelArgSVMPointer(kernel, index, (void *)s->data[0]);
    case EXEC_INFO: return cl.SetKernelExecInfo(kernel, index, s->size, s->data);
    case SERIES:
        return cl.SetKernelArg(kernel, index, s->size,
                               (char *)s->data[0] + (run->execution - s->data[1]) * s->size);
    case EXECUTION: return cl.SetKernelArg(kernel, index, s->size, &run->execution);
    case BATCH: return cl.SetKernelArg(kernel, index, s->size, &run->batch);
    }
    return CL_INVALID_VALUE;
}

/* Sets only what differs from the kernel's last launch in this run. */
static int set_arguments(struct run *run, const struct launch *launch) {
    const struct launch *last = run->last_launch[launch->slot];
    const struct setting *wanted = (const void *)launch->rest;
    const struct setting *had = last && last->settings == launch->settings
                                    ? (const void *)last->rest : NULL;
    run->last_launch[launch->slot] = launch;
    for (word left = launch->settings; left; left--) {
        int is_set = had && wanted->kind < EXEC_INFO && had->length == wanted->length &&
                     !memcmp(had, wanted, sizeof *had + had->length);
        int code = is_set ? 0 : apply(run, run->kernels[launch->slot], wanted);
        if (code) return code;
        wanted = next_setting(wanted);
        had = had ? next_setting(had) : NULL;
    }
    return 0;
}

static int join(const struct lane *lane, unsigned count, const handle *waits, handle *event) {
    static const uint32_t zero;
    if (lane->scratch)
        return cl.EnqueueFillBuffer(lane->queue, lane->scratch, &zero, 4, 0, 4, count, waits, event);
    if (!lane->is_legacy) return cl.EnqueueMarkerWithWaitList(lane->queue, count, waits, event);
    int code = count ? cl.EnqueueWaitForEvents(lane->queue, count, waits) : 0;
    return code || !event ? code : cl.EnqueueMarker(lane->queue, event);
}

static int issue(struct run *run, const struct step *step, unsigned count, handle *event) {
    static const word nothing[] = {NOTHING};
    const struct lane *lane = &run->lanes[step->lane];
    const word *row = step->row == NO_ROW ? nothing : run->rows[step->row], *w = row + 1;
    const handle *waits = count ? run->waits : NULL;
    handle queue = lane->queue;
#define H(i) ((handle)w[i])
#define ORDER count, waits, event
    switch (*row) {
    case NOTHING: return count || event ? join(lane, ORDER) : 0;
    case LAUNCH: {
        const struct launch *k = (const void *)w;
        int code = set_arguments(run, k), has_offset = k->offset[0] || k->offset[1] || k->offset[2];
        return code ? code : cl.EnqueueNDRangeKernel(
            queue, run->kernels[k->slot], (unsigned)k->dimensions, has_offset ? k->offset : NULL,
            k->global, k->local[0] ? k->local : NULL, ORDER);
    }
    case FILL_BUFFER: return cl.EnqueueFillBuffer(queue, H(0), w + 4, w[3], w[1], w[2], ORDER);
    case COPY_BUFFER: return cl.EnqueueCopyBuffer(queue, H(0), H(1), w[2], w[3], w[4], ORDER);
    case COPY_RECT:
        return cl.EnqueueCopyBufferRect(queue, H(0), H(1), w + 2, w + 5, w + 8,
                                        w[11], w[12], w[13], w[14], ORDER);
    case READ_BUFFER: return cl.EnqueueReadBuffer(queue, H(0), 0, w[1], w[2], H(3), ORDER);
    case WRITE_BUFFER: return cl.EnqueueWriteBuffer(queue, H(0), 0, w[1], w[2], H(3), ORDER);
    case FILL_IMAGE: return cl.EnqueueFillImage(queue, H(0), w + 7, w + 1, w + 4, ORDER);
    case COPY_IMAGE: return cl.EnqueueCopyImage(queue, H(0), H(1), w + 2, w + 5, w + 8, ORDER);
    case BUFFER_TO_IMAGE:
        return cl.EnqueueCopyBufferToImage(queue, H(1), H(0), w[2], w + 3, w + 6, ORDER);
    case IMAGE_TO_BUFFER:
        return cl.EnqueueCopyImageToBuffer(queue, H(0), H(1), w + 3, w + 6, w[2], ORDER);
    case FILL_SVM: return cl.EnqueueSVMMemFill(queue, H(0), w + 3, w[2], w[1], ORDER);
    case COPY_SVM: return cl.EnqueueSVMMemcpy(queue, 0, H(0), H(1), w[2], ORDER);
    }
    return CL_INVALID_VALUE;
}

static unsigned gather_waits(struct run *run, const struct step *step) {
    unsigned count = 0;
    for (; count < (run->head ? run->guard_count : run->gate_count); count++)
        run->waits[count] = run->gates[count];
    if (step == run->schedule && run->tail && !run->lanes[0].in_order)
        run->waits[count++] = run->tail; /* of the execution before */
    for (uint32_t i = 0; i < step->wait_count; i++) run->waits[count++] = run->events[step->waits[i]];
    return count;
}

static int hold(struct run *run, handle event) {
    if (run->held_count == run->held_room) {
        handle *larger = realloc(run->held, (2 * run->held_room + 4) * sizeof(handle));
        if (!larger) return CL_OUT_OF_HOST_MEMORY;
        run->held = larger;
        run->held_room = 2 * run->held_room + 4;
    }
    cl.RetainEvent(run->held[run->held_count++] = event);
    return 0;
}

static int execute(struct run *run, int needs_tail) {
    const struct step *step = run->schedule;
    size_t at, last = run->step_count - 1;
    int code = 0;
    for (at = 0; at <= last && !code; at++, step = (const void *)(step->waits + step->wait_count)) {
        int holds = run->flags & (HOLD_UNTIL_BEGUN | HOLD_ALL);
        int signals = step->flags & SIGNALS || holds || !run->head || (at == last && needs_tail);
        handle *event = &run->events[at];
        *event = NULL;
        if ((code = issue(run, step, gather_waits(run, step), signals ? event : NULL))) {
            *event = NULL;
            run->failed_step = at;
            continue;
        }
        if (!run->head) replace_event(&run->head, *event);
        else if (holds) code = hold(run, *event);
        if (run->flags & HOLD_UNTIL_BEGUN && has_begun(run)) run->flags &= ~HOLD_UNTIL_BEGUN;
        if (step->flags & FLUSHES) flush(run, step->lane, 1);
    }
    replace_event(&run->tail, code ? NULL : run->events[last]);
    while (at--) replace_event(&run->events[at], NULL);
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
static int pace(struct run *run, uint64_t *window) {
    int naps = 0;
    flush(run, 0, run->lane_count);
    while (run->checkpoint && status_of(run->checkpoint) > 0) {
        if (++naps > NAPS_UNBEGUN && !has_begun(run)) break;
        if (naps % NAPS_SLOW == 0 && is_interrupted(run)) return -1;
        PyThread_acquire_lock_timed(never_free, NAP_MICROSECONDS, 1);
    }
    if (naps < NAPS_SLOW && *window < LAST_WINDOW) *window *= 2;
    replace_event(&run->checkpoint, run->tail);
    return is_interrupted(run);
}

static int repeat_executions(struct run *run, uint64_t repeat) {
    uint64_t end = run->execution + repeat, window = FIRST_WINDOW, unpaced = 0;
    int code, is_long = repeat / run->batch > PACED / run->step_count;
    for (;;) {
        int is_last = end - run->execution <= run->batch;
        int paces = is_long && (unpaced += run->step_count) >= window;
        if (is_last) run->batch = end - run->execution;
        if ((code = execute(run, is_last || paces || !run->lanes[0].in_order))) break;
        run->execution += run->batch;
        if (is_last || (paces && pace(run, &window))) break;
        if (paces) unpaced = 0;
    }
    replace_event(&run->checkpoint, NULL);
    flush(run, 0, run->lane_count);
    return code;
}

static PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (!type) Py_RETURN_NONE;
    PyErr_NormalizeException(&type, &value, &traceback);
    Py_DECREF(type);
    Py_XDECREF(traceback);
    return value;
}

/* _loop.pyi describes the arguments. The caller's lock keeps the rows from changing. */
static PyObject *run(PyObject *module, PyObject *args) {
    struct run run = {0};
    PyObject *rows, *schedule, *kernels, *lanes, *gates, *scratch;
    Py_ssize_t step_count, guard_count;
    unsigned long long execution, batch, repeat;
    if (!PyArg_ParseTuple(args, "O!SnYSSnKKKiiY", &PyList_Type, &rows, &schedule, &step_count,
                          &kernels, &lanes, &gates, &guard_count, &execution, &batch, &repeat,
                          &run.flags, &run.begun_status, &scratch))
        return NULL;
    run.schedule = (const void *)PyBytes_AsString(schedule);
    run.kernels = (const void *)PyByteArray_AsString(kernels);
    run.lanes = (const void *)PyBytes_AsString(lanes);
    run.gates = (const void *)PyBytes_AsString(gates);
    run.lane_count = (size_t)PyBytes_Size(lanes) / sizeof(struct lane);
    run.gate_count = (size_t)PyBytes_Size(gates) / sizeof(handle);
    run.step_count = (size_t)step_count;
    run.guard_count = (size_t)guard_count;
    run.execution = execution;
    run.batch = batch;

    /* A large malloc here would make glibc coalesce the driver's free lists: 10% of a replay. */
    size_t row_count = (size_t)PyList_Size(rows), kernel_bytes = (size_t)PyByteArray_Size(kernels);
    size_t words = row_count + 2 * run.step_count + run.gate_count + 1;
    Py_ssize_t needed = (Py_ssize_t)(words * sizeof(word) + kernel_bytes);
    if (PyByteArray_Size(scratch) < needed && PyByteArray_Resize(scratch, needed)) return NULL;
    run.rows = (sizes *)PyByteArray_AsString(scratch);
    run.events = (handle *)(run.rows + row_count);
    run.waits = run.events + run.step_count;
    run.last_launch = memset(run.rows + words, 0, kernel_bytes);
    for (size_t i = 0; i < row_count; i++)
        run.rows[i] = (const void *)PyBytes_AsString(PyList_GetItem(rows, (Py_ssize_t)i));

    run.python = PyEval_SaveThread();
    int code = repeat_executions(&run, repeat);
    if (run.tail == run.head) replace_event(&run.tail, NULL);
    PyEval_RestoreThread(run.python);

    PyObject *interruption = take_exception();
    PyObject *held = PyBytes_FromStringAndSize((char *)run.held, run.held_count * sizeof(handle));
    free(run.held);
    return Py_BuildValue("inKNNNN", code, (Py_ssize_t)run.failed_step,
                         (unsigned long long)run.execution, PyLong_FromVoidPtr(run.head),
                         PyLong_FromVoidPtr(run.tail), held, interruption);
}

static PyObject *release_events(PyObject *module, PyObject *packed) {
    const handle *events = (const void *)PyBytes_AsString(packed);
    if (!events) return NULL;
    for (size_t i = 0; i < (size_t)PyBytes_Size(packed) / sizeof(handle); i++)
        cl.ReleaseEvent(events[i]);
    Py_RETURN_NONE;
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
    return PyModule_Create(&definition);
}
