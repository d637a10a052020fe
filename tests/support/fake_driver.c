/* Stands in for both libcuda.so.1 and libnvidia-ml.so.1. See fake_driver.py.
 *
 * A process's "GPU state" lies in a page of its own memory, at a fixed address. So it travels in a
 * CRIU image, and callers in any namespace reach it by pid, as they do with the real driver.
 *
 * Where /dev has the fake's devices, a process sees only the cards that it can open. It holds their
 * devices until it is suspended, and its children inherit them.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#define PAGE ((void *)0x7a0000000ULL)
#define MAGIC 0xdeca3bULL
#define CARD_MEMORY (1ULL << 50)

enum { RUNNING, LOCKED, CHECKPOINTED };
enum { INVALID = 1, NO_CUDA = 3, NO_DEVICE = 100, OS_CALL_FAILED = 304, ILLEGAL_STATE = 401, WOULD_HANG = 999 };
struct gpu { uint64_t magic, bytes; int state, card; uint64_t seen; int has_devices, followed, thread; ino_t machine; int imported; };
struct restore { unsigned char (*pairs)[2][16]; uint32_t count; };

static int peek(int pid, struct gpu *gpu) {
    struct iovec here = {gpu, sizeof *gpu}, there = {PAGE, sizeof *gpu};
    return process_vm_readv(pid, &here, 1, &there, 1, 0) == sizeof *gpu && gpu->magic == MAGIC;
}

/* Tests run side by side, and NVML must not list the jobs of another's driver. */
static ino_t machine(void) {
    struct stat folder;
    return stat(FOLDER, &folder) ? 0 : folder.st_ino;
}

static int stopped(int pid) {
    char path[64], state = 0;
    sprintf(path, "/proc/%d/stat", pid);
    FILE *file = fopen(path, "r");
    if (file && (fscanf(file, "%*d (%*[^)]) %c", &state), 1)) fclose(file);
    return state == 'T';
}

static unsigned long long setting(const char *path, unsigned long long value) {
    FILE *file = fopen(path, "r");
    if (file && (fscanf(file, "%llu", &value), 1)) fclose(file);
    return value;
}

static int has_devices(void) {
    struct stat control;
    return !stat("/dev/nvidiactl", &control) && control.st_rdev == makedev(1, 5);
}

/* As on real machines, a card's minor number is not its index. */
static int minor_of(int card) { return CARDS - 1 - card; }

static int open_card(int card, int flags) {
    char path[32];
    sprintf(path, "/dev/nvidia%d", minor_of(card));
    return open(path, O_RDWR | flags);
}

/* The cards that the caller sees, one bit for each. */
static uint64_t visible(void) {
    uint64_t seen = 0;
    for (int card = 0, count = setting(FOLDER "/cards", CARDS); card < count; card++)
        if (!has_devices() || !close(open_card(card, O_CLOEXEC))) seen |= 1ULL << card;
    return seen;
}

static int nth(uint64_t cards, int index) {
    for (int card = 0; card < CARDS; card++)
        if (cards >> card & 1 && !index--) return card;
    return -1;
}

/* A map must lead from every card that the process saw to every card that the caller sees. */
static int remap(struct gpu *gpu, const struct restore *map) {
    uint64_t from = 0, to = 0;
    int was = gpu->card;
    for (uint32_t i = 0; i < map->count; i++) {
        from |= 1ULL << map->pairs[i][0][15];
        to |= 1ULL << map->pairs[i][1][15];
        if (map->pairs[i][0][15] == was) gpu->card = map->pairs[i][1][15];
    }
    if (from != gpu->seen || to != visible()) return INVALID;
    gpu->seen = to;
    return 0;
}

/* The code that a test has planted for this call, once. */
static int planted(const char *call, int pid) {
    char path[4096], taken[4200];
    int code = 0, kills = 0, after = 0;
    sprintf(path, FOLDER "/fail-%s", call);
    sprintf(taken, "%s.taken", path);
    if (rename(path, taken)) return 0;
    FILE *file = fopen(taken, "r");
    if (fscanf(file, "%d %d %d", &code, &kills, &after) >= 2 && kills && !after) kill(pid, SIGKILL);
    fclose(file);
    if (after && (file = fopen(path, "w"))) fprintf(file, "%d %d %d", code, kills, after - 1), fclose(file);
    return after ? 0 : code;
}

