/* What `run --save` needs to know of a program, and OpenCL cannot be asked for later: the extent of
 * each SVM allocation, and the source of each kernel. Without that option, nothing is kept. */
#include "shim.h"
#include <pthread.h>
#include <stdlib.h>

int is_saving;
static struct allocation { struct allocation *next; word start, size; } *newest;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Intel forgets a program that has been released, though its kernels live on. */
void keep_program(handle program) {
    if (is_saving) next.RetainProgram(program);
}

void *SVMAlloc(handle context, uint64_t flags, size_t size, unsigned alignment) {
    void *start = next.SVMAlloc(context, flags, size, alignment);
    struct allocation *noted = start && is_saving ? malloc(sizeof *noted) : NULL;
    if (!noted) return start;
    pthread_mutex_lock(&lock);
    *noted = (struct allocation){newest, (word)start, size};
    newest = noted;
    pthread_mutex_unlock(&lock);
    return start;
}

static struct allocation **around(word address) {
    struct allocation **place = &newest;
    while (*place && address - (*place)->start >= (*place)->size) place = &(*place)->next;
    return place;
}

void SVMFree(handle context, void *start) {
    pthread_mutex_lock(&lock);
    struct allocation **place = around((word)start), *noted = *place;
    if (noted) *place = noted->next;
    pthread_mutex_unlock(&lock);
    free(noted);
    next.SVMFree(context, start);
}

/* Gives the start and the size of the allocation around an address, if there is one. */
EXPORT int cmdbuf_svm_allocation(word address, word extent[2]) {
    pthread_mutex_lock(&lock);
    const struct allocation *noted = *around(address);
    if (noted) extent[0] = noted->start, extent[1] = noted->size;
    pthread_mutex_unlock(&lock);
    return noted != NULL;
}
