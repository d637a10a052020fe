// Its main thread sleeps, and it handles SIGTERM, as most daemons do. A child waits in poll().
// Right: neither wait ends early.
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static void noted(int number) {}

int main(void) {
    if (!fork()) {
        for (int step = 1; poll(0, 0, 100) == 0; step++) printf("%d\n", step), fflush(stdout);
        kill(getppid(), SIGTERM);
        return 1;
    }
    signal(SIGTERM, noted);
    struct timespec hour = {3600, 0}, left;
    nanosleep(&hour, &left);
    puts("a wait ended early");
    return 1;
}
