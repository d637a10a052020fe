/* CUDA IPC for blocks, which the driver offers only for memory from its own cuMemAlloc.
 *
 * A handle names a socket of the block's owner. A process of the same user that opens the handle
 * is given the block's descriptor there, and stays connected for as long as it has the block.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include "library.h"

#define MAGIC "decamp ipc 1"

union handle {
    CUipcHandle opaque;
    struct { char magic[16]; uint64_t owner, id; };
};

/* A handle that is opened again gives the same address, until it has been closed as often. */
struct opened {
    struct opened *next;
    union handle handle;
    CUdeviceptr address;
    unsigned count;
    int connection;
};

struct peer { struct peer *next; int connection; };

static struct opened *opened;
static struct peer *peers;
static uint64_t owner;
static int listener = -1;

static struct sockaddr_un address_of(uint64_t whose) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "decamp-ipc-%016lx", whose);
    return address;
}

static bool is_of_same_user(int connection) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    return !getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid();
}

static void forget_past_peers(void) {
    for (struct peer **link = &peers, *each; (each = *link);)
        if (poll(&(struct pollfd){.fd = each->connection}, 1, 0) > 0)
            *link = each->next, close(each->connection), free(each);
        else
            link = &each->next;
}

bool shares_through_ipc(void) {
    forget_past_peers();
    return peers || opened;
}

/* Return whether the connection has become a peer's. */
static bool answer(int connection) {
    struct message message;
    int descriptor;
    bool asked = receive_message(connection, &message, &descriptor);
    if (descriptor >= 0) close(descriptor);
    struct peer *peer = asked ? malloc(sizeof *peer) : NULL;
    if (!peer) return false;
    lock_tables();
    forget_past_peers();
    struct block *block = find_block(message.id);
    message.size = block ? block->size : 0;
    message.code = block ? export_block(block, &descriptor) : INVALID_HANDLE;
    if (message.code) free(peer);
    else *peer = (struct peer){peers, connection}, peers = peer;
    send_message(connection, message, message.code ? -1 : descriptor);
    if (!message.code) close(descriptor);
    unlock_tables();
    return !message.code;
}

static void *serve(void *unused) {
    for (;;) {
        int connection = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
        if (connection >= 0) {
            if (!is_of_same_user(connection) || !answer(connection)) close(connection);
        } else if (errno == EBADF || errno == ENOTSOCK) {
            return unused;
        } else {
            usleep(1000); /* The job may be out of descriptors. */
        }
    }
}

static bool start_listening(void) {
    if (listener >= 0) return true;
    if (syscall(SYS_getrandom, &owner, sizeof owner, 0) != sizeof owner) return false;
    struct sockaddr_un address = address_of(owner);
    if ((listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) < 0) return false;
    if (!bind(listener, &address, sizeof address) && !listen(listener, SOMAXCONN) &&
        start_thread(serve, "ipc-decamp"))
        return true;
    close(listener), listener = -1;
    return false;
}

CUresult cuIpcGetMemHandle(CUipcHandle *handle, CUdeviceptr address) {
    lock_tables();
    struct mapping *mapping = handle ? find_mapping(address) : NULL;
    CUresult error = !mapping || mapping->origin != ALLOCATED ? CU(cuIpcGetMemHandle, handle, address)
                     : start_listening()                      ? 0
                                                              : OPERATING_SYSTEM;
    if (!error && mapping) {
        union handle ours = {.opaque = {MAGIC}};
        ours.owner = owner, ours.id = mapping->block->id;
        *handle = ours.opaque;
    }
    unlock_tables();
    return error;
}

/* Ask the owner for a block. The tables are not locked, since it may be asking us meanwhile. */
static CUresult fetch(int connection, const union handle *handle, CUhandle *imported, size_t *size) {
    struct sockaddr_un address = address_of(handle->owner);
    struct message message = {.id = handle->id};
    int descriptor = -1;
    bool answered = !TEMP_FAILURE_RETRY(connect(connection, &address, sizeof address)) &&
                    send_message(connection, message, -1) &&
                    receive_message(connection, &message, &descriptor);
    if (descriptor < 0) return answered && message.code ? (CUresult)message.code : INVALID_HANDLE;
    CUresult error = CU(cuMemImportFromShareableHandle, imported, (void *)(long)descriptor, DESCRIPTOR);
    close(descriptor);
    *size = message.size;
    return error;
}

/* It takes over the imported handle, and the connection unless that is no longer needed. */
static CUresult open_once(const union handle *handle, CUhandle imported, size_t size, int device,
                          CUdeviceptr *address, int *connection) {
    for (struct opened *each = opened; each; each = each->next)
        if (each->handle.owner == handle->owner && each->handle.id == handle->id) {
            *address = each->address, each->count++;
            return CU(cuMemRelease, imported);
        }
    struct block *block = add_block(imported, size, &(CUproperties){0});
    if (!block) return OUT_OF_MEMORY;
    struct opened *entry = malloc(sizeof *entry);
    CUresult error = entry ? place_block(block, OPENED, device, address) : OUT_OF_MEMORY;
    if (error) free(entry);
    else *entry = (struct opened){opened, *handle, *address, 1, *connection}, opened = entry, *connection = -1;
    release_block(block);
    return error;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *address, CUipcHandle opaque, unsigned flags) {
    union handle handle = {opaque};
    if (!address || memcmp(handle.magic, MAGIC, sizeof MAGIC))
        return CU(cuIpcOpenMemHandle_v2, address, opaque, flags);
    if (handle.owner == owner) return INVALID_CONTEXT; /* As the driver refuses one's own. */
    CUhandle imported = 0;
    size_t size = 0;
    int device;
    CUresult error = CU(cuCtxGetDevice, &device);
    if (error) return error;
    int connection = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (connection < 0) return OPERATING_SYSTEM;
    if (!(error = fetch(connection, &handle, &imported, &size))) {
        lock_tables();
        error = open_once(&handle, imported, size, device, address, &connection);
        unlock_tables();
    }
    if (connection >= 0) close(connection);
    return error;
}

/* The first name of the same call, which the CUDA runtime may still ask for. */
EXPORTED CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcHandle opaque, unsigned flags) {
    return cuIpcOpenMemHandle_v2(address, opaque, flags);
}

static struct opened **opened_at(CUdeviceptr address) {
    struct opened **link = &opened;
    while (*link && (*link)->address != address) link = &(*link)->next;
    return link;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
    lock_tables();
    bool ours = *opened_at(address);
    unlock_tables();
    if (!ours) return CU(cuIpcCloseMemHandle, address);
    CUresult error = CU(cuCtxSynchronize);
    if (error) return error;
    lock_tables();
    struct opened **link = opened_at(address), *entry = *link;
    if (entry && !--entry->count) {
        error = remove_mapping(find_mapping(address));
        *link = entry->next;
        close(entry->connection);
        free(entry);
    }
    unlock_tables();
    return entry ? error : INVALID_VALUE;
}

static void after_fork(void) {
    if (listener >= 0) close(listener);
    for (; opened; opened = opened->next) close(opened->connection);
    for (; peers; peers = peers->next) close(peers->connection);
    listener = -1;
}

__attribute__((constructor)) static void set_up(void) { pthread_atfork(NULL, NULL, after_fork); }
