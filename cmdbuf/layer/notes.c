/* What the layer remembers about the program's objects: the arguments of its kernels, which
 * OpenCL cannot be asked for, and which of its events stand for submissions. */
#include "shim.h"
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { KERNEL_REFERENCE_COUNT = 0x1192, PROFILING_START = 0x1282 };
enum { EVENT_COMMAND_TYPE = 0x11D1, EVENT_REFERENCE_COUNT = 0x11D2, EVENT_STATUS = 0x11D3, EVENT_CONTEXT = 0x11D4 };

struct subject { struct subject *next; handle object; struct note *notes; };

enum { BUCKETS = 16381 };
static struct subject *buckets[BUCKETS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static struct subject **find(handle object) {
    struct subject **place = &buckets[(word)object % BUCKETS];
    while (*place && (*place)->object != object) place = &(*place)->next;
    return place;
}

static int store(handle object, word kind, word index, size_t size, const void *data) {
    struct subject **subject = find(object);
    if (!*subject && !(*subject = calloc(1, sizeof **subject))) return CL_OUT_OF_HOST_MEMORY;
    (*subject)->object = object;
    struct note **place = &(*subject)->notes;
    while (*place && ((*place)->index != index || ((*place)->kind == EXEC_INFO) != (kind == EXEC_INFO)))
        place = &(*place)->next;
    struct note *note = *place;
    if (!note || note->size != size || note->kind != kind) {
        struct note *following = note ? note->next : NULL;
        if (!(note = realloc(note, sizeof *note + (data ? size : 0)))) return CL_OUT_OF_HOST_MEMORY;
        *note = (struct note){following, kind, index, size};
        *place = note;
    }
    if (data) memcpy(note->data, data, size);
    return 0;
}

EXPORT int cmdbuf_note(handle object, word kind, word index, size_t size, const void *data) {
    pthread_mutex_lock(&lock);
    int code = store(object, kind, index, size, data);
    pthread_mutex_unlock(&lock);
    return code;
}

/* Returns an object's notes. They stay valid while nobody sets an argument, which OpenCL leaves
 * to the program to ensure. */
EXPORT const struct note *cmdbuf_notes(handle object) {
    pthread_mutex_lock(&lock);
    const struct subject *subject = *find(object);
    const struct note *notes = subject ? subject->notes : NULL;
    pthread_mutex_unlock(&lock);
    return notes;
}

EXPORT void cmdbuf_forget(handle object) {
    pthread_mutex_lock(&lock);
    struct subject **place = find(object), *subject = *place;
    if (subject) *place = subject->next;
    pthread_mutex_unlock(&lock);
    for (struct note *note; subject && (note = subject->notes); free(note)) subject->notes = note->next;
    free(subject);
}

int read_note(handle object, enum kind kind, void *data) {
    pthread_mutex_lock(&lock);
    const struct subject *subject = *find(object);
    int is_noted = subject && subject->notes && subject->notes->kind == kind;
    if (is_noted) memcpy(data, subject->notes->data, subject->notes->size);
    pthread_mutex_unlock(&lock);
    return is_noted;
}

int SetKernelArg(handle kernel, unsigned index, size_t size, const void *value) {
    int code = next.SetKernelArg(kernel, index, size, value);
    return code ? code : cmdbuf_note(kernel, value ? VALUE : NO_VALUE, index, size, value);
}

/* Vendors' setters are not in the dispatch table, so the program is given a wrapper for each.
 * A wrapper passes on as many words as any of them takes. */
typedef int vendor_setter(handle kernel, word index, word a, word b);
struct vendor_pointer { vendor_setter *set; word pointer; };
#define WRAPPERS(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11)
#define ONE_MORE(n) +1
enum { WRAPPER_COUNT = WRAPPERS(ONE_MORE) };
static struct wrapped { vendor_setter *set; int takes_pointer; } wrapped[WRAPPER_COUNT];

static int set_by_vendor(const struct wrapped *setter, handle kernel, word index, word a, word b) {
    int code = setter->set(kernel, index, a, b);
    if (code) return code;
    if (!setter->takes_pointer) return cmdbuf_note(kernel, UNKNOWN_SETTER, (word)-1, 0, NULL);
    struct vendor_pointer argument = {setter->set, a};
    return cmdbuf_note(kernel, VENDOR_POINTER, (unsigned)index, sizeof argument, &argument);
}

#define DEFINE_WRAPPER(n) \
    static int wrapper##n(handle kernel, word index, word a, word b) { \
        return set_by_vendor(&wrapped[n], kernel, index, a, b); \
    }
