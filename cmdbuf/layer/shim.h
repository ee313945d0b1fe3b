/* What the parts of the layer's shim share. It links to neither OpenCL nor Python. */
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#pragma GCC visibility push(hidden)

typedef void *handle;
typedef uintptr_t word;
typedef void event_callback(handle event, int status, void *data);

enum { CL_OUT_OF_HOST_MEMORY = -6, CL_INVALID_VALUE = -30, CL_INVALID_OPERATION = -59 };

#define ANSWER size_t room, void *value, size_t *size
/* The calls that we take over, with their places in the loader's dispatch table. */
#define HOOKS(X) \
    X(1, int, GetPlatformInfo, handle platform, unsigned name, ANSWER) \
    X(3, int, GetDeviceInfo, handle device, unsigned name, ANSWER) \
    X(34, handle, CreateKernel, handle program, const char *name, int *code) \
    X(35, int, CreateKernelsInProgram, handle program, unsigned room, handle *kernels, unsigned *count) \
    X(37, int, ReleaseKernel, handle kernel) \
    X(38, int, SetKernelArg, handle kernel, unsigned index, size_t size, const void *value) \
    X(41, int, WaitForEvents, unsigned count, const handle *events) \
    X(42, int, GetEventInfo, handle event, unsigned name, ANSWER) \
    X(45, int, GetEventProfilingInfo, handle event, unsigned name, ANSWER) \
    X(47, int, Finish, handle queue) \
    X(65, void *, GetExtensionFunctionAddress, const char *name) \
    X(81, int, SetEventCallback, handle event, int status, event_callback *function, void *data) \
    X(84, handle, CreateUserEvent, handle context, int *code) \
    X(85, int, SetUserEventStatus, handle event, int status) \
    X(107, void *, GetExtensionFunctionAddressForPlatform, handle platform, const char *name) \
    X(126, void *, SVMAlloc, handle context, uint64_t flags, size_t size, unsigned alignment) \
    X(127, void, SVMFree, handle context, void *start) \
    X(134, int, SetKernelArgSVMPointer, handle kernel, unsigned index, const void *pointer) \
    X(135, int, SetKernelExecInfo, handle kernel, unsigned name, size_t size, const void *value) \
    X(137, handle, CloneKernel, handle kernel, int *code)
#define ALSO_CALLED(X) \
    X(2, int, GetDeviceIDs, handle platform, uint64_t type, unsigned room, handle *devices, unsigned *count) \
    X(28, int, RetainProgram, handle program) \
    X(39, int, GetKernelInfo, handle kernel, unsigned name, ANSWER) \
    X(43, int, RetainEvent, handle event) \
    X(44, int, ReleaseEvent, handle event)

#define DECLARE(place, result, name, ...) result name(__VA_ARGS__);
#define MEMBER(place, result, name, ...) result (*name)(__VA_ARGS__);
HOOKS(DECLARE)
extern struct next { HOOKS(MEMBER) ALSO_CALLED(MEMBER) } next;

/* As in native.py. */
enum kind { VALUE, NO_VALUE, SVM, EXEC_INFO, VENDOR_POINTER, UNKNOWN_SETTER, STAND_IN, FIRST_EVENT, WORK_COUNTER };
struct note { struct note *next; word kind, index, size; char data[]; };
EXPORT const struct note *cmdbuf_notes(handle object);
EXPORT void cmdbuf_forget(handle object);
/* Copies the note of an object that has only one, if it is of that kind. */
int read_note(handle object, enum kind kind, void *data);

/* Calls `function(name, *words)`, and returns whether that ran to its end. */
int call_python(void *function, const char *name, const word *words, int count, word *result);

extern int is_saving;
void keep_program(handle program);

void install_listening(void **table, unsigned count);
/* Reports a call that the driver has accepted to this thread's capture, if it has one. */
void report_call(const char *name, const word *arguments, int count, int is_work, word result);

int answer(const void *data, size_t length, ANSWER);
/* The extension's function of that name, or NULL. */
void *entry_point(const char *name);
/* What the program gets for the driver's extension function of that name. */
void *observed(const char *name, void *function);
#pragma GCC visibility pop
