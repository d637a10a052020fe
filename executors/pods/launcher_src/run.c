/* The container's first process, which is never saved. `launcher.py` is its client.
 *
 * It listens on a socket pair, of which a client copies one end with `pidfd_getfd`. That has no
 * name for a sidecar or a neighbour on the node's network to reach or to take. A request is a list
 * of words, each ended by a NUL, and brings a socket for the answer: "ok" or "no", and the state.
 */
#include "launcher.h"

#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define START_FILE "/.decamp-info/start"
#define JOB_FILE "/.decamp-info/job"

enum { INTERRUPTED = 75, CLIENTS_END = 3, MOST_WAITERS = 16, LONGEST_REQUEST = 1 << 17 };
enum { PATIENCE_MS = 10000, LOOK_EVERY_MS = 500 };
enum { SIGNALS, REQUESTS, SHIM, WAITERS, SLOTS = WAITERS + MOST_WAITERS };

static enum { WAITING, RUNNING, IDLE } phase;
static enum { NONE, HELD, PASSED } stop;
static enum { SOON, RESTORE, UNPROTECTED } start;
static const char *PHASES[] = {"waiting", "running", "idle"};
static const char *STOPS[] = {"none", "held", "passed"};
static const char *STARTS[] = {"soon", "restore", "unprotected"};

static struct pollfd slots[SLOTS];
static char **arguments, **command, *no_words[] = {NULL}, state[128];
static int stop_signal = SIGTERM, disrupted, code = -1;
static pid_t keeper;
static long long began, stop_came;
/* A shim that goes without `release` or `end` was killed, and the next is awaited until then. */
static long long awaited_until;
static int released;
/* A Job would count a deleted pod that exits with 0 as done. The agent says if it is deleted. */
static int of_a_job, has_agent;
static enum { UNKNOWN, WANTED, DELETED } standing;
static long long exited;

static long long now(void) {
    struct timespec it;
    clock_gettime(CLOCK_BOOTTIME, &it);
    return it.tv_sec * 1000LL + it.tv_nsec / 1000000;
}

static int keeper_lives(void) { return keeper && code < 0; }

static int has_shim(void) { return slots[SHIM].fd >= 0 || awaited_until; }

static void vacate(int slot) {
    close(slots[slot].fd);
    slots[slot].fd = -1;
}

static void enter(int next) {
    char name[16];
    snprintf(name, sizeof name, NAME_PREFIX "%s", PHASES[phase = next]);
    prctl(PR_SET_NAME, name);
}

static size_t count(char **words) {
    size_t length = 0;
    while (words[length]) length++;
    return length;
}