#define LIST_WRAPPER(n) wrapper##n,
WRAPPERS(DEFINE_WRAPPER)

/* The name of a vendor's enqueue function that the program has looked up, if any. Its work would
 * not be reported to a capture. */
EXPORT char cmdbuf_vendors_enqueue[64];

void *observed(const char *name, void *function) {
    static vendor_setter *const wrappers[] = {WRAPPERS(LIST_WRAPPER)};
    if (function && !strncmp(name, "clEnqueue", strlen("clEnqueue")))
        strncpy(cmdbuf_vendors_enqueue, name, sizeof cmdbuf_vendors_enqueue - 1);
    if (!function || strncmp(name, "clSetKernel", strlen("clSetKernel"))) return function;
    int takes_pointer = !strcmp(name, "clSetKernelArgDevicePointerEXT") ||
                        !strcmp(name, "clSetKernelArgMemPointerINTEL") ||
                        !strcmp(name, "clSetKernelArgSVMPointerARM");
    int n = 0;
    pthread_mutex_lock(&lock);
    while (n < WRAPPER_COUNT && wrapped[n].set && (void *)wrapped[n].set != function) n++;
    if (n < WRAPPER_COUNT && !wrapped[n].set)
        wrapped[n] = (struct wrapped){(vendor_setter *)function, takes_pointer};
    pthread_mutex_unlock(&lock);
    return n < WRAPPER_COUNT ? (void *)wrappers[n] : NULL;
}

int SetKernelArgSVMPointer(handle kernel, unsigned index, const void *pointer) {
    struct vendor_pointer meant; /* by a replay: see arguments.py */
    if (read_note((handle)pointer, STAND_IN, &meant)) return meant.set(kernel, index, meant.pointer, 0);
    int code = next.SetKernelArgSVMPointer(kernel, index, pointer);
    return code ? code : cmdbuf_note(kernel, SVM, index, sizeof pointer, &pointer);
}

int SetKernelExecInfo(handle kernel, unsigned name, size_t size, const void *value) {
    if (!size) value = NULL; /* Intel takes an empty list in no other form, and a replay's has an address */
    int code = next.SetKernelExecInfo(kernel, name, size, value);
    return code ? code : cmdbuf_note(kernel, EXEC_INFO, name, value ? size : 0, value);
}

/* A new kernel may have the address of one whose last release the driver made itself. */
handle CreateKernel(handle program, const char *name, int *code) {
    handle kernel = next.CreateKernel(program, name, code);
    cmdbuf_forget(kernel);
    if (kernel) keep_program(program);
    return kernel;
}

int CreateKernelsInProgram(handle program, unsigned room, handle *kernels, unsigned *count) {
    unsigned made = 0;
    int code = next.CreateKernelsInProgram(program, room, kernels, &made);
    for (unsigned i = 0; !code && kernels && i < made; i++) cmdbuf_forget(kernels[i]);
    if (!code) keep_program(program);
    if (count && !code) *count = made;
    return code;
}

handle CloneKernel(handle kernel, int *code) {
    handle clone = next.CloneKernel(kernel, code);
    cmdbuf_forget(clone);
    for (const struct note *n = clone ? cmdbuf_notes(kernel) : NULL; n; n = n->next)
        cmdbuf_note(clone, n->kind, n->index, n->size, n->kind == NO_VALUE ? NULL : n->data);
    return clone;
}

int ReleaseKernel(handle kernel) {
    unsigned count;
    if (kernel && !next.GetKernelInfo(kernel, KERNEL_REFERENCE_COUNT, sizeof count, &count, NULL) &&
        count == 1)
        cmdbuf_forget(kernel);
    return next.ReleaseKernel(kernel);
}

/* The events given to the program, oldest first, with the first of each submission. Holding an
 * event keeps its address from being reused while it has a note. */
static struct given { struct given *next; handle event, first; } *oldest, *newest;

static void put_last(struct given *given) {
    pthread_mutex_lock(&lock);
    given->next = NULL;
    newest = *(oldest ? &newest->next : &oldest) = given;
    pthread_mutex_unlock(&lock);
}

static struct given *take_oldest(void) {
    pthread_mutex_lock(&lock);
    struct given *given = oldest;
    if (given) oldest = given->next;
    pthread_mutex_unlock(&lock);
    return given;
}

