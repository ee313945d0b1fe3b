/* A layer to put beneath ours, which plays a vendor with setters of its own. Its "device pointer"
 * is a memory handle with the bits inverted, which no other setter would understand. */
#include <stdint.h>
#include <string.h>

enum { SET_KERNEL_ARG = 38, FIND_FOR_PLATFORM = 107, ROOM = 512 };
static void *next[ROOM], *table[ROOM];

static int set_pointer(void *kernel, unsigned index, uintptr_t pointer) {
    int (*set)(void *, unsigned, size_t, void *) = next[SET_KERNEL_ARG];
    return set(kernel, index, sizeof pointer, &(uintptr_t){~pointer});
}

static int set_novelty(void *kernel) { return 0; }

static void *find(void *platform, const char *name) {
    void *(*find_next)(void *, const char *) = next[FIND_FOR_PLATFORM];
    if (!strcmp(name, "clSetKernelArgDevicePointerEXT")) return set_pointer;
    if (!strcmp(name, "clSetKernelNovelty")) return set_novelty;
    return find_next(platform, name);
}

int clGetLayerInfo(unsigned name, size_t room, uint32_t *api_version, size_t *size) {
    if (name != 0x4240) return -30;
    if (api_version) *api_version = 100;
    if (size) *size = sizeof *api_version;
    return 0;
}

int clInitLayer(unsigned count, void **target, unsigned *our_count, void ***ours) {
    memcpy(next, target, count * sizeof *next);
    memcpy(table, target, count * sizeof *table);
    table[FIND_FOR_PLATFORM] = find;
    *our_count = count;
    *ours = table;
    return 0;
}
