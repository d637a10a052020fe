/* The fake driver's contexts and memory. It is included at the end of fake_driver.c.
 *
 * Physical memory is a memfd, so that it can be mapped, exported and imported as the driver's is.
 */

enum { OUT_OF_MEMORY = 2, NO_CONTEXT = 201, NOT_FOUND = 500, FAULT = 700, NOT_SUPPORTED = 801 };
struct properties { int type, handle_types, location[2]; void *win32; uint64_t flags; };
struct physical { int fd, imported; size_t size; struct properties properties; };
struct access { int location[2], flags; };

static struct mapped { char *at; size_t size; int access; uint64_t serial; struct physical *of; } mapped[1024];
static pthread_mutex_t mapping = PTHREAD_MUTEX_INITIALIZER;
static uint64_t last_serial;
static int users;
static __thread void *current;

static struct gpu *own(void) {
    unsigned char resident;
    return mincore(PAGE, 4096, &resident) ? 0 : PAGE;
}

/* Every call waits while the process is locked, and fails if a test has planted a failure. */
#define ENTER(call) do { \
    if (!own()) return NO_CUDA; \
    fakeCompute(); \
    int code = planted(call, getpid()); \
    if (code) return code; \
} while (0)

static struct mapped mapped_at(const void *at) {
    struct mapped found = {0};
    pthread_mutex_lock(&mapping);
    for (struct mapped *each = mapped; each < mapped + 1024 && !found.at; each++)
        if ((size_t)((char *)at - each->at) < each->size) found = *each;
    pthread_mutex_unlock(&mapping);
    return found;
}

