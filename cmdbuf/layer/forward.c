/* The extension's entry points. Each passes its arguments, as words, to entries.py, in the
 * process's own interpreter or else in one that the first call starts. */
#define _GNU_SOURCE
#include "shim.h"
#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>
#ifdef __GLIBC__
#include <sys/syscall.h>
#include <unistd.h>
#endif

/* Each has its true parameters, since some systems pass a 32-bit or a variadic one differently. */
#define ORDER unsigned wait_count, word waits, word point, word command
#define RECORD(X, name, parameters, ...) \
    X(int, name, (word buffer, word queue, word properties, parameters, ORDER), \
      buffer, queue, properties, __VA_ARGS__, wait_count, waits, point, command)
#define THREE word a, word b, word c
#define FOUR THREE, word d
#define FIVE FOUR, word e
#define NINE FIVE, word f, word g, word h, word i
#define FIVE_B32 word a, unsigned b, word c, word d, word e
#define ENTRIES(X) \
    X(word, CreateCommandBuffer, (unsigned a, word b, word c, word d), a, b, c, d) \
    X(int, FinalizeCommandBuffer, (word a), a) \
    X(int, RetainCommandBuffer, (word a), a) \
    X(int, ReleaseCommandBuffer, (word a), a) \
    X(int, EnqueueCommandBuffer, (unsigned a, word b, word c, unsigned d, word e, word f), a, b, c, d, e, f) \
    X(int, UpdateMutableCommands, (word a, unsigned b, word c, word d), a, b, c, d) \
    X(int, GetCommandBufferInfo, (FIVE_B32), a, b, c, d, e) \
    X(int, GetMutableCommandInfo, (FIVE_B32), a, b, c, d, e) \
    X(int, CommandBarrierWithWaitList, (THREE, ORDER), a, b, c, wait_count, waits, point, command) \
    RECORD(X, CommandNDRangeKernel, FIVE_B32, a, b, c, d, e) \
    RECORD(X, CommandFillBuffer, FIVE, a, b, c, d, e) \
    RECORD(X, CommandCopyBuffer, FIVE, a, b, c, d, e) \
    RECORD(X, CommandCopyBufferRect, NINE, a, b, c, d, e, f, g, h, i) \
    RECORD(X, CommandFillImage, FOUR, a, b, c, d) \
    RECORD(X, CommandCopyImage, FIVE, a, b, c, d, e) \
    RECORD(X, CommandCopyBufferToImage, FIVE, a, b, c, d, e) \
    RECORD(X, CommandCopyImageToBuffer, FIVE, a, b, c, d, e) \
    RECORD(X, CommandSVMMemcpy, THREE, a, b, c) \
    RECORD(X, CommandSVMMemFill, FOUR, a, b, c, d)

static void *_Atomic python_handler;
static _Atomic int has_attached;
static void *python = RTLD_DEFAULT;
static int is_python_ours;

