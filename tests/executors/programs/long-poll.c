// One thread waits in poll() for an hour, with no signal handler anywhere.
// Right: the wait goes on, or its end is named.
// case: say=EINTR
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *limit(void *unused) { for (;;) poll(0, 0, 3600000); }

int main(void) {
    pthread_t thread;
    pthread_create(&thread, 0, limit, 0);
    for (int step = 1;; step++) printf("%d\n", step), fflush(stdout), usleep(100000);
}
