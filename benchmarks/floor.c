/* The driver's floor: launches with their arguments already set, and no events. */
#include <stddef.h>

struct launch { void *kernel; size_t global, local; };
typedef int enqueue_t(void *, void *, unsigned, const size_t *, const size_t *, const size_t *,
                      unsigned, const void *, void *);

int launch_all(enqueue_t *enqueue, void *queue, const struct launch *launches, size_t count) {
    for (const struct launch *l = launches; l < launches + count; l++) {
        int code = enqueue(queue, l->kernel, 1, NULL, &l->global, l->local ? &l->local : NULL,
                           0, NULL, NULL);
        if (code) return code;
    }
    return 0;
}
