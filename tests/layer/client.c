/* A C program that uses cl_khr_command_buffer: client LOADER PLATFORM_VERSION SCENARIO. */
#include "stir.h"
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>

static void *replay(void *unused) {
    word on = CL(CreateCommandQueue, context, device, 2), memory = zeroed(), event, command;
    word kernel = stir_on(memory, 1), mutable[] = {0x1293, 2, 0};
    word cb = KHR(CreateCommandBuffer, 1, &on, mutable);
    uint32_t first, second, type;
    EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &one, 0, 0, 0, &first));
    EXPECT(0, CL(SetKernelArg, kernel, 1, 4, &(int){2}));
    EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &one, 0, 1, &first, &second, &command));
    EXPECT(0, CL(ReleaseKernel, kernel));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));

    EXPECT(0, update(cb, command, ARGUMENTS, 1, 4, &(int){10}));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb, 0, 0, &event));
    EXPECT(0, KHR(ReleaseCommandBuffer, cb));
    EXPECT(0, CL(WaitForEvents, 1, &event));
    EXPECT((5 * 3 + 1) * 3 + 10, value_of(on, memory));

    uint64_t start, end;
    EXPECT(0, CL(GetEventInfo, event, 0x11D1, sizeof type, &type));
    EXPECT(0x12A8, type);
    EXPECT(0, CL(GetEventProfilingInfo, event, 0x1282, sizeof start, &start));
    EXPECT(0, CL(GetEventProfilingInfo, event, 0x1283, sizeof end, &end));
    EXPECT(1, start <= end);
    EXPECT(0, CL(ReleaseEvent, event));
    EXPECT(-1138, KHR(FinalizeCommandBuffer, cb));
    EXPECT(-1141, KHR(GetMutableCommandInfo, command, 0x12A4, sizeof type, &type));

    /* New events take the addresses of old ones, and must not take their type. */
    EXPECT(0, KHR(ReleaseCommandBuffer, KHR(CreateCommandBuffer, 1, &on)));
    EXPECT(0, CL(EnqueueMarkerWithWaitList, on, 0, 0, &event));
    EXPECT(0, CL(GetEventInfo, event, 0x11D1, sizeof type, &type));
    EXPECT(1, type != 0x12A8);
    return unused;
}

static void *replay_often(void *unused) {
    for (int i = 0; i < 20; i++) replay(NULL);
    return unused;
}

static void threads(void) {
    pthread_t all[4];
    for (int i = 0; i < 4; i++) pthread_create(&all[i], NULL, replay_often, NULL);
    for (int i = 0; i < 4; i++) pthread_join(all[i], NULL);
}

static void errors(void) {
    int code, pattern = 0;
    EXPECT(0, KHR(CreateCommandBuffer, 1, 0, 0, &code));
    EXPECT(-30, code);
    EXPECT(0, KHR(CreateCommandBuffer, 1, &(word){0}, 0, &code));
    EXPECT(-36, code);
    EXPECT(0, KHR(CreateCommandBuffer, 1, &queue, ((word[]){0x1293, 64, 0}), &code));
    EXPECT(-30, code);
    word cb = KHR(CreateCommandBuffer, 1, &queue), memory = zeroed(), kernel = stir_on(memory, 1);
    EXPECT(-1138, KHR(RetainCommandBuffer, &code));
    EXPECT(-38, KHR(CommandFillBuffer, cb, 0, 0, 0, &pattern, 4, 0, 4));
    EXPECT(-30, KHR(CommandFillBuffer, cb, 0, 0, memory, 0, 4, 0, 4));
    EXPECT(-30, KHR(CommandFillBuffer, cb, 0, 0, memory, &pattern, -1, 0, 4));
    EXPECT(-30, KHR(CommandFillBuffer, cb, 0, 0, memory, &pattern, 4, -4, 8));
    EXPECT(-8, KHR(CommandCopyBuffer, cb, 0, 0, memory, memory, 0, 0, 4));
    EXPECT(-48, KHR(CommandNDRangeKernel, cb, 0, 0, 0, 1, 0, &one));
    EXPECT(-53, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 4, 0, &one));
    EXPECT(-52, KHR(CommandNDRangeKernel, cb, 0, 0, CL(CreateKernel, program, "stir"), 1, 0, &one));
    EXPECT(-1139, KHR(CommandBarrierWithWaitList, cb, 0, 0, 1, &(uint32_t){1}));
    EXPECT(-30, KHR(GetCommandBufferInfo, cb, 0x1297, 1, &code));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(-57, KHR(EnqueueCommandBuffer, 0, 0, cb, 1, &(word){0}));
}

