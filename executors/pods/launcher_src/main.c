/* The command of a pod's saved container. It has no privileges.
 *
 *   install FOLDER                  copy this program to FOLDER/launcher
 *   run [--entrypoint] -- WORD...   be the container's first process; see run.c
 *   started [-- PROBE...]           fail unless the job runs, and then run the pod's own probe
 */
#include "launcher.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

static int install(const char *folder) {
    int from = open("/proc/self/exe", O_RDONLY), to = -1;
    ssize_t copied = -1;
    if (from >= 0 && !chdir(folder)) to = open("launcher.new", O_WRONLY | O_CREAT | O_TRUNC, 0755);
    while (to >= 0 && (copied = sendfile(to, from, NULL, 1 << 30)) > 0) continue;
    /* The saved container may have another user, so the umask must not count. */
    if (copied || fchmod(to, 0755) || close(to) || rename("launcher.new", "launcher"))
        err(1, "cannot install the launcher in %s", folder);
    /* The shim mounts the job's handshake folder here. */
    if (mkdir("handshake", 0755) && errno != EEXIST) err(1, "cannot make a folder in %s", folder);
    return 0;
}

static int started(char **probe) {
    char name[32] = "";
    if (read(open("/proc/1/comm", O_RDONLY), name, sizeof name - 1) < 0) err(1, "/proc/1/comm");
    if (strcmp(name, NAME_PREFIX "running\n"))
        errx(1, "the job does not run yet; see the pod's decamp/Protected condition");
    if (!*probe) return 0;
    execvp(*probe, probe);
    err(127, "cannot run %s", *probe);
}

int main(int count, char **words) {
    if (count == 3 && !strcmp(words[1], "install")) return install(words[2]);
    if (count == 2 && !strcmp(words[1], "started")) return started(words + 2);
    if (count > 3 && !strcmp(words[1], "started") && !strcmp(words[2], "--"))
        return started(words + 3);
    if (count > 3 && !strcmp(words[1], "run")) {
        if (!strcmp(words[2], "--")) return run(words + 3, 0);
        if (!strcmp(words[2], "--entrypoint") && !strcmp(words[3], "--")) return run(words + 4, 1);
    }
    errx(2, "say `install FOLDER`, `run [--entrypoint] -- COMMAND...` or `started`");
}
