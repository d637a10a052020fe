/* What the library's files share. `docs/gpu-memory.md` says how the parts work together. */
#pragma once
#include <stdbool.h>

#include "driver.h"
#include "glibc.h"

/* blocks.c: the memory that is tracked. */

/* A piece of physical GPU memory. The job knows it by its id, since its handle changes. */
struct block {
    struct block *next;
    uint64_t id;
    CUhandle handle;
    int descriptor;          /* Kept if the handle was imported, since that cannot be exported. */
    size_t size;
    CUproperties properties; /* As the job asked for them. */
    unsigned references;     /* The job's own, and one for each mapping. */
    bool exported;           /* The job has exported it, so another process may have it. */
    bool detached;           /* The executor holds it, and `handle` is void. */
};

enum origin { MAPPED, ALLOCATED, OPENED }; /* By cuMemMap, cuMemAlloc or cuIpcOpenMemHandle. */

struct mapping {
    struct mapping *next;
    struct block *block;
    CUdeviceptr address;
    size_t size, offset;
    enum origin origin;
    uint64_t access; /* Noted when it is detached. */
    bool detached;
};

extern struct block *blocks;
extern struct mapping *mappings;

/* The tables may be used between these two, or while the job is at rest. */
void lock_tables(void);
void unlock_tables(void);

bool has_room_for_blocks(size_t more);
struct block *add_block(CUhandle handle, size_t size, const CUproperties *properties);
struct block *find_block(uint64_t id);
CUresult import_block(struct block *block, int descriptor);
CUresult export_block(const struct block *block, int *descriptor);
CUresult release_memory(struct block *block);
void release_block(struct block *block);
CUresult add_mapping(struct block *block, CUdeviceptr address, size_t size, size_t offset,
                     enum origin origin);
struct mapping *find_mapping(CUdeviceptr address);
void forget_mapping(struct mapping *mapping);

/* Map a whole block at a new address, as cuMemAlloc would. */
CUresult place_block(struct block *block, enum origin origin, int device, CUdeviceptr *address);
/* Undo `place_block`. */
CUresult remove_mapping(struct mapping *mapping);

/* allocations.c: the calls by which the job gets and frees memory. */

CUresult allocate(CUdeviceptr *address, size_t size);
CUresult create(CUhandle *handle, size_t size, const CUproperties *properties, uint64_t flags);
bool is_allocation(CUdeviceptr address);
void free_allocations_of_ended_context(void);

/* ipc.c: CUDA IPC for blocks. */

bool shares_through_ipc(void);

/* rest.c: keeps the job out of calls that look at its memory, while that is away. */

void begin_call(void);
void end_call(void);
bool bring_to_rest(uint64_t milliseconds);
void end_rest(void);

/* control.c: the thread that obeys the executor. */

/* The executor reads this from outside. It finds the address in the thread's name. */
struct status { uint64_t protocol, socket, bytes, imported_bytes; };
extern struct status status;

bool start_control_thread(void);

/* channel.c: what the library's threads need. */

struct message { uint32_t serial, code; uint64_t id, size; };

/* Each passes a descriptor along with the message, or -1 for none. */
bool send_message(int socket, struct message message, int descriptor);
bool receive_message(int socket, struct message *message, int *descriptor);
bool start_thread(void *(*run)(void *), const char *name);