static int step(const char *call, int pid, int from, int to, const struct restore *map) {
    struct gpu gpu;
    int code = !peek(pid, &gpu) ? NO_CUDA : stopped(pid) ? WOULD_HANG : planted(call, pid);
    if (!code && gpu.state != from) code = ILLEGAL_STATE;
    if (!code && to == CHECKPOINTED && gpu.imported) code = OS_CALL_FAILED;
    if (!code && map && map->count) code = remap(&gpu, map);
    if (!code) {
        gpu.state = to, gpu.machine = machine();
        if (to == LOCKED && from == RUNNING) gpu.bytes += setting(FOLDER "/growth", 0);
        struct iovec here = {&gpu, sizeof gpu}, there = {PAGE, sizeof gpu};
        process_vm_writev(pid, &here, 1, &there, 1, 0);
        while (peek(pid, &gpu) && gpu.has_devices && gpu.followed != to) usleep(1000);
    }
    FILE *calls = fopen(FOLDER "/calls", "a");
    fprintf(calls, "%s %d\n", call, code);
    fclose(calls);
    return code;
}

/* For jobs. */

/* As libcuda does, under its pid namespace's inode and its pid. CUDA cannot start without it. */
static void listen_for_peers(void) {
    struct sockaddr_un at = {AF_UNIX};
    struct stat space;
    stat("/proc/self/ns/pid", &space);
    int length = sprintf(at.sun_path + 1, "cuda-uvmfd-%lu-%d", space.st_ino, getpid()) + 2;
    int listener = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (bind(listener, (void *)&at, offsetof(struct sockaddr_un, sun_path) + length)) abort();
    listen(listener, 1);
}

static int control, device;
static void *registers;
static char *semaphore;
static pthread_mutex_t heap = PTHREAD_MUTEX_INITIALIZER;

/* As with the real driver, some descriptors survive an exec. */
static void open_devices(int card) {
    control = open("/dev/nvidiactl", O_RDWR | O_CLOEXEC);
    if ((device = open_card(card, 0)) < 0) abort();
    registers = mmap(0, 4096, PROT_READ, MAP_PRIVATE, device, 0);
}

/* Take as much host memory as the job claims on its GPU, or give it back. */
static void stage(size_t bytes) {
    static void *buffer;
    static size_t size;
    if (size) munmap(buffer, size);
    if (!(size = bytes)) return;
    buffer = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    memset(buffer, 1, size);
}

/* The driver's thread in a job. It closes the devices for a suspend, and opens them afterwards. */
static void *follow(void *_) {
    volatile struct gpu *gpu = PAGE;
    gpu->thread = gettid();
    for (;; gpu->has_devices ? usleep(5000) : pause()) {
        int state = gpu->state;
        if (state == gpu->followed) continue;
        if (state == CHECKPOINTED) pthread_mutex_lock(&heap), pthread_mutex_unlock(&heap);
        mprotect(semaphore, 4096, state == CHECKPOINTED ? PROT_NONE : PROT_READ);
        if (state == CHECKPOINTED) munmap(registers, 4096), close(control), close(device);
        if (gpu->followed == CHECKPOINTED) open_devices(gpu->card);
        stage(state == CHECKPOINTED && !access(FOLDER "/stages", F_OK) ? gpu->bytes : 0);
        gpu->followed = state;
    }
}

static void start_thread(void) {
    pthread_t thread;
    sigset_t all, mask;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &mask);
    pthread_create(&thread, 0, follow, 0);
    pthread_setname_np(thread, "cuda00001400006");
    pthread_sigmask(SIG_SETMASK, &mask, 0);
}

