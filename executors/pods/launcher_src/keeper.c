/* The keeper: the job's parent, and the root of the tree that is saved.
 *
 * It leads a session and adopts orphans, so that no process of the job is left out of a save. Its
 * only ties to the launcher are signals and its exit code, so any later launcher can take it over.
 */
#include "launcher.h"

#include <err.h>
#include <errno.h>
#include <link.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* In the next pod, probes and `kubectl exec` take the pids below this before a restore can. */
enum { FIRST_PID = 1000 };

int exit_code(int status) {
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* Only root may set the next pid, so the low ones are used up instead. */
static void skip_low_pids(void) {
    for (;;) {
        pid_t child = vfork();
        if (!child) _exit(0);
        if (child < 0 || waitpid(child, NULL, 0) < 0 || child >= FIRST_PID) return;
    }
}

/* Run from a copy in memory, which is saved. The next pod's file may be of another build. */
static void leave_file(void) {
    const ElfW(Phdr) *part = (void *)getauxval(AT_PHDR), *end = part + getauxval(AT_PHNUM);
    size_t page = getauxval(AT_PAGESZ);
    for (; part < end; part++) {
        if (part->p_type != PT_LOAD) continue;
        char *start = (char *)(part->p_vaddr / page * page);
        size_t size = (part->p_vaddr % page + part->p_filesz + page - 1) / page * page;
        int rights = PROT_READ | (part->p_flags & PF_W ? PROT_WRITE : 0) |
                     (part->p_flags & PF_X ? PROT_EXEC : 0);
        void *copy = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (copy == MAP_FAILED || mprotect(memcpy(copy, start, size), size, rights)) return;
        mremap(copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, start);
    }
}

static void become_job(char **command, char **variables) {
    sigset_t none;
    sigemptyset(&none);
    setpgid(0, 0);
    while (*variables) putenv(*variables++);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execvp(*command, command);
    err(errno == ENOENT ? 127 : 126, "cannot run %s", *command);
}

/* Every signal is blocked already. */
static void keep(char **command, char **variables) {
    sigset_t all;
    sigfillset(&all);
    closefrom(3);
    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_NAME, NAME_PREFIX "keeper");
    leave_file();
    pid_t job = fork();
    if (job < 0) err(126, "cannot start %s", *command);
    if (!job) become_job(command, variables);
    for (;;) {
        int status, number = sigwaitinfo(&all, NULL);
        /* A thaw reaches every process by itself. */
        if (number > 0 && number != SIGCHLD && number != SIGCONT) kill(job, number);
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
            if (ended == job) _exit(exit_code(status));
    }
}

pid_t start_keeper(char **command, char **variables) {
    skip_low_pids();
    pid_t keeper = fork();
    if (!keeper) keep(command, variables);
    return keeper;
}
