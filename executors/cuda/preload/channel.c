/* Threads that the job does not notice, and messages that carry a descriptor. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>

#include "library.h"

union ancillary { struct cmsghdr header; char bytes[CMSG_SPACE(sizeof(int))]; };

bool send_message(int socket, struct message message, int descriptor) {
    union ancillary extra = {.bytes = {0}};
    struct iovec body = {&message, sizeof message};
    struct msghdr whole = {.msg_iov = &body, .msg_iovlen = 1};
    if (descriptor >= 0) {
        extra.header.cmsg_len = CMSG_LEN(sizeof descriptor);
        extra.header.cmsg_level = SOL_SOCKET, extra.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&extra.header), &descriptor, sizeof descriptor);
        whole.msg_control = &extra, whole.msg_controllen = sizeof extra;
    }
    return TEMP_FAILURE_RETRY(sendmsg(socket, &whole, MSG_NOSIGNAL)) == sizeof message;
}

bool receive_message(int socket, struct message *message, int *descriptor) {
    union ancillary extra;
    struct iovec body = {message, sizeof *message};
    struct msghdr whole = {
        .msg_iov = &body, .msg_iovlen = 1, .msg_control = &extra, .msg_controllen = sizeof extra};
    long size = TEMP_FAILURE_RETRY(recvmsg(socket, &whole, MSG_CMSG_CLOEXEC));
    *descriptor = -1;
    if (size >= 0 && CMSG_FIRSTHDR(&whole))
        memcpy(descriptor, CMSG_DATA(&extra.header), sizeof *descriptor);
    return size == sizeof *message;
}

/* The thread blocks every signal, so that the job's signals reach only its own threads. */
bool start_thread(void *(*run)(void *), const char *name) {
    pthread_t thread;
    sigset_t all, mask;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &mask);
    bool started = !pthread_create(&thread, NULL, run, NULL);
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    if (started) {
        pthread_setname_np(thread, name);
        pthread_detach(thread);
    }
    return started;
}
