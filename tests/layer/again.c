/* Buffers that are enqueued again, and so take the shortcut: again LOADER PLATFORM_VERSION SCENARIO. */
#include "stir.h"
#include <pthread.h>

enum { OUT_OF_ORDER = 1, PROFILING = 2 };

static word new_queue(word properties) { return CL(CreateCommandQueue, context, device, properties); }

static word finalized(word on, word memory, int launches, word *command) {
    word cb = KHR(CreateCommandBuffer, 1, &on, ((word[]){0x1293, 2, 0})), kernel = stir_on(memory, 1);
    uint32_t point;
    for (int i = 0; i < launches; i++)
        EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &one, 0, i > 0, i ? &point : 0, &point, command));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    return cb;
}

static uint64_t time_of(word event, word name) {
    uint64_t time;
    EXPECT(0, CL(GetEventProfilingInfo, event, name, sizeof time, &time));
    return time;
}

/* Adds 7 after a while, on a queue of its own. */
static word dawdle_on(word memory, word after) {
    word kernel = CL(CreateKernel, program, "dawdle"), scratch = zeroed(), event;
    EXPECT(0, CL(SetKernelArg, kernel, 0, sizeof memory, &memory));
    EXPECT(0, CL(SetKernelArg, kernel, 1, sizeof scratch, &scratch));
    EXPECT(0, CL(EnqueueNDRangeKernel, queue, kernel, 1, 0, &one, 0, 1, &after, &event));
    EXPECT(0, CL(Flush, queue));
    return event;
}

/* Submissions at random: on any queue, after the program's own work, and with updates between. */
static void wander(void) {
    enum { LAUNCHES = 3, QUEUE_PROPERTIES = 0x102A };
    word offered, memory[] = {zeroed(), zeroed()}, command, event = 0, at = 0, which = 0;
    EXPECT(0, CL(GetDeviceInfo, device, QUEUE_PROPERTIES, sizeof offered, &offered));
    word on[] = {new_queue(0), new_queue(0), new_queue(offered & OUT_OF_ORDER), new_queue(PROFILING)};
    word cb = finalized(on[0], memory[0], LAUNCHES, &command);
    unsigned expected[2] = {0}, k = 1, type;
    size_t size = 1;
    srand(1);
    for (int i = 0; i < 400; i++) {
        word slow = 0;
        if (event && rand() % 4 == 0) {
            EXPECT(0, CL(Flush, on[at]));
            slow = dawdle_on(memory[0], event), expected[0] += 7;
        }
        if (event) EXPECT(0, CL(ReleaseEvent, event));
        if (rand() % 2) at = rand() % 4;
        if (rand() % 3 == 0) EXPECT(0, update(cb, command, ARGUMENTS, 1, 4, (k = rand(), &k)));
        if (rand() % 16 == 0) EXPECT(0, update(cb, command, ARGUMENTS, 0, sizeof(word), &memory[which ^= 1]));
        if (rand() % 16 == 0) EXPECT(0, resize(cb, command, &size, &one));
        event = 0;
        EXPECT(0, KHR(EnqueueCommandBuffer, 1, &on[at], cb, !!slow, slow ? &slow : 0, rand() % 3 ? &event : 0));
        for (int n = 1; n < LAUNCHES; n++) expected[0] = expected[0] * 3 + 1;
        expected[which] = expected[which] * 3 + k;
        if (!event) continue;
        EXPECT(0, CL(GetEventInfo, event, 0x11D1, sizeof type, &type));
        EXPECT(0x12A8, type);
        if (rand() % 8) continue;
        EXPECT(0, CL(WaitForEvents, 1, &event));
        EXPECT(expected[0], value_of(queue, memory[0]));
    }
    EXPECT(0, CL(Finish, on[at]));
    for (int i = 0; i < 2; i++) EXPECT(expected[i], value_of(queue, memory[i]));
}

static void profile(void) {
    enum { START = 0x1282, END = 0x1283 };
    word cb = finalized(queue, zeroed(), 2, NULL), event;
    for (int i = 0; i < 3; i++) {
        EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb, 0, 0, &event));
        EXPECT(0, CL(WaitForEvents, 1, &event));
        EXPECT(1, time_of(event, START) < time_of(event, END));
    }
}

