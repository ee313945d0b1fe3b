/* Prints rounds of times for layer.py. The driver's own dispatch table bypasses the layer. */
#include "../tests/layer/opencl.h"
#include <time.h>

enum { LAUNCHES = 1000, ROUNDS = 201, SET_KERNEL_ARG = 38, ENQUEUE_ND_RANGE_KERNEL = 59 };
static const size_t items = 256;
static word kernel, memory, cb, enqueue_cb;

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
    return ((end.tv_sec - start.tv_sec) * 1e6 + (end.tv_nsec - start.tv_nsec) / 1e3) / LAUNCHES;
}

int main(int count, char **arguments) {
    set_up(arguments[1], arguments[2], arguments[3], 0);
    kernel = CL(CreateKernel, program, "axpb");
    memory = CL(CreateBuffer, context, 1 | 32, 4 * items, (float[256]){0});
    time_of(3);
    cb = KHR(CreateCommandBuffer, 1, &queue);
    for (int i = 0; i < LAUNCHES; i++) EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &items));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    enqueue_cb = FIND(EnqueueCommandBuffer);
    for (int round = 0; round < ROUNDS; round++) {
        double times[4];
        for (int i = 0; i < 4; i++) times[i ^ round % 4] = time_of(i ^ round % 4);
        printf("%f %f %f %f\n", times[0], times[1], times[2], times[3]);
    }
    return 0;
}
