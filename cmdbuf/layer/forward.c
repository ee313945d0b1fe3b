/* The extension's entry points. Each passes its arguments, as words, to entries.py, in the
 * process's own interpreter or else in one that the first call starts. */
#define _GNU_SOURCE
#include "shim.h"
#include <dlfcn.h>
#include <locale.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#define ENTRIES(X) \
    X(CreateCommandBuffer, 4) X(FinalizeCommandBuffer, 1) X(RetainCommandBuffer, 1) \
    X(ReleaseCommandBuffer, 1) X(EnqueueCommandBuffer, 6) X(GetCommandBufferInfo, 5) \
    X(CommandBarrierWithWaitList, 7) X(CommandNDRangeKernel, 12) X(CommandFillBuffer, 12) \
    X(CommandCopyBuffer, 12) X(CommandCopyBufferRect, 16) X(CommandFillImage, 11) \
    X(CommandCopyImage, 12) X(CommandCopyBufferToImage, 12) X(CommandCopyImageToBuffer, 12) \
    X(CommandSVMMemcpy, 10) X(CommandSVMMemFill, 11) \
    X(UpdateMutableCommands, 4) X(GetMutableCommandInfo, 5)

typedef word handler(const char *name, const word *arguments, int count);
static handler *_Atomic python_handler;
static _Atomic int has_attached;
static void *python;

#define PYTHON(result, name, ...) ((result (*)(__VA_ARGS__))dlsym(python, #name))
#define CALL(function) \
    "(lambda s, f: (f in s.path or s.path.append(f)," \
    " __import__('importlib').import_module('cmdbuf.layer.entries')." function "()))" \
    "(__import__('sys'), __import__('os').environ.get('CMDBUF_LAYER_HOME', ''))"

/* entries.py attaches its handler when it starts, and NULL before its interpreter ends. */
EXPORT void cmdbuf_attach(handler *attached) {
    python_handler = attached;
    has_attached = 1;
}

static void run_python(const char *statement) {
    int state = PYTHON(int, PyGILState_Ensure, void)();
    PYTHON(int, PyRun_SimpleStringFlags, const char *, void *)(statement, NULL);
    PYTHON(void, PyGILState_Release, int)(state);
}

static void leave(void) { run_python(CALL("leave")); }

static void start(void) {
    python = RTLD_DEFAULT;
    if (dlsym(python, "Py_IsInitialized") && PYTHON(int, Py_IsInitialized, void)()) {
        run_python(CALL("start"));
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
    PYTHON(void, Py_InitializeEx, int)(0);
    PYTHON(void *, PyEval_SaveThread, void)();
    if (locale) setlocale(LC_CTYPE, locale); /* which Python has changed */
    free(locale);
    run_python(CALL("start"));
    if (has_attached) atexit(leave);
}

static word forward(const char *name, const word *arguments, int count) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    handler *attached = python_handler;
    if (attached) return attached(name, arguments, count);
    if (strcmp(name, "CreateCommandBuffer"))
        return has_attached && !strcmp(name, "ReleaseCommandBuffer") ? 0 : (word)CL_INVALID_OPERATION;
    if (arguments[3]) *(int *)arguments[3] = CL_INVALID_OPERATION;
    return 0;
}

/* Every parameter is an integer or a pointer, which Linux passes alike to a variadic function. */
#define DEFINE(name, count) \
    static word name(word first, ...) { \
        word arguments[count] = {first}; \
        va_list rest; \
        va_start(rest, first); \
        for (int i = 1; i < count; i++) arguments[i] = va_arg(rest, word); \
        va_end(rest); \
        return forward(#name, arguments, count); \
    }
ENTRIES(DEFINE)

void *entry_point(const char *wanted) {
#define MATCH(name, count) if (wanted && !strcmp(wanted, "cl" #name "KHR")) return (void *)name;
    ENTRIES(MATCH)
    return NULL;
}
