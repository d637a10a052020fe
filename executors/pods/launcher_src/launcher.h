#define _GNU_SOURCE
#include <sys/types.h>

/* The launcher's process name is its phase, for `ps`, the startup probe and the agent. */
#define NAME_PREFIX "decamp-"

/* With `needs_entry_point`, the words are only the container's args. */
int run(char **words, int needs_entry_point);

/* Fork the keeper, which starts the job with these further variables. Return -1 if that fails. */
pid_t start_keeper(char **command, char **variables);

/* The words of an `image` request. `recall_image` returns NULL, or a list to free. */
void remember_image(char **words);
char **recall_image(void);

/* A wait status as a shell reports it. */
int exit_code(int status);
