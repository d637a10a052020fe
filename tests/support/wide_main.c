/* Says "ready", waits for a file named `go`, and says whether `wide.c` then computes right.
 * Usage: wide LIBRARY [shrink]
 */
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

int main(int count, char **arguments)
{
    void *library = dlopen(arguments[1], RTLD_LAZY);
    int (*shrink)(void) = dlsym(library, "shrink");
    int (*compute)(void) = dlsym(library, "compute");
    if (count > 2 && !shrink())
        return dprintf(1, "no size to shrink\n");
    if (write(1, "ready\n", 6) < 0)
        return 1;
    while (access("go", F_OK))
        usleep(50000);
    int right = compute();
    return write(1, right ? "right\n" : "wrong\n", 6) < 0 || !right;
}
