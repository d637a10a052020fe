// One thread waits in a plain sleep(), with no signal handler anywhere.
// Right: a checkpoint or a move does not end the sleep early.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void *limit(void *unused) {
    unsigned left = sleep(3600);
    printf("a sleep of an hour ended with %u s to go\n", left);
    exit(1);
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, 0, limit, 0);
    for (int step = 1;; step++) printf("%d\n", step), fflush(stdout), usleep(100000);
}