/* Releases the events that only we hold. Each sweep stops at its second live one, to cost O(1). */
EXPORT void cmdbuf_sweep_events(void) {
    struct given *given;
    for (int live = 0; live < 2 && (given = take_oldest());) {
        unsigned count = 0;
        next.GetEventInfo(given->event, EVENT_REFERENCE_COUNT, sizeof count, &count, NULL);
        if (count != 1) {
            put_last(given);
            live++;
            continue;
        }
        cmdbuf_forget(given->event);
        next.ReleaseEvent(given->event);
        if (given->first != given->event) next.ReleaseEvent(given->first);
        free(given);
    }
}

/* Gives the program a reference to the event that ends a submission. */
EXPORT int cmdbuf_give_event(handle first, handle event, handle *place) {
    cmdbuf_sweep_events();
    cmdbuf_forget(event); /* a captured queue may have had its address */
    struct given *given = malloc(sizeof *given);
    if (!given || cmdbuf_note(event, FIRST_EVENT, 0, sizeof first, &first)) {
        free(given);
        return CL_OUT_OF_HOST_MEMORY;
    }
    *given = (struct given){NULL, event, first};
    if (first != event) next.RetainEvent(first); /* a second reference would look like the program's */
    next.RetainEvent(event);
    put_last(given);
    return next.RetainEvent(*place = event);
}

/* The first event of the submission that `event` ends; NULL for an ordinary event. */
static handle first_event(handle event) {
    handle first;
    return read_note(event, FIRST_EVENT, &first) ? first : NULL;
}

int GetEventInfo(handle event, unsigned name, ANSWER) {
    static const uint32_t command_buffer = 0x12A8;
    if (name == EVENT_COMMAND_TYPE && first_event(event))
        return answer(&command_buffer, sizeof command_buffer, room, value, size);
    int code = next.GetEventInfo(event, name, room, value, size);
    if (!code && name == EVENT_STATUS) /* the program may be polling */
        report_call("WaitForEvents", (word[]){1, (word)&event}, 2, 0, 0);
    return code;
}

int GetEventProfilingInfo(handle event, unsigned name, ANSWER) {
    handle first = name <= PROFILING_START ? first_event(event) : NULL;
    int code = next.GetEventProfilingInfo(event, name, room, value, size);
    return code || !first ? code : next.GetEventProfilingInfo(first, name, room, value, size);
}

/* Returns whether all the events are of the context.
 * Not every driver checks this of a wait list, and in Python it takes 2 us for each event. */
EXPORT int cmdbuf_are_of_context(handle context, unsigned count, const handle *events) {
    handle found = events && count ? context : NULL;
    while (found == context && count--) {
        found = NULL;
        if (events[count]) next.GetEventInfo(events[count], EVENT_CONTEXT, sizeof found, &found, NULL);
    }
    return found == context;
}

/* Counts the user events that are unset or have failed: see shortcut.py. */
EXPORT _Atomic int cmdbuf_incomplete_user_events;

handle CreateUserEvent(handle context, int *code) {
    handle event = next.CreateUserEvent(context, code);
    cmdbuf_incomplete_user_events += event != NULL;
    return event;
}

int SetUserEventStatus(handle event, int status) {
    int code = next.SetUserEventStatus(event, status);
    cmdbuf_incomplete_user_events -= !code && !status;
    return code;
}

struct callback { event_callback *function; void *data; };

static void call_back(handle event, int status, void *data) {
    struct callback *callback = data;
    callback->function(event, status, callback->data);
    free(callback);
    next.ReleaseEvent(event);
}

/* An event keeps its note while its reference count shows that the program may still ask about it.
 * Not every driver counts a pending callback, so we do. */
int SetEventCallback(handle event, int status, event_callback *function, void *data) {
    report_call("SetEventCallback", (word[]){(word)event}, 1, 0, 0);
    if (!function || !first_event(event)) return next.SetEventCallback(event, status, function, data);
    struct callback *callback = malloc(sizeof *callback);
    if (!callback) return CL_OUT_OF_HOST_MEMORY;
    *callback = (struct callback){function, data};
    next.RetainEvent(event);
    int code = next.SetEventCallback(event, status, call_back, callback);
    if (code) {
        free(callback);
        next.ReleaseEvent(event);
    }
    return code;
}
