/* Reports to a capture the calls that its thread makes, once the driver has accepted them.
 * capture/native/calls.py has what each one means. */
#include "shim.h"
#include <string.h>

/* Each has its true parameters, as in forward.c. */
#define EVENTS unsigned count, word waits, word event
#define ENQUEUE(X, place, name, is_work, parameters, ...) \
    X(place, int, name, is_work, !result, (word queue, parameters, EVENTS), queue, __VA_ARGS__, count, waits, event)
#define MAP(X, place, name, parameters, ...) \
    X(place, word, name, 1, result, (word queue, parameters, EVENTS, word code), queue, __VA_ARGS__, count, waits, event, code)
#define ALL(...) __VA_ARGS__
#define FOUR word a, word b, word c, word d
#define FIVE FOUR, word e
#define TRANSFER word a, unsigned b, word c, word d, word e
#define IMAGE_TRANSFER TRANSFER, word f, word g
#define RECT_TRANSFER IMAGE_TRANSFER, word h, word i, word j
#define MAPPING word a, unsigned b, uint64_t flags, word d, word e
#define CALLS(X) \
    X(14, word, CreateBuffer, 0, result, (word a, uint64_t flags, word c, word d, word e), a, flags, c, d, e) \
    X(15, word, CreateImage2D, 0, result, (word a, uint64_t flags, word c, word d, word e, word f, word g, word h), a, flags, c, d, e, f, g, h) \
    X(96, word, CreateImage, 0, result, (word a, uint64_t flags, word c, word d, word e, word f), a, flags, c, d, e, f) \
    X(16, word, CreateImage3D, 0, result, (word a, uint64_t flags, word c, word d, word e, word f, word g, word h, word i, word j), a, flags, c, d, e, f, g, h, i, j) \
    X(146, word, CreateBufferWithProperties, 0, result, (word a, word b, uint64_t flags, word d, word e, word f), a, b, flags, d, e, f) \
    X(147, word, CreateImageWithProperties, 0, result, (word a, word b, uint64_t flags, word d, word e, word f, word g), a, b, flags, d, e, f, g) \
    X(18, int, ReleaseMemObject, 0, !result, (word memory), memory) \
    X(62, int, Marker, 0, !result, (word queue, word event), queue, event) \
    X(63, int, WaitInQueue, 0, !result, (word queue, unsigned count, word waits), queue, count, waits) \
    X(64, int, Barrier, 0, !result, (word queue), queue) \
    X(105, int, MarkerWithWaitList, 0, !result, (word queue, EVENTS), queue, count, waits, event) \
    X(106, int, BarrierWithWaitList, 0, !result, (word queue, EVENTS), queue, count, waits, event) \
    ENQUEUE(X, 58, UnmapMemObject, 0, ALL(word a, word b), a, b) \
    ENQUEUE(X, 104, MigrateMemObjects, 0, ALL(unsigned a, word b, uint64_t flags), a, b, flags) \
    ENQUEUE(X, 59, NDRangeKernel, 1, TRANSFER, a, b, c, d, e) \
    ENQUEUE(X, 60, Task, 1, word a, a) \
    ENQUEUE(X, 61, NativeKernel, 1, ALL(word a, word b, word c, unsigned d, word e, word f), a, b, c, d, e, f) \
    ENQUEUE(X, 48, ReadBuffer, 1, TRANSFER, a, b, c, d, e) \
    ENQUEUE(X, 49, WriteBuffer, 1, TRANSFER, a, b, c, d, e) \
    ENQUEUE(X, 50, CopyBuffer, 1, FIVE, a, b, c, d, e) \
    ENQUEUE(X, 102, FillBuffer, 1, FIVE, a, b, c, d, e) \
    ENQUEUE(X, 86, ReadBufferRect, 1, RECT_TRANSFER, a, b, c, d, e, f, g, h, i, j) \
    ENQUEUE(X, 87, WriteBufferRect, 1, RECT_TRANSFER, a, b, c, d, e, f, g, h, i, j) \
    ENQUEUE(X, 88, CopyBufferRect, 1, ALL(FIVE, word f, word g, word h, word i), a, b, c, d, e, f, g, h, i) \
    ENQUEUE(X, 51, ReadImage, 1, IMAGE_TRANSFER, a, b, c, d, e, f, g) \
    ENQUEUE(X, 52, WriteImage, 1, IMAGE_TRANSFER, a, b, c, d, e, f, g) \
    ENQUEUE(X, 53, CopyImage, 1, FIVE, a, b, c, d, e) \
    ENQUEUE(X, 54, CopyImageToBuffer, 1, FIVE, a, b, c, d, e) \
    ENQUEUE(X, 55, CopyBufferToImage, 1, FIVE, a, b, c, d, e) \
    ENQUEUE(X, 103, FillImage, 1, FOUR, a, b, c, d) \
    ENQUEUE(X, 72, AcquireGLObjects, 1, ALL(unsigned a, word b), a, b) \
    ENQUEUE(X, 120, AcquireEGLObjectsKHR, 1, ALL(unsigned a, word b), a, b) \
    ENQUEUE(X, 129, SVMMemcpy, 1, ALL(unsigned a, word b, word c, word d), a, b, c, d) \
    ENQUEUE(X, 130, SVMMemFill, 1, FOUR, a, b, c, d) \
    ENQUEUE(X, 131, SVMMap, 1, ALL(unsigned a, uint64_t flags, word c, word d), a, flags, c, d) \
    MAP(X, 56, MapBuffer, MAPPING, a, b, flags, d, e) \
    MAP(X, 57, MapImage, ALL(MAPPING, word f, word g), a, b, flags, d, e, f, g)

static _Thread_local void *own_listener;

/* For this thread only: one that had to wait for the GIL, with a library's lock held, could hang. */
EXPORT void cmdbuf_listen(void *function) { own_listener = function; }

void report_call(const char *name, const word *arguments, int count, int is_work, word result) {
    _Atomic word *counter; /* of the work on a captured queue, by which a capture knows that it missed none */
    if (is_work && read_note((handle)arguments[0], WORK_COUNTER, &counter)) ++*counter;
    if (!own_listener) return;
    word words[2 + count];
    words[0] = is_work, words[1] = result;
    memcpy(words + 2, arguments, count * sizeof(word));
    call_python(own_listener, name, words, 2 + count, NULL);
}

#define DEFINE(place, type, name, is_work, succeeded, parameters, ...) \
    static type (*next_##name) parameters; \
    static type reporting_##name parameters { \
        const word arguments[] = {__VA_ARGS__}; \
        type result = next_##name(__VA_ARGS__); \
        if (succeeded) report_call(#name, arguments, sizeof arguments / sizeof *arguments, is_work, (word)result); \
        return result; \
    }
CALLS(DEFINE)

void install_listening(void **table, unsigned count) {
#define INSTALL(place, type, name, is_work, succeeded, parameters, ...) \
    if (place < count && (next_##name = (type (*) parameters)table[place])) table[place] = (void *)reporting_##name;
    CALLS(INSTALL)
}
