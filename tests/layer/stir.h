/* What the test programs share: a kernel whose result shows the order of its launches. */
#include "opencl.h"

static const char *source = "kernel void stir(global int *a, int k) { a[0] = a[0] * 3u + k; }"
                            "__attribute__((reqd_work_group_size(1, 1, 1))) kernel void alone() {}"
                            "kernel void dawdle(global int *a, global float *x) {"
                            "    float y = 0;"
                            "    for (int i = 0; i < 20000; i++) y = y / 2 + x[0];"
                            "    x[0] = y, a[0] += 7;"
                            "}";
static const size_t one = 1;

static word zeroed(void) { return CL(CreateBuffer, context, 1 | 32, 4, &(int){0}); }

static int value_of(word on, word memory) {
    int value;
    EXPECT(0, CL(EnqueueReadBuffer, on, memory, 1, 0, 4, &value));
    return value;
}

static word stir_on(word memory, int k) {
    word kernel = CL(CreateKernel, program, "stir");
    EXPECT(0, CL(SetKernelArg, kernel, 0, sizeof memory, &memory));
    EXPECT(0, CL(SetKernelArg, kernel, 1, sizeof k, &k));
    return kernel;
}

static word new_mutable(void) { return KHR(CreateCommandBuffer, 1, &queue, ((word[]){0x1293, 2, 0})); }

static int record(word cb, word kernel, word *command) {
    return KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &one, 0, 0, 0, 0, command);
}

enum list { ARGUMENTS, SVM_ARGUMENTS, EXEC_INFO };

static int update(word cb, word command, enum list list, word index, size_t size, const void *value) {
    struct { word command; uint32_t counts[4]; word lists[6]; } config = {command};
    config.counts[list] = 1;
    config.lists[list] = (word)(word[]){index, size, (word)value};
    return KHR(UpdateMutableCommands, cb, 1, &(uint32_t){0}, &(void *){&config});
}

static int resize(word cb, word command, const size_t *global, const size_t *local) {
    struct { word command; uint32_t counts[4]; const void *lists[4], *global, *local; } config = {
        command, .global = global, .local = local};
    return KHR(UpdateMutableCommands, cb, 1, &(uint32_t){0}, &(void *){&config});
}

static word last_event;
static void expect_an_idle_queue(void) {
    enum { EVENT_STATUS = 0x11D3 };
    int status = -1;
    EXPECT(0, CL(GetEventInfo, last_event, EVENT_STATUS, sizeof status, &status, NULL));
    if (status) printf("status %d at exit\n", status);
}

#define SCENARIO(name, call) if (!strcmp(arguments[3], name)) return call, 0;
