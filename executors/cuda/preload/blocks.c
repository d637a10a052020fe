/* The tables of the job's blocks, and of the addresses at which they are mapped. */
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "library.h"

#define USUAL_LIMIT 1024 /* Of descriptors. Ours lie above it, where they cost the job none. */

struct block *blocks;
struct mapping *mappings;

static pthread_mutex_t tables = PTHREAD_MUTEX_INITIALIZER;
static size_t count;
static uint64_t last_id = 1ull << 63; /* The driver's handles are addresses, and so are lower. */

void lock_tables(void) {
    begin_call();
    pthread_mutex_lock(&tables);
}

void unlock_tables(void) {
    pthread_mutex_unlock(&tables);
    end_call();
}

/* After a move, each block needs a descriptor. */
bool has_room_for_blocks(size_t more) {
    struct rlimit limit;
    return !getrlimit(RLIMIT_NOFILE, &limit) && USUAL_LIMIT + count + more <= limit.rlim_max / 2;
}

/* The block takes over the handle, also if there is no memory for it. */
struct block *add_block(CUhandle handle, size_t size, const CUproperties *properties) {
    struct block *block = malloc(sizeof *block);
    if (!block) {
        CU(cuMemRelease, handle);
        return NULL;
    }
    *block = (struct block){blocks, ++last_id, handle, -1, size, *properties, .references = 1};
    status.bytes += size, count++;
    __atomic_store_n(&blocks, block, __ATOMIC_RELEASE);
    return block;
}

struct block *find_block(uint64_t id) {
    struct block *block = blocks;
    while (block && block->id != id) block = block->next;
    return block;
}

/* Only while the job's threads are stopped, since it raises the job's limit for a moment. */
CUresult import_block(struct block *block, int descriptor) {
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    int kept = fcntl(descriptor, F_DUPFD_CLOEXEC, USUAL_LIMIT);
    if (kept < 0) kept = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    setrlimit(RLIMIT_NOFILE, &limit);
    if (kept < 0) return OPERATING_SYSTEM;
    CUresult error = CU(cuMemImportFromShareableHandle, &block->handle, (void *)(long)descriptor, DESCRIPTOR);
    if (error) close(kept);
    else block->descriptor = kept, status.imported_bytes += block->size;
    return error;
}

CUresult export_block(const struct block *block, int *descriptor) {
    if (block->descriptor < 0)
        return CU(cuMemExportToShareableHandle, descriptor, block->handle, DESCRIPTOR, 0);
    return (*descriptor = fcntl(block->descriptor, F_DUPFD_CLOEXEC, 0)) < 0 ? OPERATING_SYSTEM : 0;
}

CUresult release_memory(struct block *block) {
    CUresult error = CU(cuMemRelease, block->handle);
    if (error || block->descriptor < 0) return error;
    int descriptor = block->descriptor;
    block->descriptor = -1, status.imported_bytes -= block->size;
    close(descriptor);
    return 0;
}

void release_block(struct block *block) {
    if (--block->references) return;
    struct block **link = &blocks;
    while (*link != block) link = &(*link)->next;
    *link = block->next;
    status.bytes -= block->size;
    release_memory(block);
    free(block), count--;
}

CUresult add_mapping(struct block *block, CUdeviceptr address, size_t size, size_t offset,
                     enum origin origin) {
    struct mapping *mapping = malloc(sizeof *mapping);
    CUresult error = mapping ? CU(cuMemMap, address, size, offset, block->handle, 0) : OUT_OF_MEMORY;
    if (error) {
        free(mapping);
        return error;
    }
    *mapping = (struct mapping){mappings, block, address, size, offset, .origin = origin};
    mappings = mapping;
    block->references++;
    return 0;
}

struct mapping *find_mapping(CUdeviceptr address) {
    struct mapping *mapping = mappings;
    while (mapping && address - mapping->address >= mapping->size) mapping = mapping->next;
    return mapping;
}

void forget_mapping(struct mapping *mapping) {
    struct mapping **link = &mappings;
    while (*link != mapping) link = &(*link)->next;
    *link = mapping->next;
    release_block(mapping->block);
    free(mapping);
}

CUresult place_block(struct block *block, enum origin origin, int device, CUdeviceptr *address) {
    CUaccess access = {{ON_DEVICE, device}, READ_WRITE};
    CUresult error = CU(cuMemAddressReserve, address, block->size, 0, 0, 0);
    if (error) return error;
    if ((error = add_mapping(block, *address, block->size, 0, origin)))
        CU(cuMemAddressFree, *address, block->size);
    else if ((error = CU(cuMemSetAccess, *address, block->size, &access, 1)))
        remove_mapping(find_mapping(*address));
    return error;
}

CUresult remove_mapping(struct mapping *mapping) {
    CUresult error = CU(cuMemUnmap, mapping->address, mapping->size);
    if (error) return error;
    CU(cuMemAddressFree, mapping->address, mapping->size);
    forget_mapping(mapping);
    return 0;
}

/* A child cannot use its parent's GPU memory, and must not keep it from being freed. The list is
 * whole at any instant, so a fork need not wait for the tables' lock. */
static void after_fork(void) {
    for (struct block *each = blocks; each; each = each->next)
        if (each->descriptor >= 0) close(each->descriptor);
    tables = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    blocks = NULL, mappings = NULL;
}

__attribute__((constructor)) static void set_up(void) { pthread_atfork(NULL, NULL, after_fork); }