int cuDeviceGet(int *card, int index) { *card = index; return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int card) { *value = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = strchr(getenv("CUDA_VISIBLE_DEVICES"), ',') ? 2 : 1; return 0; }
int cuDevicePrimaryCtxSetFlags_v2(int card, unsigned flags) { return 0; }
int cuDevicePrimaryCtxGetState(int card, unsigned *flags, int *active) { *active = users > 0; return 0; }
int cuDevicePrimaryCtxRelease_v2(int card) { users--; return 0; }
int cuDevicePrimaryCtxReset_v2(int card) { users = 0; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuCtxGetCurrent(void **context) { *context = current; return 0; }
int cuCtxGetDevice(int *card) { *card = 0; return current ? 0 : NO_CONTEXT; }
int cuCtxSynchronize(void) { ENTER("Synchronize"); return current ? 0 : NO_CONTEXT; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = &users; return current ? 0 : NO_CONTEXT; }
int cuStreamSynchronize(void *stream) { return 0; }
int cuMemHostRegister_v2(void *at, size_t size, unsigned flags) { ENTER("HostRegister"); return 0; }

int cuDevicePrimaryCtxRetain(void **context, int card) {
    int code = own() ? 0 : fakeAllocate(0);
    if (!code) *context = &users, users++;
    return code;
}

int cuMemAlloc_v2(void **at, size_t size) {
    ENTER("Alloc");
    if (!current || size > CARD_MEMORY) return current ? OUT_OF_MEMORY : NO_CONTEXT;
    __atomic_add_fetch(&own()->bytes, malloc_usable_size(*at = malloc(size)), __ATOMIC_RELAXED);
    return 0;
}

int cuMemFree_v2(void *at) {
    ENTER("Free");
    if (mapped_at(at).at) return INVALID;
    __atomic_sub_fetch(&own()->bytes, malloc_usable_size(at), __ATOMIC_RELAXED);
    free(at);
    return 0;
}

int cuMemFreeAsync(void *at, void *stream) { return cuMemFree_v2(at); }

/* New memory holds rubbish. */
int cuMemCreate(struct physical **handle, size_t size, struct properties *properties, uint64_t flags) {
    ENTER("Create");
    if (size % (2 << 20)) return INVALID;
    if (size > CARD_MEMORY) return OUT_OF_MEMORY;
    int fd = memfd_create("fake-gpu", MFD_CLOEXEC);
    if (ftruncate(fd, size) || pwrite(fd, "rubbish", 7, size - 7) != 7) return OS_CALL_FAILED;
    *handle = malloc(sizeof **handle);
    **handle = (struct physical){fd, 0, size, *properties};
    __atomic_add_fetch(&own()->bytes, size, __ATOMIC_RELAXED);
    return 0;
}

int cuMemExportToShareableHandle(int *fd, struct physical *handle, int type, uint64_t flags) {
    ENTER("Export");
    if (handle->imported) return INVALID;
    return handle->properties.handle_types & type && (*fd = dup(handle->fd)) >= 0 ? 0 : INVALID;
}

int cuMemImportFromShareableHandle(struct physical **handle, long fd, int type) {
    ENTER("Import");
    if ((fd = fcntl(fd, F_DUPFD_CLOEXEC, 0)) < 0) return INVALID;
    *handle = malloc(sizeof **handle);
    **handle = (struct physical){fd, 1, 0, {1, type}}; /* NVML counts none of it. */
    __atomic_add_fetch(&own()->imported, 1, __ATOMIC_RELAXED);
    return 0;
}

int cuMemRelease(struct physical *handle) {
    ENTER("Release");
    __atomic_sub_fetch(&own()->imported, handle->imported, __ATOMIC_RELAXED);
    __atomic_sub_fetch(&own()->bytes, handle->size, __ATOMIC_RELAXED);
    close(handle->fd), free(handle);
    return 0;
}

int cuMemGetAllocationPropertiesFromHandle(struct properties *properties, struct physical *handle) {
    *properties = handle->properties;
    return 0;
}

int cuMemRetainAllocationHandle(struct physical **handle, void *at) { return NOT_SUPPORTED; }

int cuMemAddressReserve(void **at, size_t size, size_t alignment, void *hint, uint64_t flags) {
    ENTER("Reserve");
    *at = mmap(0, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return 0;
}

int cuMemAddressFree(void *at, size_t size) { return mapped_at(at).at ? INVALID : munmap(at, size); }

int cuMemMap(char *at, size_t size, size_t offset, struct physical *handle, uint64_t flags) {
    ENTER("Map");
    if (mapped_at(at).at) return INVALID;
    mmap(at, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle->fd, offset);
    madvise(at, size, MADV_DONTFORK);
    pthread_mutex_lock(&mapping);
    struct mapped *spare = mapped;
    while (spare->at) spare++;
    *spare = (struct mapped){at, size, 0, ++last_serial, handle};
    pthread_mutex_unlock(&mapping);
    return 0;
}

/* Give every mapping in a range this access, or with -1 forget it. */
static int change(char *at, size_t size, int access) {
    size_t covered = 0;
    pthread_mutex_lock(&mapping);
    for (struct mapped *each = mapped; each < mapped + 1024; each++)
        if (each->at && (size_t)(each->at - at) < size) {
            covered += each->size, each->access = access;
            if (access < 0) *each = (struct mapped){0};
        }
    pthread_mutex_unlock(&mapping);
    return covered == size ? 0 : INVALID;
}

int cuMemUnmap(char *at, size_t size) {
    ENTER("Unmap");
    if (change(at, size, -1)) return INVALID;
    mmap(at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
    return 0;
}

int cuMemSetAccess(char *at, size_t size, struct access *access, size_t count) {
    ENTER("SetAccess");
    return change(at, size, access->flags) ?: mprotect(at, size, access->flags);
}

int cuMemGetAccess(uint64_t *flags, void *location, char *at) { *flags = mapped_at(at).access; return 0; }

/* As the driver seems to, a copy looks up its memory before it waits for the lock. */
static int copy(const char *call, void *to, const void *from, size_t size, const void *on_gpu) {
    uint64_t found = mapped_at(on_gpu).serial;
    ENTER(call);
    if (mapped_at(on_gpu).serial != found) return FAULT;
    from ? memcpy(to, from, size) : memset(to, 0, size);
    return 0;
}

int cuMemcpyHtoD_v2(void *to, void *from, size_t size) { return copy("HtoD", to, from, size, to); }
int cuMemcpyDtoH_v2(void *to, void *from, size_t size) { return copy("DtoH", to, from, size, from); }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t size) { return copy("Write", to, from, size, to); }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t size) { return copy("Read", to, from, size, from); }
int cuMemsetD8Async(void *to, char zero, size_t size) { return copy("Zero", to, 0, size, to); }

/* A kernel that adds one to a word. It faults unless its memory is mapped. */
int fakeIncrement(uint64_t *word) { fakeCompute(); ++*word; return 0; }

/* The driver's own IPC refuses mappings. The fake has none between processes. */
struct ipc { void *at; char rest[56]; };
int cuIpcGetMemHandle(struct ipc *handle, void *at) { *handle = (struct ipc){at}; return mapped_at(at).at ? INVALID : 0; }
int cuIpcOpenMemHandle_v2(void **at, struct ipc handle, unsigned flags) { return NOT_SUPPORTED; }
int cuIpcCloseMemHandle(void *at) { return INVALID; }

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *why) {
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void *(*look_up)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"); /* libc's own. */
    *found = look_up(self, newer) ?: look_up(self, name);
    return *found ? 0 : NOT_FOUND;
}

int cuGetProcAddress(const char *name, void **found, int version, uint64_t flags) {
    return cuGetProcAddress_v2(name, found, version, flags, 0);
}
