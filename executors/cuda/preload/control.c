/* The thread that hands the job's blocks to the executor, and takes them back.
 *
 * Both ends of its socket stay in the job, so CRIU sees nothing that leads outside. The executor
 * copies one end while it needs it. Images hold this library, so later executors must go on
 * speaking each protocol that was released. The other side is `executors/cuda/library.py`.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "library.h"

enum request { REST = 1, EXPORT, DETACH, ATTACH, RESUME };

/* A thread's name has room for the address of a page. */
__attribute__((aligned(4096))) struct status status = {.protocol = 1};

static int ends[2] = {-1, -1};

/* Another process would go on using the memory that the job had before its move. */
static bool shares_memory(void) {
    for (struct block *each = blocks; each; each = each->next)
        if (each->exported) return true;
    return shares_through_ipc();
}

/* Send each block, as a message with its id, its size and a descriptor. */
static CUresult export_blocks(uint32_t serial) {
    if (shares_memory()) return NOT_SUPPORTED;
    if (!has_room_for_blocks(0)) return OPERATING_SYSTEM; /* The job has lowered its limit. */
    for (struct block *each = blocks; each; each = each->next) {
        if (each->detached) continue;
        int descriptor;
        CUresult error = export_block(each, &descriptor);
        if (error) return error;
        bool sent = send_message(ends[0], (struct message){serial, 0, each->id, each->size}, descriptor);
        close(descriptor);
        if (!sent) return OPERATING_SYSTEM;
    }
    return 0;
}

/* The addresses stay reserved. After an error, `attach_block` undoes whatever was done. */
static CUresult detach_blocks(void) {
    CUresult error;
    for (struct mapping *each = mappings; each; each = each->next) {
        if (each->detached) continue;
        if ((error = CU(cuMemGetAccess, &each->access, &each->block->properties.location, each->address)) ||
            (error = CU(cuMemUnmap, each->address, each->size)))
            return error;
        each->detached = true;
    }
    for (struct block *each = blocks; each; each = each->next) {
        if (each->detached) continue;
        if ((error = release_memory(each))) return error;
        each->detached = true;
    }
    return 0;
}

static CUresult attach_block(struct message request, int descriptor) {
    struct block *block = find_block(request.id);
    if (!block || block->size != request.size) return INVALID_VALUE;
    CUresult error;
    if (block->detached && (error = import_block(block, descriptor))) return error;
    block->detached = false;
    for (struct mapping *each = mappings; each; each = each->next) {
        if (each->block != block || !each->detached) continue;
        CUaccess access = {block->properties.location, each->access};
        if ((error = CU(cuMemMap, each->address, each->size, each->offset, block->handle, 0)))
            return error;
        if (access.flags && (error = CU(cuMemSetAccess, each->address, each->size, &access, 1))) {
            CU(cuMemUnmap, each->address, each->size);
            return error;
        }
        each->detached = false;
    }
    return 0;
}

static CUresult resume(void) {
    for (struct block *each = blocks; each; each = each->next)
        if (each->detached) return NOT_READY;
    for (struct mapping *each = mappings; each; each = each->next)
        if (each->detached) return NOT_READY;
    end_rest();
    return 0;
}

static CUresult obey(struct message request, int descriptor) {
    static bool at_rest;
    if (request.code == REST) return (at_rest = bring_to_rest(request.size)) ? 0 : NOT_READY;
    if (!at_rest) return request.code == RESUME ? 0 : NOT_READY;
    switch (request.code) {
    case EXPORT: return export_blocks(request.serial);
    case DETACH: return detach_blocks();
    case ATTACH: return attach_block(request, descriptor);
    case RESUME: return (at_rest = resume()) ? NOT_READY : 0;
    }
    return INVALID_VALUE;
}

static void *serve(void *unused) {
    struct message request;
    for (int descriptor; receive_message(ends[0], &request, &descriptor);) {
        CUresult error = obey(request, descriptor);
        if (descriptor >= 0) close(descriptor);
        send_message(ends[0], (struct message){.serial = request.serial, .code = error}, -1);
    }
    return unused;
}

static void close_socket(void) {
    if (ends[0] >= 0) close(ends[0]), close(ends[1]);
    ends[0] = ends[1] = -1;
}

bool start_control_thread(void) {
    if (ends[0] >= 0) return true;
    char name[32];
    snprintf(name, sizeof name, "decamp%lx", (uintptr_t)&status / 4096);
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) return false;
    status.socket = ends[1];
    if (!start_thread(serve, name)) close_socket();
    return ends[0] >= 0;
}

__attribute__((constructor)) static void set_up(void) { pthread_atfork(NULL, NULL, close_socket); }
