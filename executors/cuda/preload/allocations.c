/* The calls by which a job gets and frees GPU memory. Large pieces become blocks.
 *
 * Memory from cuMemAlloc cannot leave its address and return, so a large one is answered with a
 * reserved address and a mapping. Whatever cannot be done that way is left to the driver.
 */
#include "library.h"

#define SMALLEST (8ul << 20) /* The driver copies anything smaller as fast as it is remapped. */
#define GRANULARITY (2ul << 20)

static CUcontext primary;

/* Peer access does not apply to mappings, so a process with several GPUs is left alone. */
static bool is_worth_tracking(size_t size) {
    int count;
    return size >= SMALLEST && !CU(cuDeviceGetCount, &count) && count == 1;
}

static bool primary_is_active(void) {
    unsigned flags;
    int active;
    return !CU(cuDevicePrimaryCtxGetState, 0, &flags, &active) && active;
}

/* Only of this context can the driver say whether it has ended, which must free its memory. */
static bool is_in_primary_context(void) {
    CUcontext current;
    if (!primary_is_active() || CU(cuDevicePrimaryCtxRetain, &primary, 0)) return false;
    CU(cuDevicePrimaryCtxRelease_v2, 0);
    return !CU(cuCtxGetCurrent, &current) && current == primary;
}

static struct block *new_block(size_t size, const CUproperties *properties) {
    CUproperties exportable = *properties;
    CUhandle handle;
    exportable.handle_types = DESCRIPTOR;
    if (!has_room_for_blocks(1) || !start_control_thread()) return NULL;
    if (CU(cuMemCreate, &handle, size, &exportable, 0)) return NULL;
    return add_block(handle, size, properties);
}

static bool allocate_block(CUdeviceptr *address, size_t size) {
    int rdma = 0;
    CU(cuDeviceGetAttribute, &rdma, SUPPORTS_RDMA, 0);
    CUproperties properties = {.type = PINNED, .location = {ON_DEVICE, 0}, .rdma = rdma};
    struct block *block = new_block((size + GRANULARITY - 1) & -GRANULARITY, &properties);
    if (!block) return false;
    bool placed = !place_block(block, ALLOCATED, 0, address);
    release_block(block);
    return placed;
}

/* In place of cuMemAlloc. Every error is the driver's own answer to the job's own call. */
CUresult allocate(CUdeviceptr *address, size_t size) {
    bool done = false;
    if (address && is_worth_tracking(size)) {
        lock_tables();
        done = is_in_primary_context() && allocate_block(address, size);
        unlock_tables();
    }
    return done ? 0 : CU(cuMemAlloc_v2, address, size);
}

static struct mapping *allocation_at(CUdeviceptr address) {
    struct mapping *mapping = find_mapping(address);
    return mapping && mapping->origin == ALLOCATED && mapping->address == address ? mapping : NULL;
}

bool is_allocation(CUdeviceptr address) {
    lock_tables();
    bool found = allocation_at(address);
    unlock_tables();
    return found;
}

/* Programs count on cuMemFree to wait for the work that still uses the memory. Freeing a piece of
 * the driver's own does just that, while cuCtxSynchronize would spoil a graph's capture. */
static CUresult await_work(CUcontext context) {
    CUcontext current;
    CUdeviceptr piece;
    CUresult error = CU(cuCtxGetCurrent, &current);
    if (error || (error = CU(cuCtxSetCurrent, context))) return error;
    error = CU(cuMemAlloc_v2, &piece, GRANULARITY) ? CU(cuCtxSynchronize) : CU(cuMemFree_v2, piece);
    CU(cuCtxSetCurrent, current);
    return error;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    lock_tables();
    CUcontext context = allocation_at(address) ? primary : NULL;
    unlock_tables();
    if (!context) return CU(cuMemFree_v2, address);
    CUresult error = await_work(context);
    if (error) return error;
    lock_tables();
    struct mapping *mapping = allocation_at(address);
    error = mapping ? remove_mapping(mapping) : INVALID_VALUE;
    unlock_tables();
    return error;
}

void free_allocations_of_ended_context(void) {
    lock_tables();
    if (mappings && !primary_is_active())
        for (struct mapping *each = mappings, *next; each; each = next) {
            next = each->next;
            if (each->origin == ALLOCATED) remove_mapping(each);
        }
    unlock_tables();
}

/* The rest serves allocators that map memory themselves, such as PyTorch's expandable segments. */

static bool is_plain(const CUproperties *it) {
    return it->type == PINNED && it->location.type == ON_DEVICE && !it->compression && !it->usage &&
           !(it->handle_types & ~DESCRIPTOR);
}

/* In place of cuMemCreate. */
CUresult create(CUhandle *handle, size_t size, const CUproperties *properties, uint64_t flags) {
    struct block *block = NULL;
    if (handle && properties && !flags && is_plain(properties) && is_worth_tracking(size)) {
        lock_tables();
        if ((block = new_block(size, properties))) *handle = block->id;
        unlock_tables();
    }
    return block ? 0 : CU(cuMemCreate, handle, size, properties, flags);
}

CUresult cuMemRelease(CUhandle handle) {
    lock_tables();
    struct block *block = find_block(handle);
    bool tracked = block;
    if (tracked) release_block(block);
    unlock_tables();
    return tracked ? 0 : CU(cuMemRelease, handle);
}

CUresult cuMemMap(CUdeviceptr at, size_t size, size_t offset, CUhandle handle, uint64_t flags) {
    lock_tables();
    struct block *block = find_block(handle);
    CUresult error = !block ? CU(cuMemMap, at, size, offset, handle, flags)
                     : flags ? INVALID_VALUE
                             : add_mapping(block, at, size, offset, MAPPED);
    unlock_tables();
    return error;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    lock_tables();
    CUresult error = CU(cuMemUnmap, address, size);
    for (struct mapping *each = mappings, *next; each && !error; each = next) {
        next = each->next;
        if (each->address - address < size) forget_mapping(each);
    }
    unlock_tables();
    return error;
}

/* NCCL and others tell memory from cuMemAlloc by the failure of this call. */
CUresult cuMemRetainAllocationHandle(CUhandle *handle, void *address) {
    lock_tables();
    struct mapping *mapping = handle ? find_mapping((CUdeviceptr)address) : NULL;
    CUresult error = !mapping                    ? CU(cuMemRetainAllocationHandle, handle, address)
                     : mapping->origin != MAPPED ? INVALID_VALUE
                                                 : 0;
    if (mapping && !error) *handle = mapping->block->id, mapping->block->references++;
    unlock_tables();
    return error;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUproperties *properties, CUhandle handle) {
    lock_tables();
    struct block *block = properties ? find_block(handle) : NULL;
    if (block) *properties = block->properties;
    unlock_tables();
    return block ? 0 : CU(cuMemGetAllocationPropertiesFromHandle, properties, handle);
}

CUresult cuMemExportToShareableHandle(void *shareable, CUhandle handle, int type, uint64_t flags) {
    lock_tables();
    struct block *block = find_block(handle);
    CUresult error = !block ? CU(cuMemExportToShareableHandle, shareable, handle, type, flags)
                     : shareable && type == DESCRIPTOR && !flags ? export_block(block, shareable)
                                                                 : INVALID_VALUE;
    if (block && !error) block->exported = true;
    unlock_tables();
    return error;
}
