/* The layer as the loader sees it, and the queries that announce the extensions. */
#include "shim.h"
#include <stdlib.h>
#include <string.h>

#define FAMILY "_command_buffer" /* the driver's own, and its vendor's additions, are hidden */
#define BASE "cl_khr" FAMILY
#define MUTABLE BASE "_mutable_dispatch"
#define VERSION(major, minor, patch) ((major) << 22 | (minor) << 12 | (patch))

enum {
    PLATFORM_EXTENSIONS = 0x0904, PLATFORM_EXTENSION_VERSIONS = 0x0907,
    DEVICE_QUEUE_PROPERTIES = 0x102A, DEVICE_EXTENSIONS = 0x1030, DEVICE_EXTENSION_VERSIONS = 0x1060,
    DEVICE_MAX_ON_DEVICE_QUEUES = 0x1051,
    SUPPORTED_QUEUE_PROPERTIES = 0x129A, CAPABILITIES = 0x12A9, REQUIRED_QUEUE_PROPERTIES = 0x12AA,
    MUTABLE_DISPATCH_CAPABILITIES = 0x12B0,
    LAYER_API_VERSION = 0x4240, LAYER_NAME = 0x4241,
};
enum { PRINTF = 1, DEVICE_SIDE_ENQUEUE = 2, SIMULTANEOUS_USE = 4, OUT_OF_ORDER = 1, PROFILING = 2, EVERY_FIELD = 31 };

struct extension { uint32_t version; char name[64]; };
typedef int query(handle, unsigned, ANSWER);

struct next next;
static uint32_t base_version = VERSION(1, 0, 0);
static int keeps_native;
EXPORT int cmdbuf_only_listens; /* for track_native_calls(), which announces no extension */

int answer(const void *data, size_t length, ANSWER) {
    if (value && room < length) return CL_INVALID_VALUE;
    if (value) memcpy(value, data, length);
    if (size) *size = length;
    return 0;
}

/* The driver's answer, in memory with room for our two extensions. */
static void *ask(query *get, handle subject, unsigned name, size_t *length, int *code) {
    if ((*code = get(subject, name, 0, NULL, length))) return NULL;
    void *reply = calloc(1, *length + 2 * sizeof(struct extension));
    *code = reply ? get(subject, name, *length, reply, NULL) : CL_OUT_OF_HOST_MEMORY;
    if (*code) free(reply);
    return *code ? NULL : reply;
}

static int device_stays_native(handle device) {
    if (cmdbuf_only_listens) return 1;
    size_t length;
    int code;
    char *names = keeps_native ? ask(next.GetDeviceInfo, device, DEVICE_EXTENSIONS, &length, &code) : NULL;
    int is_native = names && strstr(names, BASE);
    free(names);
    return is_native;
}

static int platform_stays_native(handle platform) {
    handle device;
    if (cmdbuf_only_listens) return 1;
    return keeps_native && !next.GetDeviceIDs(platform, 0xFFFFFFFF, 1, &device, NULL) &&
           device_stays_native(device);
}

static int list_names(query *get, handle subject, unsigned name, ANSWER) {
    size_t length;
    int code;
    char *names = ask(get, subject, name, &length, &code), *end = names, *rest;
    if (!names) return code;
    for (char *each = strtok_r(names, " ", &rest); each; each = strtok_r(NULL, " ", &rest))
        if (!strstr(each, FAMILY)) {
            length = strlen(each);
            end = (char *)memmove(end, each, length) + length;
            *end++ = ' ';
        }
    strcpy(end, BASE " " MUTABLE);
    code = answer(names, strlen(names) + 1, room, value, size);
    free(names);
    return code;
}

static int list_versions(query *get, handle subject, unsigned name, ANSWER) {
    size_t length, count = 0;
    int code;
    struct extension *all = ask(get, subject, name, &length, &code);
    if (!all) return code;
    for (size_t i = 0; i < length / sizeof *all; i++)
        if (!strstr(all[i].name, FAMILY)) all[count++] = all[i];
    all[count++] = (struct extension){base_version, BASE};
    all[count++] = (struct extension){VERSION(0, 9, 5), MUTABLE};
    code = answer(all, count * sizeof *all, room, value, size);
    free(all);
    return code;
}

int GetPlatformInfo(handle platform, unsigned name, ANSWER) {
    int is_list = name == PLATFORM_EXTENSIONS || name == PLATFORM_EXTENSION_VERSIONS;
    if (!is_list || platform_stays_native(platform))
        return next.GetPlatformInfo(platform, name, room, value, size);
    return (name == PLATFORM_EXTENSIONS ? list_names : list_versions)(
        next.GetPlatformInfo, platform, name, room, value, size);
}

