/* Takes CRIU into a container's mounts. It is a plugin, and for a restore is preloaded as well. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int number_in(const char *variable) {
    const char *digits = getenv(variable);
    int number = 0;
    /* By hand, as `atoi` may need a newer C library than the one that CRIU brings. */
    while (digits && *digits) number = number * 10 + *digits++ - '0';
    return digits ? number : -1;
}

/* By now CRIU has its libraries, its cache of the kernel's features and its folders, all from the
 * agent's files. From here on the pod decides what a path means. So CRIU keeps its working folder,
 * where it writes statistics, and is left no path on which to find a helper program. */
static int enter(int stage) {
    (void)stage;
    int mounts = number_in("DECAMP_MOUNTS"), folder = open(".", O_PATH);
    return setns(mounts, CLONE_NEWNS) || fchdir(folder) || close(mounts) || close(folder) ||
                   setenv("PATH", "/proc/none", 1)
               ? -1
               : 0;
}

/* As `cr_plugin_desc_t` in criu-plugin.h, version 0.2.0, with no hooks. */
struct {
    const char *name;
    int (*init)(int stage);
    void (*exit)(int stage, int result);
    unsigned version, hooks;
} CR_PLUGIN_DESC = {"decamp", enter, NULL, 2 << 8, 0};

/* CRIU makes the keeper a subreaper again only after its helpers have left their orphans to the
 * launcher, where the next dump would miss them. The keeper calls this before it forks. */
pid_t setsid(void) {
    if (number_in("DECAMP_KEEPER") == getpid()) prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
    return syscall(SYS_setsid);
}