static size_t size_of(word command, word name) {
    size_t size;
    EXPECT(0, KHR(GetMutableCommandInfo, command, name, sizeof size, &size));
    return size;
}

/* Prints what recording returns. If that is success, it runs nothing until it is given a size. */
static void no_global_size(void) {
    word cb = new_mutable(), memory = zeroed(), command;
    int code = KHR(CommandNDRangeKernel, cb, 0, 0, stir_on(memory, 1), 1, 0, 0, 0, 0, 0, 0, &command);
    printf("%d", code);
    if (code) return;
    EXPECT(0, size_of(command, 0x12A6));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(0, value_of(queue, memory));
    EXPECT(0, resize(cb, command, &one, NULL));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(1, value_of(queue, memory));
}

static void required_local_size(void) {
    word cb = new_mutable(), command;
    EXPECT(0, record(cb, CL(CreateKernel, program, "alone"), &command));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, resize(cb, command, &(size_t){2}, NULL));
    EXPECT(-54, resize(cb, command, NULL, &(size_t){2}));
    EXPECT(0, size_of(command, 0x12A7));
    EXPECT(0, resize(cb, command, NULL, &one));
    EXPECT(1, size_of(command, 0x12A7));
}

static void exec_info(void) {
    enum { SVM_PTRS = 0x11B6, UNKNOWN = 0x7777 };
    word memory = zeroed(), kernel = stir_on(memory, 1), cb = new_mutable(), command;
    word pointer = CL(SVMAlloc, context, 1, 4);
    int if_empty = CL(SetKernelExecInfo, kernel, SVM_PTRS, 0, NULL); /* NVIDIA's driver refuses */
    EXPECT(0, record(cb, kernel, &command));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(0, update(cb, command, EXEC_INFO, SVM_PTRS, sizeof pointer, &pointer));
    EXPECT(if_empty, update(cb, command, EXEC_INFO, SVM_PTRS, 0, NULL));
    if (!if_empty) CL(SVMFree, context, pointer);
    EXPECT(-30, update(cb, command, EXEC_INFO, SVM_PTRS, sizeof pointer, NULL));
    EXPECT(CL(SetKernelExecInfo, kernel, UNKNOWN, sizeof one, &one),
           update(cb, command, EXEC_INFO, UNKNOWN, sizeof one, &one));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(4, value_of(queue, memory));
}

/* Prints the ids of five chained barriers, and what finalize and enqueue then return. */
static void overflow(void) {
    word cb = KHR(CreateCommandBuffer, 1, &queue);
    uint32_t point;
    for (int i = 0; i < 5; i++) {
        EXPECT(0, KHR(CommandBarrierWithWaitList, cb, 0, 0, i > 0, i ? &point : 0, &point));
        printf("%u ", point);
    }
    printf("%d ", (int)KHR(FinalizeCommandBuffer, cb));
    printf("%d\n", (int)KHR(EnqueueCommandBuffer, 0, 0, cb));
}

static void leave_in_flight(int releases) {
    word cb = KHR(CreateCommandBuffer, 1, &queue), kernel = stir_on(zeroed(), 1);
    for (int i = 0; i < 500; i++) EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &one));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    if (releases) EXPECT(0, KHR(ReleaseCommandBuffer, cb));
}

/* Leaves 3 * 1 + 2 behind `first` and 7 behind `second`, from zeros. */
static void record_pointers(const char *setter, word first, word second) {
    word ordinary = zeroed(), kernel = stir_on(ordinary, 1), cb = new_mutable(), command;
    EXPECT(0, CALL(EXTENSION(setter), kernel, 0, first));
    EXPECT(0, record(cb, kernel, NULL));
    EXPECT(0, CL(SetKernelArg, kernel, 1, 4, &(int){7}));
    EXPECT(0, record(cb, kernel, &command));
    EXPECT(0, CALL(EXTENSION(setter), kernel, 0, second));
    EXPECT(0, record(cb, kernel, NULL));
    EXPECT(0, CL(SetKernelArg, kernel, 0, sizeof ordinary, &ordinary));
    EXPECT(0, record(cb, kernel, NULL));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, update(cb, command, ARGUMENTS, 1, 4, &(int){2}));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(0, KHR(ReleaseCommandBuffer, cb));
    EXPECT(7, value_of(queue, ordinary));
}

