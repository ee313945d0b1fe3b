/* Prints rounds of times for layer.py. The driver's own dispatch table bypasses the layer. */
#include "../tests/layer/opencl.h"
#include <time.h>

enum { LAUNCHES = 1000, ROUNDS = 201, SET_KERNEL_ARG = 38, ENQUEUE_ND_RANGE_KERNEL = 59 };
static const size_t items = 256;
static word kernel, memory, cb, one, enqueue_cb;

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

/* The host's time to enqueue one launch, with the device held up so that it does not disturb. */
static double time_of_one(int entrant) {
    enum { TIMES = 200 };
    void *launch = dlsym(loader, "clEnqueueNDRangeKernel"), *release = dlsym(loader, "clReleaseEvent");
    word gate = CL(CreateUserEvent, context, 0), event, *wanted = entrant & 2 ? &event : NULL;
    struct timespec start, end;
    EXPECT(0, CL(EnqueueMarkerWithWaitList, queue, 1, &gate, 0));
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int i = 0; i < TIMES; i++) {
        EXPECT(0, entrant & 1 ? CALL(enqueue_cb, 0, 0, one, 0, 0, wanted)
                              : CALL(launch, queue, kernel, 1, 0, &items, 0, 0, 0, wanted));
        if (wanted) CALL(release, event);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    EXPECT(0, CL(SetUserEventStatus, gate, 0));
    EXPECT(0, CL(Finish, queue));
    CALL(release, gate);
    return microseconds(start, end) / TIMES;
}

int main(int count, char **arguments) {
    set_up(arguments[1], arguments[2], arguments[3], 0);
    kernel = CL(CreateKernel, program, "axpb");
    memory = CL(CreateBuffer, context, 1 | 32, 4 * items, (float[256]){0});
    time_of(3);
    cb = KHR(CreateCommandBuffer, 1, &queue);
    for (int i = 0; i < LAUNCHES; i++) EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &items));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    one = KHR(CreateCommandBuffer, 1, &queue);
    EXPECT(0, KHR(CommandNDRangeKernel, one, 0, 0, kernel, 1, 0, &items));
    EXPECT(0, KHR(FinalizeCommandBuffer, one));
    enqueue_cb = FIND(EnqueueCommandBuffer);
    for (int round = 0; round < ROUNDS; round++) {
        double times[4];
        for (int i = 0; i < 4; i++) times[i ^ round % 4] = time_of(i ^ round % 4);
        for (int i = 0; i < 4; i++) printf("%f ", times[i]);
        for (int i = 0; i < 4; i++) printf("%f ", time_of_one(i));
        printf("\n");
    }
    return 0;
}
