/* Gives the job our functions where it looks up the driver's, by dlsym or by cuGetProcAddress.
 *
 * Only memory that is allocated through such a lookup is tracked. A program that is linked to the
 * driver may copy through functions that we never see, so its allocations are left to the driver.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "library.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
/* A sanitizer calls dlsym before it is ready. */
#define EARLY __attribute__((no_sanitize("address", "thread", "undefined")))

typedef void *Lookup(void *library, const char *name);

EARLY static Lookup *next_dlsym(void) {
    static Lookup *_Atomic found;
    return found ? found : (found = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
}

static void *look_up_in_driver(const char *name) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return library ? next_dlsym()(library, name) : NULL;
}

/* No lock is taken, since the caller may hold the dynamic linker's. */
const struct driver *driver(void) {
    static const struct driver *_Atomic loaded;
    if (loaded) return loaded;
    struct driver *found = malloc(sizeof *found);
#define LOOK_UP(name, ...) && (found->name = look_up_in_driver(#name))
    const struct driver *none = NULL;
    if (!(found DRIVER_FUNCTIONS(LOOK_UP) && atomic_compare_exchange_strong(&loaded, &none, found)))
        free(found);
    return loaded;
}

/* Some families of functions are only wrapped. Each of them takes at most twelve words. */

#define WORDS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k, long l
#define ARGUMENTS a, b, c, d, e, f, g, h, i, j, k, l
typedef CUresult Function(WORDS);
typedef CUresult Wrapper(Function *real, WORDS);

static CUresult unless_at_rest(Function *real, WORDS) {
    begin_call();
    CUresult error = real(ARGUMENTS);
    end_call();
    return error;
}

static CUresult may_end_context(Function *real, WORDS) {
    CUresult error = real(ARGUMENTS);
    if (!error) free_allocations_of_ended_context();
    return error;
}

/* A stream may free what cuMemAlloc gave, too. */
static CUresult frees_in_stream(Function *real, WORDS) {
    return is_allocation(a) ? cuMemFree_v2(a) : real(ARGUMENTS);
}

static const struct { const char *prefix; Wrapper *wrapper; } families[] = {
    {"cuMemcpy", unless_at_rest},
    {"cuMemset", unless_at_rest},
    {"cuMemSetAccess", unless_at_rest},
    {"cuMemGetAccess", unless_at_rest},
    {"cuMemGetAddressRange", unless_at_rest},
    {"cuPointer", unless_at_rest},
    {"cuStreamWaitValue", unless_at_rest},
    {"cuStreamWriteValue", unless_at_rest},
    {"cuStreamBatchMemOp", unless_at_rest},
    {"cuLaunch", unless_at_rest},
    {"cuGraphLaunch", unless_at_rest},
    {"cuCtxSynchronize", unless_at_rest},
    {"cuStreamSynchronize", unless_at_rest},
    {"cuStreamQuery", unless_at_rest},
    {"cuStreamWaitEvent", unless_at_rest},
    {"cuEventRecord", unless_at_rest},
    {"cuEventSynchronize", unless_at_rest},
    {"cuEventQuery", unless_at_rest},
    {"cuMemFreeAsync", frees_in_stream},
    {"cuDevicePrimaryCtxReset", may_end_context},
    {"cuDevicePrimaryCtxRelease", may_end_context},
};