/* Leaves 2, 2, 2 * 3 + 1, 9 in SVM, with a kernel that has outlived its program. */
static void shared_memory(void) {
    int *values = (int *)CL(SVMAlloc, context, 1, 4 * sizeof(int));
    word kernel = stir_on(zeroed(), 1), cb = KHR(CreateCommandBuffer, 1, &queue);
    EXPECT(0, CL(ReleaseProgram, program));
    EXPECT(0, CL(SetKernelArgSVMPointer, kernel, 0, &values[2]));
    EXPECT(0, KHR(CommandSVMMemFill, cb, 0, 0, values, &(int){2}, 4, 3 * sizeof(int)));
    EXPECT(0, record(cb, kernel, NULL));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, CL(EnqueueSVMMemFill, queue, values, &(int){9}, 4, 4 * sizeof(int)));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(0, CL(Finish, queue));
}

static void unified_memory(void) {
    int *pair = (int *)CALL(EXTENSION("clSharedMemAllocINTEL"), context, device, 0, 2 * sizeof(int));
    pair[0] = pair[1] = 0;
    record_pointers("clSetKernelArgMemPointerINTEL", (word)&pair[0], (word)&pair[1]);
    printf("%d %d", pair[0], pair[1]);
}

static void device_addresses(void) {
    word memory[2], address[2];
    for (int i = 0; i < 2; i++) {
        memory[i] = CL(CreateBufferWithProperties, context, ((word[]){0x5000, 1, 0}), 1 | 32, 4, &(int){0});
        EXPECT(0, CL(GetMemObjectInfo, memory[i], 0x5001, sizeof(word), &address[i]));
    }
    record_pointers("clSetKernelArgDevicePointerEXT", address[0], address[1]);
    printf("%d %d", value_of(queue, memory[0]), value_of(queue, memory[1]));
}

/* These two need vendor.c. */
static void opaque_addresses(void) {
    word first = zeroed(), second = zeroed();
    record_pointers("clSetKernelArgDevicePointerEXT", ~first, ~second);
    printf("%d %d", value_of(queue, first), value_of(queue, second));
}

static void unknown_setter(void) {
    word kernel = stir_on(zeroed(), 1);
    EXPECT(0, CALL(EXTENSION("clSetKernelNovelty"), kernel));
    printf("%d", record(new_mutable(), kernel, NULL));
}

static sem_t called;

static void note_type(word event, int status, uint32_t *type) {
    EXPECT(0, CL(GetEventInfo, event, 0x11D1, sizeof *type, type));
    sem_post(&called);
}

static void fire_and_forget(void) {
    word cb = new_mutable(), gate = CL(CreateUserEvent, context), event;
    uint32_t type;
    EXPECT(0, record(cb, stir_on(zeroed(), 1), NULL));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb, 1, &gate, &event));
    EXPECT(-30, CL(SetEventCallback, event, 0, NULL));
    EXPECT(0, CL(SetEventCallback, event, 0, note_type, &type));
    EXPECT(0, CL(ReleaseEvent, event));
    EXPECT(0, KHR(ReleaseCommandBuffer, cb));
    EXPECT(0, CL(SetUserEventStatus, gate, 0));
    EXPECT(0, CL(Finish, queue));
    sem_wait(&called);
    EXPECT(0x12A8, type);
}

static void note_freed(word memory, void *unused) { sem_post(&called); }

/* Hangs unless memory that is released, while a submission may still use it, is freed once `wait`
 * has returned. The buffer is released too, or else given other memory. */
static void free_memory(int by_update, void (*wait)(void)) {
    word memory = zeroed(), other = zeroed(), kernel = stir_on(memory, 1), cb = new_mutable();
    word gate = CL(CreateUserEvent, context), command;
    EXPECT(0, CL(SetMemObjectDestructorCallback, memory, note_freed));
    EXPECT(0, record(cb, kernel, &command));
    EXPECT(0, CL(SetKernelArg, kernel, 0, sizeof other, &other)); /* on rusticl, it holds its arguments */
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb, 1, &gate));
    if (by_update) {
        EXPECT(0, update(cb, command, ARGUMENTS, 0, sizeof other, &other));
        EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb));
    } else {
        EXPECT(0, KHR(ReleaseCommandBuffer, cb));
    }
    EXPECT(0, CL(ReleaseMemObject, memory));
    EXPECT(-1, sem_trywait(&called));
    EXPECT(0, CL(SetUserEventStatus, gate, 0));
    wait();
    sem_wait(&called);
}