#define PYTHON(result, name, ...) \
    ({ static void *_Atomic found; (result (*)(__VA_ARGS__))(found ?: (found = dlsym(python, #name))); })
/* The launcher's cmdbuf goes first on the path of its own Python, and last on a program's. */
#define FIRST "0"
#define LAST "len(s.path)"
#define CALL(function, place) \
    "(lambda s, f: (f in s.path or s.path.insert(" place ", f)," \
    " __import__('importlib').import_module('cmdbuf.layer.entries')." function "()))" \
    "(__import__('sys'), __import__('os').environ.get('CMDBUF_LAYER_HOME', ''))"

/* entries.py attaches its handler when it starts, and NULL before its interpreter ends. */
EXPORT void cmdbuf_attach(void *attached) {
    python_handler = attached;
    has_attached = 1;
}

static void run_python(const char *statement) {
    int state = PYTHON(int, PyGILState_Ensure, void)();
    PYTHON(int, PyRun_SimpleStringFlags, const char *, void *)(statement, NULL);
    PYTHON(void, PyGILState_Release, int)(state);
}

static int raise_again(void *error) {
    PYTHON(void, PyErr_Restore, void *, void *, void *)(PYTHON(void *, PyObject_Type, void *)(error), error, NULL);
    return -1;
}

/* A signal's handler may raise before a function's first line, so only C can catch that. It cannot
 * pass through our caller's frames, and is raised in the next Python code that runs. */
static void put_off_exception(void) {
    void *type, *error, *traceback;
    PYTHON(void, PyErr_Fetch, void **, void **, void **)(&type, &error, &traceback);
    PYTHON(void, PyErr_NormalizeException, void **, void **, void **)(&type, &error, &traceback);
    PYTHON(void, Py_DecRef, void *)(type);
    PYTHON(void, Py_DecRef, void *)(traceback);
    PYTHON(int, Py_AddPendingCall, int (*)(void *), void *)(raise_again, error);
}

/* The current exception is set aside, since a destructor may call OpenCL while one is being raised.
 * The collector is paused, as it could run a finalizer that wants a lock which our caller holds. */
int call_python(void *function, const char *name, const word *words, int count, word *result) {
    int state = PYTHON(int, PyGILState_Ensure, void)();
    int was_collecting = !is_python_ours && PYTHON(int, PyGC_Disable, void)();
    void *type, *error, *traceback;
    PYTHON(void, PyErr_Fetch, void **, void **, void **)(&type, &error, &traceback);
    void *arguments = PYTHON(void *, PyTuple_New, size_t)(1 + count);
    for (int i = 0; arguments && i <= count; i++)
        PYTHON(int, PyTuple_SetItem, void *, size_t, void *)(arguments, i,
            i ? PYTHON(void *, PyLong_FromSize_t, size_t)(words[i - 1])
              : PYTHON(void *, PyUnicode_FromString, const char *)(name));
    void *reply = PYTHON(void *, PyErr_Occurred, void)()
        ? NULL : PYTHON(void *, PyObject_CallObject, void *, void *)(function, arguments);
    if (!reply) put_off_exception();
    else if (result) *result = PYTHON(unsigned long, PyLong_AsUnsignedLongMask, void *)(reply);
    PYTHON(void, Py_DecRef, void *)(arguments);
    PYTHON(void, Py_DecRef, void *)(reply);
    PYTHON(void, PyErr_Restore, void *, void *, void *)(type, error, traceback);
    if (was_collecting) PYTHON(int, PyGC_Enable, void)();
    PYTHON(void, PyGILState_Release, int)(state);
    return reply != NULL;
}

static void leave(void) { run_python(CALL("leave", LAST)); }

#ifdef __GLIBC__
static void let_work_end(void *unused) { run_python(CALL("let_work_end", LAST)); }

/* A driver that compiles as it launches adds exit handlers after ours, and so they run first,
 * under its own running work. The exiting thread's destructors come before them all. */
static void precede_exit_handlers(void) {
    static _Thread_local int has_looked;
    if (has_looked) return;
    has_looked = 1;
    int (*at_thread_exit)(void (*)(void *), void *, void *) = dlsym(RTLD_DEFAULT, "__cxa_thread_atexit_impl");
    if (at_thread_exit && syscall(SYS_gettid) == getpid()) at_thread_exit(let_work_end, NULL, &python);
}
#else
static void precede_exit_handlers(void) {}
#endif

static void act_by_default(int number) {
    signal(number, SIG_DFL);
    raise(number);
}

/* Python takes Ctrl-C over if it has no handler when the signal module is first imported. So that
 * import is done now, behind a handler that acts as none would. */
static void initialize_python(void) {
    struct sigaction found, stand_in = {.sa_handler = act_by_default};
    int is_default = !sigaction(SIGINT, NULL, &found) && found.sa_handler == SIG_DFL;
    if (is_default) sigaction(SIGINT, &stand_in, NULL);
    PYTHON(void, Py_InitializeEx, int)(0);
    PYTHON(void *, PyImport_ImportModule, const char *)("signal");
    if (is_default) sigaction(SIGINT, &found, NULL);
}

static void start(void) {
    if (dlsym(python, "Py_IsInitialized") && PYTHON(int, Py_IsInitialized, void)()) {
        run_python(CALL("start", LAST));
        if (!has_attached)
            fprintf(stderr, "cmdbuf: the layer cannot start unless the program's Python imports "
                            "the same copy of cmdbuf as the launcher's\n");
        return;
    }
    const char *library = getenv("CMDBUF_LAYER_LIBPYTHON"), *program = getenv("CMDBUF_LAYER_PYTHON");
    if (!library || !program || !(python = dlopen(library, RTLD_NOW | RTLD_GLOBAL))) {
        fprintf(stderr, "cmdbuf: the layer cannot start Python: %s\n",
                library && program ? dlerror() : "start the program with `python -m cmdbuf run`");
        return;
    }
    char *locale = strdup(setlocale(LC_CTYPE, NULL));
    PYTHON(void, Py_SetProgramName, const wchar_t *)(
        PYTHON(wchar_t *, Py_DecodeLocale, const char *, size_t *)(program, NULL));
    initialize_python();
    PYTHON(void *, PyEval_SaveThread, void)();
    if (locale) setlocale(LC_CTYPE, locale); /* which Python has changed */
    free(locale);
    run_python(CALL("start", FIRST));
    if ((is_python_ours = has_attached)) atexit(leave);
}

static word forward(const char *name, const word *arguments, int count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    if (is_python_ours) precede_exit_handlers();
    void *attached = python_handler;
    word result;
    if (attached && call_python(attached, name, arguments, count, &result)) return result;
    if (!attached && has_attached && !strcmp(name, "ReleaseCommandBuffer")) return 0;
    int code = attached ? CL_OUT_OF_HOST_MEMORY : CL_INVALID_OPERATION;
    if (strcmp(name, "CreateCommandBuffer")) return (word)code;
    if (arguments[3]) *(int *)arguments[3] = code;
    return 0;
}

/* Set by deferred_free.py while a submission keeps alive what the program has let go of. */
EXPORT _Atomic int cmdbuf_has_deferred_frees;

static int after_waiting(int code) {
    static _Thread_local int is_freeing; /* which itself waits */
    if (cmdbuf_has_deferred_frees && !is_freeing) {
        is_freeing = 1;
        forward("FreeDeferred", NULL, 0);
        is_freeing = 0;
    }
    return code;
}

int Finish(handle queue) {
    int code = next.Finish(queue);
    if (!code) report_call("Finish", (word[]){(word)queue}, 1, 0, 0);
    return after_waiting(code);
}

int WaitForEvents(unsigned count, const handle *events) {
    int code = next.WaitForEvents(count, events);
    if (!code) report_call("WaitForEvents", (word[]){count, (word)events}, 2, 0, 0);
    return after_waiting(code);
}

#define DEFINE(result, name, parameters, ...) \
    static result name parameters { \
        const word arguments[] = {__VA_ARGS__}; \
        return (result)forward(#name, arguments, sizeof arguments / sizeof *arguments); \
    }
ENTRIES(DEFINE)

void *entry_point(const char *wanted) {
#define MATCH(result, name, ...) if (wanted && !strcmp(wanted, "cl" #name "KHR")) return (void *)name;
    ENTRIES(MATCH)
    return NULL;
}
