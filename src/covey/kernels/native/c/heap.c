// A step frees and allocates the same large tensors over and over. By default glibc hands each
// back to the system, and faulting its pages in again can take longer than computing with it.
#include <limits.h>
#include <stdlib.h>

#include "simd.h"

#ifdef __GLIBC__
#include <malloc.h>
#include <sys/mman.h>
#endif

// Keep freed memory for reuse, and ask for huge pages for the heap's next `ahead` bytes. With
// `trim`, first hand back the pages that are free now.
EXPORT void tune_heap(i64 ahead, bool trim) {
#ifdef __GLIBC__
    if (trim) malloc_trim(0);
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, -1);
    // The heap grows by this address space, but takes memory only as it is used.
    char *room = malloc(ahead);
    if (room) madvise(room + -(uintptr_t)room % 65536, ahead - 65536, MADV_HUGEPAGE);
    free(room);
#endif
}
