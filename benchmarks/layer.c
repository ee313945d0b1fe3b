/* Prints rounds of times for layer.py. The driver's own dispatch table bypasses the layer. */
#include "../tests/layer/opencl.h"
#include <time.h>

enum { LAUNCHES = 1000, ROUNDS = 51, SET_KERNEL_ARG = 38, ENQUEUE_ND_RANGE_KERNEL = 59 };
static const size_t items = 256;
static word kernel, dawdle, memory, cb, enqueue_cb;

static double microseconds(struct timespec start, struct timespec end) {
    return (end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3;
}

static void launch(void *set, void *enqueue) {
    for (int i = 0; i < LAUNCHES; i++) {
        float a = 0.999f, b = (float)i;
        if (set) {
            CALL(set, kernel, 0, sizeof memory, &memory);
            CALL(set, kernel, 1, sizeof a, &a);
            CALL(set, kernel, 2, sizeof b, &b);
        }
        EXPECT(0, CALL(enqueue, queue, kernel, 1, 0, &items));
    }
}

static double time_of(int entrant) {
    void **driver = *(void ***)queue;
    struct timespec start, end;
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (entrant == 0) launch(NULL, dlsym(loader, "clEnqueueNDRangeKernel"));
    if (entrant == 1) EXPECT(0, CALL(enqueue_cb, 0, 0, cb));
    if (entrant == 2) launch(driver[SET_KERNEL_ARG], driver[ENQUEUE_ND_RANGE_KERNEL]);
    if (entrant == 3) launch(dlsym(loader, "clSetKernelArg"), dlsym(loader, "clEnqueueNDRangeKernel"));
    EXPECT(0, CL(Finish, queue));
    clock_gettime(CLOCK_MONOTONIC, &end);
    return microseconds(start, end) / LAUNCHES;
}

/* As in layer.py. */
enum way { ALONE, WITH_EVENT, AFTER_EVENT, PROFILED, OUT_OF_ORDER, ON_TWO_QUEUES, UPDATED, GATED, WAYS };
static struct { word queues[2], cb, command; } ways[WAYS];

static void prepare(enum way way) {
    word properties = way == PROFILED ? 2 : way == OUT_OF_ORDER, *on = ways[way].queues;
    on[0] = CL(CreateCommandQueue, context, device, properties);
    on[1] = way == ON_TWO_QUEUES ? CL(CreateCommandQueue, context, device, 0) : on[0];
    word cb = ways[way].cb = KHR(CreateCommandBuffer, 1, on, ((word[]){0x1293, 2, 0}));
    EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &items, 0, 0, 0, 0, &ways[way].command));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
}

static void update(enum way way, float b) {
    struct { word command; uint32_t counts[4]; word lists[6]; } config = {
        ways[way].command, {1}, {(word)(word[]){2, sizeof b, (word)&b}}};
    EXPECT(0, KHR(UpdateMutableCommands, ways[way].cb, 1, &(uint32_t){0}, &(void *){&config}));
}

/* The host's time to enqueue one launch. They all wait behind a slow one, so as not to disturb. */
static double time_of_one(enum way way, int is_submitted) {
    enum { TIMES = 100 };
    void *launch = dlsym(loader, "clEnqueueNDRangeKernel"), *release = dlsym(loader, "clReleaseEvent");
    word *on = ways[way].queues, slow, event, *wanted = way == WITH_EVENT || way == PROFILED ? &event : NULL;
    word gate = way == GATED ? CL(CreateUserEvent, context, 0) : 0;
    word *waits = gate ? &gate : way == AFTER_EVENT ? &slow : NULL;
    double total = 0;
    EXPECT(0, CALL(launch, queue, dawdle, 1, 0, &(size_t){1}, 0, 0, 0, &slow));
    EXPECT(0, CL(Flush, queue));
    for (int i = 0; i < 2; i++) EXPECT(0, CL(EnqueueBarrierWithWaitList, on[i], 1, &slow, 0));
    for (int i = 0; i < TIMES; i++) {
        struct timespec start, end;
        if (way == UPDATED) update(way, (float)i);
        clock_gettime(CLOCK_MONOTONIC, &start);
        EXPECT(0, is_submitted ? CALL(enqueue_cb, 1, &on[i % 2], ways[way].cb, !!waits, waits, wanted)
                               : CALL(launch, on[i % 2], kernel, 1, 0, &items, 0, !!waits, waits, wanted));
        if (wanted) CALL(release, event);
        clock_gettime(CLOCK_MONOTONIC, &end);
        total += microseconds(start, end);
    }
    if (gate) EXPECT(0, CL(SetUserEventStatus, gate, 0) | CALL(release, gate));
    for (int i = 0; i < 2; i++) EXPECT(0, CL(Finish, on[i]));
    CALL(release, slow);
    return total / TIMES;
}

int main(int count, char **arguments) {
    set_up(arguments[1], arguments[2], arguments[3], 0);
    kernel = CL(CreateKernel, program, "axpb");
    memory = CL(CreateBuffer, context, 1 | 32, 4 * items, (float[256]){0});
    dawdle = CL(CreateKernel, program, "dawdle");
    EXPECT(0, CL(SetKernelArg, dawdle, 0, sizeof memory, &memory));
    time_of(3);
    cb = KHR(CreateCommandBuffer, 1, &queue);
    for (int i = 0; i < LAUNCHES; i++) EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &items));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    for (int way = 0; way < WAYS; way++) prepare(way);
    enqueue_cb = FIND(EnqueueCommandBuffer);
    for (int round = 0; round < ROUNDS; round++) {
        double times[4];
        for (int i = 0; i < 4; i++) times[i ^ round % 4] = time_of(i ^ round % 4);
        for (int i = 0; i < 4; i++) printf("%f ", times[i]);
        for (int i = 0; i < 2 * WAYS; i++) printf("%f ", time_of_one(i / 2, i % 2));
        printf("\n");
    }
    return 0;
}
