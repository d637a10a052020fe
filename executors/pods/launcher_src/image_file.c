/* Keeps what the agent has said of the image, for a container that restarts with no agent.
 *
 * The folder outlasts the container. The job can write there too, but that changes only its own
 * command.
 */
#include "launcher.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define IMAGE_FILE "/.decamp/image/words"

enum { LONGEST = 1 << 17, FLAGS = O_CLOEXEC | O_NONBLOCK };

void remember_image(char **words) {
    unlink(IMAGE_FILE ".new");
    int file = open(IMAGE_FILE ".new", O_WRONLY | O_CREAT | O_EXCL | FLAGS, 0600), whole = 1;
    if (file < 0) return;
    for (; *words; words++) whole &= write(file, *words, strlen(*words) + 1) > (long)strlen(*words);
    if (!close(file) && whole) rename(IMAGE_FILE ".new", IMAGE_FILE);
}

char **recall_image(void) {
    static char text[LONGEST + 1];
    int file = open(IMAGE_FILE, O_RDONLY | FLAGS);
    if (file < 0) return NULL;
    ssize_t length = read(file, text, LONGEST);
    close(file);
    char **words = length > 0 ? calloc(length + 1, sizeof *words) : NULL, **next = words;
    for (char *at = text; words && at < text + length; at += strlen(at) + 1) *next++ = at;
    return words;
}