static void read_start(void) {
    char text[16] = "";
    int file = open(START_FILE, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return;
    if (read(file, text, sizeof text - 1) >= 0) {
        text[strcspn(text, "\n")] = 0;
        start = SOON;
        for (int each = RESTORE; each <= UNPROTECTED; each++)
            if (!strcmp(text, STARTS[each])) start = each;
    }
    close(file);
}

/* A keeper that is there already has been restored, and its shim lets it run. */
static int start_job(char **variables) {
    if (phase != WAITING || !(keeper || command)) return 0;
    if (!keeper && !*command) errx(127, "neither the container nor its image has a command");
    if (!keeper && (keeper = start_keeper(command, variables)) < 0) err(126, "cannot fork");
    enter(RUNNING);
    return 1;
}

static void pass_stop_on(void) {
    if (stop != HELD) return;
    if (keeper_lives()) kill(keeper, stop_signal);
    stop = PASSED;
}

/* The words are the stop signal, the length of the image's ENTRYPOINT, that, and its CMD. */
static int take_image(char **words) {
    if (count(words) < 2) return 0;
    size_t length = strtoul(words[1], NULL, 10);
    int number = atoi(words[0]);
    if (length > count(words + 2) || number <= 0 || number >= NSIG) return 0;
    if (stop == NONE) stop_signal = number;
    has_agent = 1;
    if (command) return 1;
    char **rest = *arguments ? arguments : words + 2 + length;
    size_t total = length + count(rest);
    if (!(command = calloc(total + 1, sizeof *command))) return 0;
    for (size_t at = 0; at < total; at++)
        command[at] = strdup(at < length ? words[2 + at] : rest[at - length]);
    remember_image(words);
    return 1;
}

static int adopt(pid_t pid) {
    siginfo_t unused;
    if (phase != WAITING || keeper || pid <= 1) return 0;
    if (waitid(P_PID, pid, &unused, WEXITED | WNOHANG | WNOWAIT)) return 0; /* Not our child. */
    keeper = pid;
    return 1;
}

static int attach(int client) {
    if (slots[SHIM].fd >= 0) return 0;
    slots[SHIM].fd = fcntl(client, F_DUPFD_CLOEXEC, 0);
    awaited_until = released = 0;
    return slots[SHIM].fd >= 0;
}

static int obey(const char *verb, char **words, int client) {
    if (!strcmp(verb, "image")) return take_image(words);
    if (!strcmp(verb, "attach")) return attach(client);
    if (!strcmp(verb, "start")) return start_job(words);
    if (!strcmp(verb, "adopt")) return *words && adopt(atoi(*words));
    if (!strcmp(verb, "disrupted")) disrupted = 1;
    else if (!strcmp(verb, "wanted")) standing = WANTED;
    else if (!strcmp(verb, "deleted")) standing = DELETED;
    else if (!strcmp(verb, "pass")) pass_stop_on();
    else if (!strcmp(verb, "release")) released = 1;
    else if (!strcmp(verb, "end")) released = 1, enter(IDLE);
    else return !strcmp(verb, "state") || !strcmp(verb, "wait");
    return 1;
}

static void answer(int client, int done) {
    char text[sizeof state + 4];
    int length = snprintf(text, sizeof text, "%s %s", done ? "ok" : "no", state);
    send(client, text, length, MSG_NOSIGNAL | MSG_DONTWAIT);
}

/* Later builds may add fields at the end. */
static void publish(void) {
    char text[sizeof state];
    snprintf(text, sizeof text, "%s %d %d %s %lld %d %s %d %d", PHASES[phase], !command,
             slots[SHIM].fd >= 0, STOPS[stop], stop_came, disrupted, STARTS[start], keeper, code);
    if (!strcmp(text, state)) return;
    strcpy(state, text);
    for (int slot = WAITERS; slot < SLOTS; slot++)
        if (slots[slot].fd >= 0) answer(slots[slot].fd, 1), vacate(slot);
}

static void serve(char *text, size_t length, int client) {
    size_t found = 0;
    char **words = calloc(length + 1, sizeof *words);
    for (char *at = text; words && at < text + length; at += strlen(at) + 1) words[found++] = at;
    int done = found && obey(words[0], words + 1, client), slot = WAITERS;
    publish();
    int waits = found == 2 && !strcmp(words[0], "wait") && !strcmp(words[1], state);
    while (waits && slot < SLOTS && slots[slot].fd >= 0) slot++;
    if (waits && slot < SLOTS) slots[slot].fd = client;
    else answer(client, done && !waits), close(client);
    free(words);
}

static void receive(void) {
    static char text[LONGEST_REQUEST + 1];
    union {
        struct cmsghdr alignment;
        char bytes[CMSG_SPACE(sizeof(struct ucred)) + CMSG_LEN(sizeof(int))];
    } control;
    struct iovec into = {text, LONGEST_REQUEST};
    struct msghdr message = {.msg_iov = &into, .msg_iovlen = 1, .msg_control = &control};
    message.msg_controllen = sizeof control.bytes; /* There is room for one descriptor only. */
    ssize_t length = recvmsg(slots[REQUESTS].fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length < 0) return;
    struct ucred sender = {.pid = -1};
    int client = -1;
    for (struct cmsghdr *it = CMSG_FIRSTHDR(&message); it; it = CMSG_NXTHDR(&message, it)) {
        if (it->cmsg_type == SCM_CREDENTIALS) memcpy(&sender, CMSG_DATA(it), sizeof sender);
        if (it->cmsg_type == SCM_RIGHTS) memcpy(&client, CMSG_DATA(it), sizeof client);
    }
    text[length] = 0;
    /* A sender outside this PID namespace has no pid here. */
    if (client < 0 || sender.uid || sender.pid || message.msg_flags & MSG_TRUNC) close(client);
    else serve(text, length, client);
}

static void hear(void) {
    struct signalfd_siginfo got;
    if (read(slots[SIGNALS].fd, &got, sizeof got) != sizeof got) return;
    int status, number = got.ssi_signo;
    /* Without the agent, the image's stop signal is unknown. These are the usual ones. */
    int stops = number == stop_signal || (!keeper && (number == SIGINT || number == SIGQUIT));
    if (number == SIGCHLD) {
        for (pid_t ended; (ended = waitpid(-1, &status, WNOHANG)) > 0;)
            if (ended == keeper && code < 0) code = exit_code(status), exited = now();
    } else if (stops && !got.ssi_pid && stop != PASSED) { /* One from inside is not the kubelet's. */
        if (stop == NONE) stop = HELD, stop_came = now();
    } else if (phase == RUNNING && keeper_lives() && number != SIGCONT && number != SIGPIPE) {
        kill(keeper, number); /* SIGCONT could wake a job that must not run, and SIGPIPE is ours. */
    }
}

static void part_from_shim(void) {
    vacate(SHIM);
    awaited_until = released ? 0 : now() + PATIENCE_MS;
}

static void exit_as_job(void) {
    if (disrupted) exit(INTERRUPTED);
    if (code || !of_a_job) exit(code);
    if (stop == PASSED || standing == DELETED) exit(INTERRUPTED);
    if (standing == WANTED) exit(0);
    if (!has_agent || now() >= exited + PATIENCE_MS) exit(stop == NONE ? 0 : INTERRUPTED);
}

/* Do what is due without being told. */
static void settle(void) {
    if (awaited_until && now() >= awaited_until) {
        awaited_until = 0;
        if (phase == WAITING) enter(IDLE); /* A restore may have replaced some of the files. */
    }
    if (phase == WAITING && stop != NONE) exit(INTERRUPTED);
    if (has_shim()) return;
    if (phase == IDLE && (stop != NONE || start == UNPROTECTED)) exit(INTERRUPTED);
    if (phase == IDLE && keeper_lives()) kill(-1, SIGKILL);
    if (phase == RUNNING && code >= 0) exit_as_job();
    else if (phase == RUNNING) pass_stop_on();
    int due = start == UNPROTECTED || (start == SOON && now() >= began + PATIENCE_MS);
    char **image = phase == WAITING && due && !command ? recall_image() : NULL;
    if (image) take_image(image), free(image);
    if (phase == WAITING && due && command) {
        fputs("decamp: starting the job unprotected: it is not saved until decamp takes it over\n",
              stderr);
        start_job(no_words);
    }
}

int run(char **words, int needs_entry_point) {
    int ends[2];
    sigset_t all;
    if (getpid() != 1) errx(2, "it must be the container's first process; do not share pids");
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, NULL);
    closefrom(CLIENTS_END);
    for (int slot = 0; slot < SLOTS; slot++) slots[slot] = (struct pollfd){.fd = -1};
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) || ends[0] != CLIENTS_END ||
        setsockopt(ends[1], SOL_SOCKET, SO_PASSCRED, &(int){1}, sizeof(int)))
        err(1, "cannot make its socket");
    slots[REQUESTS] = (struct pollfd){.fd = ends[1], .events = POLLIN};
    slots[SIGNALS] = (struct pollfd){.fd = signalfd(-1, &all, SFD_CLOEXEC), .events = POLLIN};
    if (slots[SIGNALS].fd < 0) err(1, "cannot listen for signals");
    arguments = words, command = needs_entry_point ? NULL : words, began = now();
    of_a_job = !access(JOB_FILE, F_OK);
    enter(WAITING);
    for (;;) {
        read_start();
        settle();
        publish();
        if (poll(slots, SLOTS, LOOK_EVERY_MS) <= 0) continue;
        if (slots[SIGNALS].revents) hear();
        if (slots[SHIM].revents) part_from_shim();
        for (int slot = WAITERS; slot < SLOTS; slot++)
            if (slots[slot].revents) vacate(slot);
        if (slots[REQUESTS].revents) receive();
    }
}