static void by_finishing(void) { EXPECT(0, CL(Finish, queue)); }
static void by_reading(void) { EXPECT(0, value_of(queue, zeroed())); }

static void by_event(void) {
    word event;
    EXPECT(0, CL(EnqueueMarkerWithWaitList, queue, 0, 0, &event));
    EXPECT(0, CL(WaitForEvents, 1, &event));
    EXPECT(0, CL(ReleaseEvent, event));
}

static void free_memory_after(void (*wait)(void)) {
    for (int by_update = 0; by_update < 2; by_update++) free_memory(by_update, wait);
}

static void ignore(int number) {}

/* Prints each signal whose handler a command buffer changes, and then presses Ctrl-C. */
static void interrupt(void (*handler)(int)) {
    struct sigaction before[32], after;
    EXPECT(0, CL(EnqueueNDRangeKernel, queue, stir_on(zeroed(), 1), 1, 0, &one));
    EXPECT(0, CL(Finish, queue)); /* by now, the driver has taken the signals that it wants */
    signal(SIGINT, handler);
    for (int i = 1; i < 32; i++) sigaction(i, NULL, &before[i]);
    replay(NULL);
    for (int i = 1; i < 32; i++)
        if (!sigaction(i, NULL, &after) && after.sa_handler != before[i].sa_handler) printf("%d ", i);
    fflush(stdout);
    raise(SIGINT);
    replay(NULL);
}

static word late_buffer, late_release;
static void release_late(void) { EXPECT(0, CALL(late_release, late_buffer)); }

static void release_at_exit(void) {
    atexit(release_late);
    late_release = FIND(ReleaseCommandBuffer);
    late_buffer = KHR(CreateCommandBuffer, 1, &queue);
}

/* The handler stands for those that a driver's compiler adds during a first launch. */
static void later_exit_handler(void) {
    word cb = KHR(CreateCommandBuffer, 1, &queue), gate = CL(CreateUserEvent, context);
    word kernel = stir_on(zeroed(), 1);
    for (int i = 0; i < 500; i++) EXPECT(0, KHR(CommandNDRangeKernel, cb, 0, 0, kernel, 1, 0, &one));
    EXPECT(0, KHR(FinalizeCommandBuffer, cb));
    EXPECT(0, KHR(EnqueueCommandBuffer, 0, 0, cb, 1, &gate, &last_event));
    atexit(expect_an_idle_queue);
    EXPECT(0, CL(SetUserEventStatus, gate, 0));
}

int main(int count, char **arguments) {
    set_up(arguments[1], arguments[2], source, 1);
    EXPECT(1, FIND(CreateCommandBuffer) != 0);
    /* Ordinary calls start no Python. With a fifth argument, Python is our host. */
    if (count == 4) EXPECT(0, dlopen(getenv("CMDBUF_LAYER_LIBPYTHON"), RTLD_NOW | RTLD_NOLOAD) != NULL);
    sem_init(&called, 0, 0);
    SCENARIO("replay", replay(NULL))
    SCENARIO("threads", threads())
    SCENARIO("errors", errors())
    SCENARIO("no global size", no_global_size())
    SCENARIO("required local size", required_local_size())
    SCENARIO("exec info", exec_info())
    SCENARIO("fire and forget", fire_and_forget())
    SCENARIO("free after clFinish", free_memory_after(by_finishing))
    SCENARIO("free after clWaitForEvents", free_memory_after(by_event))
    SCENARIO("free after a blocking read", free_memory_after(by_reading))
    SCENARIO("overflow", overflow())
    SCENARIO("leave in flight", leave_in_flight(0))
    SCENARIO("release and leave", leave_in_flight(1))
    SCENARIO("later exit handler", later_exit_handler())
    SCENARIO("release at exit", release_at_exit())
    SCENARIO("interrupt", interrupt(SIG_DFL))
    SCENARIO("handled interrupt", interrupt(ignore))
    SCENARIO("cl_intel_unified_shared_memory", unified_memory())
    SCENARIO("cl_ext_buffer_device_address", device_addresses())
    SCENARIO("shared memory", shared_memory())
    SCENARIO("opaque addresses", opaque_addresses())
    SCENARIO("unknown setter", unknown_setter())
    return 2;
}
