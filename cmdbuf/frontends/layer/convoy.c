/* Holds back a native call's commands while they are the expected ones, and has all that is held
 * submitted before anything could notice. frontends/native/convoy.py has the rest. */
#include "shim.h"
#include <pthread.h>
#include <string.h>

enum { MEM_FLAGS = 0x1101, MEM_SIZE = 0x1102, MEM_PARENT = 0x1107, USE_HOST_PTR = 8, COPY_HOST_PTR = 32 };
enum { KERNEL_NAME = 0x1190, KERNEL_PROGRAM = 0x1194 };

/* These are as in sites.py and convoy.py. */
enum { LAUNCH, COPY, FILL };
enum { CONSTANT, SCALAR, LOCAL, MEMORY };
enum { CALL_WORDS = 12, MOST_OPERANDS = 256, MOST_KEYS = 4096, MOST_HANDLES = 512, MOST_BYTES = 65536 };
struct operand { word role, size, flags; const char *constant; };
struct command { word part, call[CALL_WORDS]; const char *name; word count; const struct operand *operands; };
EXPORT struct {
    _Atomic word queue, departing_thread;
    void *depart, *give_back;
    word key_count, handle_count, byte_count;
    word key[MOST_KEYS]; /* each part's number, and then the place in `handles` of each of its own */
    handle handles[MOST_HANDLES];
    char scalars[MOST_BYTES];
} cmdbuf_convoy;
#define convoy cmdbuf_convoy

struct given { word size; const void *data; };

static struct { pthread_t thread; const struct command *commands; word count, taken; } expected;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static word about(handle memory, unsigned name) {
    uint64_t answer = 0;
    return memory && !next.GetMemObjectInfo(memory, name, sizeof answer, &answer, NULL) ? answer : (word)-1;
}

/* So that its handle alone tells what it overlaps. */
static int stands_alone(handle memory) {
    return !about(memory, MEM_PARENT) && !(about(memory, MEM_FLAGS) & USE_HOST_PTR);
}

static int has_room(word handles, word bytes) {
    return convoy.key_count + handles < MOST_KEYS && convoy.handle_count + handles <= MOST_HANDLES &&
           convoy.byte_count + bytes <= MOST_BYTES;
}

static void add_memory(handle memory) {
    word at = 0;
    while (at < convoy.handle_count && convoy.handles[at] != memory) at++;
    if (at == convoy.handle_count) next.RetainMemObject(convoy.handles[convoy.handle_count++] = memory);
    convoy.key[convoy.key_count++] = at;
}

static void add_bytes(const void *data, word size) {
    memcpy(convoy.scalars + convoy.byte_count, data, size);
    convoy.byte_count += size;
}

static handle handle_at(const void *data) {
    handle found;
    memcpy(&found, data, sizeof found);
    return found;
}

static int fits(const struct operand *wanted, struct given given) {
    if (!given.data || wanted->role == LOCAL) return !given.data && wanted->role == LOCAL && given.size == wanted->size;
    if (wanted->role != MEMORY)
        return given.size == wanted->size && (wanted->role == SCALAR || !memcmp(given.data, wanted->constant, given.size));
    handle memory = given.size == sizeof memory ? handle_at(given.data) : NULL;
    int has_flags = !((about(memory, MEM_FLAGS) ^ wanted->flags) & ~COPY_HOST_PTR);
    return has_flags && about(memory, MEM_SIZE) == wanted->size && stands_alone(memory);
}

static int take(word queue, const word call[CALL_WORDS], const char *name, word count, const struct given *given) {
    pthread_mutex_lock(&lock);
    int is_due = queue == convoy.queue && expected.taken < expected.count && pthread_equal(expected.thread, pthread_self());
    const struct command *wanted = is_due ? &expected.commands[expected.taken] : NULL;
    int is_it = wanted && wanted->count == count && !memcmp(call, wanted->call, sizeof wanted->call) && !strcmp(name, wanted->name);
    word bytes = 0;
    for (word i = 0; is_it && i < count; i++) is_it = fits(&wanted->operands[i], given[i]), bytes += given[i].size;
    if ((is_it = is_it && has_room(count, bytes))) convoy.key[convoy.key_count++] = wanted->part, expected.taken++;
    for (word i = 0; is_it && i < count; i++)
        if (wanted->operands[i].role == MEMORY) add_memory(handle_at(given[i].data));
        else if (wanted->operands[i].role == SCALAR) add_bytes(given[i].data, given[i].size);
    pthread_mutex_unlock(&lock);
    return is_it;
}