int GetDeviceInfo(handle device, unsigned name, ANSWER) {
    int is_list = name == DEVICE_EXTENSIONS || name == DEVICE_EXTENSION_VERSIONS;
    int is_ours = name == CAPABILITIES || name == MUTABLE_DISPATCH_CAPABILITIES ||
                  name == SUPPORTED_QUEUE_PROPERTIES || name == REQUIRED_QUEUE_PROPERTIES;
    if (!(is_list || is_ours) || device_stays_native(device))
        return next.GetDeviceInfo(device, name, room, value, size);
    if (is_list)
        return (name == DEVICE_EXTENSIONS ? list_names : list_versions)(
            next.GetDeviceInfo, device, name, room, value, size);
    uint64_t bits;
    int code = next.GetDeviceInfo(device, DEVICE_QUEUE_PROPERTIES, sizeof bits, &bits, NULL);
    if (code) return code;
    uint32_t device_queues = 0;
    next.GetDeviceInfo(device, DEVICE_MAX_ON_DEVICE_QUEUES, sizeof device_queues, &device_queues, NULL);
    bits = name == SUPPORTED_QUEUE_PROPERTIES ? bits & (OUT_OF_ORDER | PROFILING)
         : name == CAPABILITIES ? PRINTF | SIMULTANEOUS_USE | (device_queues ? DEVICE_SIDE_ENQUEUE : 0)
         : name == MUTABLE_DISPATCH_CAPABILITIES ? EVERY_FIELD : 0;
    return answer(&bits, sizeof bits, room, value, size);
}

void *GetExtensionFunctionAddressForPlatform(handle platform, const char *name) {
    /* The driver's own functions must not be handed one of our buffers. */
    int is_hidden = name && (!strncmp(name, "clCommand", 9) || strstr(name, "CommandBuffer"));
    void *ours = entry_point(name);
    if ((ours || is_hidden) && platform && !platform_stays_native(platform)) return ours;
    return observed(name, next.GetExtensionFunctionAddressForPlatform(platform, name));
}

void *GetExtensionFunctionAddress(const char *name) {
    if (name && !strcmp(name, "cmdbuf_layer")) return &next; /* tells whether a loader has us */
    void *ours = keeps_native || cmdbuf_only_listens ? NULL : entry_point(name);
    return ours ? ours : observed(name, next.GetExtensionFunctionAddress(name));
}

EXPORT int clGetLayerInfo(unsigned name, ANSWER) {
    static const uint32_t api_version = 100;
    if (name == LAYER_API_VERSION) return answer(&api_version, sizeof api_version, room, value, size);
    if (name == LAYER_NAME) return answer("cmdbuf", sizeof "cmdbuf", room, value, size);
    return CL_INVALID_VALUE;
}

/* A process may have two loaders: its own, and PyOpenCL's. Every call of either goes on to the
 * first, since a newer loader can crash on objects that an older one made. */
EXPORT int clInitLayer(unsigned count, void *const *target, unsigned *our_count, void ***ours) {
    enum { NEEDED = 138, ROOM = 512 };
    static void *table[ROOM];
    if (count < NEEDED || !target || !our_count || !ours) return CL_INVALID_VALUE;
    if (!next.GetDeviceInfo) {
#define LINK(place, result, name, ...) next.name = (result (*)(__VA_ARGS__))target[place];
#define INSTALL(place, result, name, ...) table[place] = (void *)name;
        memcpy(table, target, (count < ROOM ? count : ROOM) * sizeof *table);
        HOOKS(LINK) ALSO_CALLED(LINK) HOOKS(INSTALL)
        install_listening(table, count);
        const char *version = getenv("CMDBUF_LAYER_VERSION");
        if (version) base_version = (uint32_t)strtoul(version, NULL, 10);
        is_saving = getenv("CMDBUF_SAVE_FOLDER") != NULL;
        keeps_native = getenv("CMDBUF_LAYER_KEEP_NATIVE") != NULL;
    }
    *our_count = count < ROOM ? count : ROOM;
    *ours = table;
    return 0;
}

EXPORT int clInitLayerWithProperties(unsigned count, void *const *target, unsigned *our_count,
                                     void ***ours, const void *properties) {
    return clInitLayer(count, target, our_count, ours);
}

EXPORT int clDeinitLayer(void) { return 0; }
