/* Keeps the job out of the driver's calls that look at its memory, while that memory is away.
 *
 * The driver's own lock is not enough. A copy looks up its memory first and waits for that lock
 * afterwards, so it would go on with what it had found before the memory was replaced.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <time.h>

#include "library.h"

#define UNLOCKED PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP

/* Each call is a reader. A waiting writer holds up new ones, so a busy job comes to rest too. */
static pthread_rwlock_t calls = UNLOCKED;
static __thread unsigned depth; /* A profiler's callback may make a call inside another. */
static bool at_rest;

void begin_call(void) {
    if (!depth++) pthread_rwlock_rdlock(&calls);
}

void end_call(void) {
    if (!--depth) pthread_rwlock_unlock(&calls);
}

bool bring_to_rest(uint64_t milliseconds) {
    struct timespec limit;
    clock_gettime(CLOCK_REALTIME, &limit);
    uint64_t nanoseconds = limit.tv_nsec + milliseconds * 1000000;
    limit.tv_sec += nanoseconds / 1000000000, limit.tv_nsec = nanoseconds % 1000000000;
    return at_rest = at_rest || !pthread_rwlock_timedwrlock(&calls, &limit);
}

void end_rest(void) {
    if (at_rest) pthread_rwlock_unlock(&calls);
    at_rest = false;
}

static void after_fork(void) {
    calls = (pthread_rwlock_t)UNLOCKED;
    at_rest = false;
}

__attribute__((constructor)) static void set_up(void) { pthread_atfork(NULL, NULL, after_fork); }