/* C has no closures, so each wrapped function gets one of a fixed number of entry points. */
#define SIXTEEN(X, n) X(n##0) X(n##1) X(n##2) X(n##3) X(n##4) X(n##5) X(n##6) X(n##7) \
                      X(n##8) X(n##9) X(n##a) X(n##b) X(n##c) X(n##d) X(n##e) X(n##f)
#define SIXTY_FOUR(X, p, q, r, s) SIXTEEN(X, p) SIXTEEN(X, q) SIXTEEN(X, r) SIXTEEN(X, s)
#define SLOTS(X) SIXTY_FOUR(X, 0x0, 0x1, 0x2, 0x3) SIXTY_FOUR(X, 0x4, 0x5, 0x6, 0x7) \
                 SIXTY_FOUR(X, 0x8, 0x9, 0xa, 0xb) SIXTY_FOUR(X, 0xc, 0xd, 0xe, 0xf)

static struct { Function *_Atomic real; Wrapper *_Atomic wrapper; } slots[256];

#define DEFINE_ENTRY(n) \
    static CUresult entry_##n(WORDS) { return atomic_load(&slots[n].wrapper)(slots[n].real, ARGUMENTS); }
SLOTS(DEFINE_ENTRY)
#define NAME_ENTRY(n) entry_##n,
static Function *const entries[] = {SLOTS(NAME_ENTRY)};

static void *wrap(Function *real, Wrapper *wrapper) {
    for (size_t n = 0; n < COUNT(slots); n++) {
        Function *taken = NULL;
        if (atomic_compare_exchange_strong(&slots[n].real, &taken, real) || taken == real) {
            slots[n].wrapper = wrapper;
            return entries[n];
        }
    }
    return real;
}

/* Code that is linked to the driver, as Triton's is, also works on memory that others allocated. */
#define LINKED(name, wrapper)                                                                      \
    EXPORTED CUresult name(WORDS) {                                                                \
        static Function *_Atomic found;                                                            \
        Function *real = found ? found : (found = look_up_in_driver(#name));                       \
        return real ? wrapper(real, ARGUMENTS) : NOT_INITIALIZED;                                  \
    }
LINKED(cuLaunchKernel, unless_at_rest)
LINKED(cuLaunchKernelEx, unless_at_rest)
LINKED(cuLaunchCooperativeKernel, unless_at_rest)
LINKED(cuGraphLaunch, unless_at_rest)
LINKED(cuPointerGetAttribute, unless_at_rest)
LINKED(cuPointerGetAttributes, unless_at_rest)
LINKED(cuMemcpy, unless_at_rest)
LINKED(cuMemcpyAsync, unless_at_rest)
LINKED(cuMemcpyHtoD_v2, unless_at_rest)
LINKED(cuMemcpyDtoH_v2, unless_at_rest)
LINKED(cuMemcpyDtoD_v2, unless_at_rest)
LINKED(cuMemcpyHtoDAsync_v2, unless_at_rest)
LINKED(cuMemcpyDtoHAsync_v2, unless_at_rest)
LINKED(cuMemcpyDtoDAsync_v2, unless_at_rest)
LINKED(cuMemsetD8Async, unless_at_rest)
LINKED(cuMemsetD32Async, unless_at_rest)
LINKED(cuMemFreeAsync, frees_in_stream)

/* Others are replaced. cuGetProcAddress takes a name without its suffix, and a version of CUDA. */
static const struct { const char *name, *suffix; int since; void *ours; } replaced[] = {
    {"cuGetProcAddress", "_v2", 12000, cuGetProcAddress_v2},
    {"cuGetProcAddress", "", 0, cuGetProcAddress},
    {"cuMemAlloc", "_v2", 3020, allocate},
    {"cuMemFree", "_v2", 3020, cuMemFree_v2},
    {"cuMemCreate", "", 0, create},
    {"cuMemRelease", "", 0, cuMemRelease},
    {"cuMemMap", "", 0, cuMemMap},
    {"cuMemUnmap", "", 0, cuMemUnmap},
    {"cuMemRetainAllocationHandle", "", 0, cuMemRetainAllocationHandle},
    {"cuMemGetAllocationPropertiesFromHandle", "", 0, cuMemGetAllocationPropertiesFromHandle},
    {"cuMemExportToShareableHandle", "", 0, cuMemExportToShareableHandle},
    {"cuIpcGetMemHandle", "", 0, cuIpcGetMemHandle},
    {"cuIpcOpenMemHandle", "_v2", 11000, cuIpcOpenMemHandle_v2},
    {"cuIpcOpenMemHandle", "", 0, cuIpcOpenMemHandle_v2},
    {"cuIpcCloseMemHandle", "", 0, cuIpcCloseMemHandle},
};

static bool starts_with(const char *text, const char *prefix) {
    return !strncmp(text, prefix, strlen(prefix));
}

/* What to give the job for a function. `version` is 0 if `name` is a symbol, with its suffix. */
static void *substitute(void *real, const char *name, int version) {
    for (size_t n = 0; n < COUNT(replaced); n++)
        if (starts_with(name, replaced[n].name)) {
            const char *suffix = name + strlen(replaced[n].name);
            if (version ? !*suffix && version >= replaced[n].since : !strcmp(suffix, replaced[n].suffix))
                return replaced[n].ours;
        }
    for (size_t n = 0; n < COUNT(families); n++)
        if (starts_with(name, families[n].prefix)) return wrap(real, families[n].wrapper);
    return real;
}

CUresult cuGetProcAddress(const char *name, void **found, int version, uint64_t flags) {
    CUresult error = CU(cuGetProcAddress, name, found, version, flags);
    if (!error && *found) *found = substitute(*found, name, version);
    return error;
}

CUresult cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *why) {
    CUresult error = CU(cuGetProcAddress_v2, name, found, version, flags, why);
    if (!error && *found) *found = substitute(*found, name, version);
    return error;
}

static void *look_up_in_library(void *library, const char *name) {
    bool has_driver = driver(); /* First, so that dlerror tells of the job's own lookup. */
    void *found = next_dlsym()(library, name);
    return found && has_driver ? substitute(found, name, 0) : found;
}

EARLY __attribute__((used)) static Lookup *choose_lookup(void *library, const char *name) {
    bool named = library != RTLD_NEXT && library != RTLD_DEFAULT;
    return named && name[0] == 'c' && name[1] == 'u' ? look_up_in_library : next_dlsym();
}

/* dlsym goes by its return address for RTLD_NEXT and RTLD_DEFAULT. So this must end in a jump,
 * which a C compiler does not promise. */
__asm__(".pushsection .text; .globl dlsym; .type dlsym, @function\n"
        "dlsym: endbr64\n"
        "    push %rdi; push %rsi; push %rsi\n"
        "    call choose_lookup\n"
        "    pop %rsi; pop %rsi; pop %rdi\n"
        "    jmp *%rax\n"
        ".size dlsym, . - dlsym; .popsection");
