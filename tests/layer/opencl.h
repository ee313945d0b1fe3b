/* Just enough OpenCL for a C program of ours, so that it builds with no SDK. The loader is opened
 * by path, and every argument is passed as a word. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;
typedef word function(word, word, word, word, word, word, word, word, word, word, word, word);

static void *loader;
static word platform, device, context, queue, program;

#define WORDS(a, b, c, d, e, f, g, h, i, j, k, l, ...) \
    (word)(a), (word)(b), (word)(c), (word)(d), (word)(e), (word)(f), \
    (word)(g), (word)(h), (word)(i), (word)(j), (word)(k), (word)(l)
#define CALL(address, ...) ((function *)(address))(WORDS(__VA_ARGS__, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0))
#define CL(name, ...) CALL(dlsym(loader, "cl" #name), __VA_ARGS__)
#define EXTENSION(name) CL(GetExtensionFunctionAddressForPlatform, platform, name)
#define FIND(name) EXTENSION("cl" #name "KHR")
#define KHR(name, ...) CALL(FIND(name), __VA_ARGS__)
#define EXPECT(expected, found) expect((int)(expected), (int)(found), __LINE__)

static void expect(int expected, int found, int line) {
    if (expected == found) return;
    fprintf(stderr, "line %d: expected %d, found %d\n", line, expected, found);
    exit(1);
}

/* On the first device of the platform whose version string is `version`; its queue profiles. */
static void set_up(const char *path, const char *version, const char *source, int profiles) {
    word platforms[16];
    unsigned count = 0;
    char found[512];
    /* A loader that is named without a folder is global, as if the program were linked to it. */
    EXPECT(1, (loader = dlopen(path, RTLD_NOW | (strchr(path, '/') ? 0 : RTLD_GLOBAL))) != NULL);
    EXPECT(0, CL(GetPlatformIDs, 16, platforms, &count));
    while (count--) {
        EXPECT(0, CL(GetPlatformInfo, platforms[count], 0x0901, sizeof found, found, 0));
        if (!strcmp(found, version)) platform = platforms[count];
    }
    EXPECT(1, platform != 0);
    EXPECT(0, CL(GetDeviceIDs, platform, 0xFFFFFFFF, 1, &device, 0));
    context = CL(CreateContext, 0, 1, &device);
    queue = CL(CreateCommandQueue, context, device, profiles ? 2 : 0);
    program = CL(CreateProgramWithSource, context, 1, &source);
    EXPECT(0, CL(BuildProgram, program, 0, 0, ""));
}