static void refusals(void) {
    word memory = zeroed(), cb = finalized(queue, memory, 1, NULL), foreign;
    word elsewhere = CL(CreateCommandQueue, CL(CreateContext, 0, 1, &device), device, 0);
    EXPECT(0, CL(EnqueueMarkerWithWaitList, elsewhere, 0, 0, &foreign));
    EXPECT(0, CL(Finish, elsewhere));
    for (int i = 0; i < 2; i++) EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(-34, KHR(EnqueueCommandBuffer, 0, 0, cb, 1, &foreign));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(-34, KHR(EnqueueCommandBuffer, 1, &elsewhere, cb));
    EXPECT(-36, KHR(EnqueueCommandBuffer, 1, &(word){0}, cb));
    EXPECT(-57, KHR(EnqueueCommandBuffer, 0, 0, cb, 1, &(word){0}));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(40, value_of(queue, memory));
}

static void *enqueue_often(void *cb) {
    word on = new_queue(0);
    for (int i = 0; i < 100; i++) EXPECT(0, KHR(EnqueueCommandBuffer, 1, &on, cb));
    EXPECT(0, CL(Finish, on));
    return NULL;
}

static void threads(void) {
    word memory = zeroed(), cb = finalized(queue, memory, 2, NULL);
    unsigned expected = 0;
    pthread_t all[6];
    for (int i = 0; i < 6; i++) pthread_create(&all[i], NULL, enqueue_often, (void *)cb);
    for (int i = 0; i < 6; i++) pthread_join(all[i], NULL);
    for (int i = 0; i < 6 * 100 * 2; i++) expected = expected * 3 + 1;
    EXPECT(expected, value_of(queue, memory));
}

/* On rusticl, a stray flush lets clFinish return early. */
static void finish(void) {
    word memory = zeroed(), on[] = {new_queue(0), new_queue(0)}, cb = finalized(on[0], memory, 300, NULL);
    unsigned expected = 0;
    for (int i = 0; i < 6; i++) {
        word gate = 0;
        if (i > 3) EXPECT(0, CL(EnqueueMarkerWithWaitList, on[i % 2], 0, 0, &gate));
        EXPECT(0, KHR(EnqueueCommandBuffer, 1, &on[i % 2], cb, !!gate, gate ? &gate : NULL));
        EXPECT(0, CL(Finish, on[i % 2]));
        for (int n = 0; n < 300; n++) expected = expected * 3 + 1;
        EXPECT(expected, value_of(queue, memory));
    }
}

static void leave(void) {
    word cb = finalized(new_queue(0), zeroed(), 1, NULL);
    for (int i = 0; i < 500; i++) EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb, 0, 0, &last_event));
    atexit(expect_an_idle_queue);
}

/* PoCL aborts unless the events of all commands behind the gate are held. */
static void failed_gate(void) {
    word on = new_queue(0), memory = zeroed();
    word usual = finalized(on, memory, 4, NULL), gated = finalized(on, memory, 4, NULL);
    for (int n = 0; n < 2; n++) EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, usual));
    EXPECT(3280, value_of(on, memory));
    word gate = CL(CreateUserEvent, context);
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, gated, 1, &gate));
    for (int n = 0; n < 4; n++) EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, usual));
    EXPECT(0, CL(SetUserEventStatus, gate, -1));
    CL(Finish, on);
}

/* The first two go the long way, and the last two need not. */
static void opened_gate(void) {
    word memory = zeroed(), cb = finalized(queue, memory, 1, NULL), gate = CL(CreateUserEvent, context);
    for (int n = 0; n < 2; n++) EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb, 1, &gate));
    EXPECT(0, CL(SetUserEventStatus, gate, 0));
    for (int n = 0; n < 2; n++) EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(40, value_of(queue, memory));
}

int main(int count, char **arguments) {
    set_up(arguments[1], arguments[2], source, 1);
    SCENARIO("wander", wander())
    SCENARIO("profile", profile())
    SCENARIO("refusals", refusals())
    SCENARIO("threads", threads())
    SCENARIO("finish", finish())
    SCENARIO("leave", leave())
    SCENARIO("failed gate", failed_gate())
    SCENARIO("opened gate", opened_gate())
    return 2;
}