/* Start CUDA on the first card of CUDA_VISIBLE_DEVICES. */
int fakeAllocate(uint64_t bytes) {
    const char *name = getenv("CUDA_VISIBLE_DEVICES");
    uint64_t seen = visible();
    int card = strncmp(name, "GPU-", 4) ? nth(seen, atoi(name)) : atoi(name + 28);
    if (!*name || card < 0 || !(seen >> card & 1)) return NO_DEVICE;
    listen_for_peers();
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    struct gpu *gpu = mmap(PAGE, 4096, PROT_READ | PROT_WRITE, flags, -1, 0);
    madvise(gpu, 4096, MADV_DONTFORK);
    if (has_devices()) open_devices(card);
    *gpu = (struct gpu){MAGIC, bytes, RUNNING, card, seen, has_devices(), RUNNING, 0, machine()};
    semaphore = mmap(0, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    start_thread();
    while (!((volatile struct gpu *)gpu)->thread) usleep(100);
    return 0;
}

/* Like cuStreamQuery, it ignores the lock, and so faults in a suspended process. */
int fakeQuery(void) { return *(volatile char *)semaphore; }

/* As malloc may, it holds a lock that the driver's thread needs. It does so until the suspend. */
void fakeHoldHeap(void) {
    volatile struct gpu *gpu = PAGE;
    pthread_mutex_lock(&heap);
    while (gpu->state != CHECKPOINTED);
    pthread_mutex_unlock(&heap);
}

int fakeCompute(void) {
    volatile struct gpu *gpu = PAGE;
    while (gpu->state != RUNNING) usleep(1000);
    return gpu->card;
}

/* libcuda */

int cuInit(unsigned flags) { close(creat(FOLDER "/initialised", 0600)); return 0; }
int cuGetErrorString(int code, const char **text) { *text = code == 2 ? "out of memory" : "fake error"; return 0; }
int cuCheckpointProcessLock(int pid, void *_) { return step("Lock", pid, RUNNING, LOCKED, 0); }
int cuCheckpointProcessCheckpoint(int pid, void *_) { return step("Checkpoint", pid, LOCKED, CHECKPOINTED, 0); }
int cuCheckpointProcessRestore(int pid, struct restore *map) { return step("Restore", pid, CHECKPOINTED, LOCKED, map); }
int cuCheckpointProcessUnlock(int pid, void *_) { return step("Unlock", pid, LOCKED, RUNNING, 0); }

int cuCheckpointProcessGetState(int pid, int *state) {
    struct gpu gpu;
    int code = planted("GetState", pid);
    return code ? code : peek(pid, &gpu) ? (*state = gpu.state, 0) : NO_CUDA;
}

int cuCheckpointProcessGetRestoreThreadId(int pid, int *thread) {
    struct gpu gpu;
    return peek(pid, &gpu) ? (*thread = gpu.thread, 0) : NO_CUDA;
}

/* NVML. A card's handle is its index on the whole node plus one. */

struct process { unsigned pid; unsigned long long bytes; unsigned instances[2]; };

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "580.1.1"); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = __builtin_popcountll(visible()); return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) { *card = nth(visible(), index) + 1; return 0; }
int nvmlDeviceGetMinorNumber(long card, unsigned *minor) { *minor = minor_of(card - 1); return has_devices() ? 0 : 3; }
int nvmlDeviceGetName(long card, char *text, unsigned size) { strcpy(text, "Fake GPU"); return 0; }
int nvmlDeviceGetMigMode(long card, unsigned *now, unsigned *next) { *now = *next = 0; return 0; }

int nvmlDeviceGetUUID(long card, char *text, unsigned size) {
    sprintf(text, "GPU-00000000-0000-0000-0000-%012ld", card - 1);
    return 0;
}

int nvmlDeviceGetMemoryInfo(long card, unsigned long long *total_free_used) {
    total_free_used[0] = CARD_MEMORY;
    total_free_used[1] = setting(FOLDER "/free", CARD_MEMORY);
    total_free_used[2] = CARD_MEMORY - total_free_used[1];
    return 0;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(long card, unsigned *count, struct process *found) {
    unsigned room = *count, pid = setting(FOLDER "/mps", 0);
    *count = pid != 0;
    if (pid && room) *found = (struct process){pid};
    return *count > room ? 7 : 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long card, unsigned *count, struct process *found) {
    unsigned room = *count;
    struct gpu gpu;
    DIR *proc = opendir("/proc");
    *count = 0;
    for (struct dirent *entry; (entry = readdir(proc));) {
        int pid = atoi(entry->d_name);
        if (!pid || !peek(pid, &gpu) || gpu.card != card - 1 || gpu.state == CHECKPOINTED) continue;
        if (gpu.machine && gpu.machine != machine()) continue;
        if (!access(FOLDER "/unlisted", F_OK)) continue;
        if (*count < room) found[*count] = (struct process){pid, gpu.bytes};
        ++*count;
    }
    closedir(proc);
    return *count > room ? 7 : 0;
}

#include "fake_memory.c"