static int take_launch(word queue, handle kernel, word dimensions, const word *const sizes[3]) {
    word call[CALL_WORDS] = {LAUNCH, 0, dimensions}, count = 0;
    struct given arguments[MOST_OPERANDS];
    char name[256];
    if (dimensions > 3 || next.GetKernelInfo(kernel, KERNEL_PROGRAM, sizeof *call, &call[1], NULL) ||
        next.GetKernelInfo(kernel, KERNEL_NAME, sizeof name, name, NULL))
        return 0;
    for (int i = 0; i < 3; i++)
        for (word axis = 0; axis < dimensions; axis++) call[3 + 3 * i + axis] = sizes[i] ? sizes[i][axis] : (word)-1;
    const struct note *notes = cmdbuf_notes(kernel), *n;
    for (n = notes; n; n = n->next) count++;
    for (n = notes; n; n = n->next) {
        if ((n->kind != VALUE && n->kind != NO_VALUE) || n->index >= count || count > MOST_OPERANDS) return 0;
        arguments[n->index] = (struct given){n->size, n->kind == VALUE ? n->data : NULL};
    }
    return take(queue, call, name, count, arguments);
}

int holds_back(const char *name, const word *a) {
    if (a[0] != convoy.queue || !expected.count) return 0;
    if (!strcmp(name, "NDRangeKernel"))
        return take_launch(a[0], (handle)a[1], a[2], (const word *[]){(word *)a[3], (word *)a[4], (word *)a[5]});
    if (!strcmp(name, "CopyBuffer") && a[1] != a[2])
        return take(a[0], (word[CALL_WORDS]){COPY, a[3], a[4], a[5]}, "", 2, (struct given[]){{sizeof *a, &a[1]}, {sizeof *a, &a[2]}});
    if (!strcmp(name, "FillBuffer"))
        return take(a[0], (word[CALL_WORDS]){FILL, a[4], a[5]}, "", 2, (struct given[]){{sizeof *a, &a[1]}, {a[3], (void *)a[2]}});
    return 0;
}

int makes_way(word queue) {
    int is_clear = !queue || queue != convoy.queue || convoy.departing_thread == (word)pthread_self();
    return is_clear || insist_on(convoy.depart);
}

/* A program cannot be built again while a site has kernels of it. */
static void reclaim(handle program) {
    char nothing;
    if (recall(program, BORROWED, &nothing) && insist_on(convoy.give_back)) cmdbuf_forget(program);
}

int BuildProgram(handle program, BUILD, NOTIFY) {
    reclaim(program);
    return next.BuildProgram(program, count, devices, options, notify, data);
}

int CompileProgram(handle program, BUILD, HEADERS, NOTIFY) {
    reclaim(program);
    return next.CompileProgram(program, count, devices, options, header_count, headers, names, notify, data);
}

EXPORT word cmdbuf_hold_row(word queue, word part, const char *row, word handles, word size) {
    word bytes = size - handles * sizeof(handle);
    pthread_mutex_lock(&lock);
    int may = queue == convoy.queue && !convoy.departing_thread && has_room(handles, bytes);
    for (word i = 0; may && i < handles; i++) may = stands_alone(handle_at(row + i * sizeof(handle)));
    if (may) convoy.key[convoy.key_count++] = part;
    for (word i = 0; may && i < handles; i++) add_memory(handle_at(row + i * sizeof(handle)));
    if (may) add_bytes(row + size - bytes, bytes);
    pthread_mutex_unlock(&lock);
    return may;
}

/* With none, it ends that, and returns how many were taken. */
EXPORT word cmdbuf_expect(const struct command *commands, word count) {
    pthread_mutex_lock(&lock);
    expected.thread = pthread_self(), expected.commands = commands, expected.count = count;
    word taken = expected.taken = count ? 0 : expected.taken;
    pthread_mutex_unlock(&lock);
    return taken;
}

EXPORT void cmdbuf_close_convoy(void) {
    while (convoy.handle_count) next.ReleaseMemObject(convoy.handles[--convoy.handle_count]);
    convoy.queue = convoy.key_count = convoy.byte_count = 0;
}
