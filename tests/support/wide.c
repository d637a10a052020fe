/* A library that enters glibc's loader with the processor's widest registers in use. It calls a
 * function that is bound lazily, or with -DTLS, it first touches thread-local storage.
 */
#include <stdint.h>
#include <sys/mman.h>

enum { SIZE_WITHOUT_AVX = 640, PAGE = 4096, CANARIES = 256 };

#ifdef TLS
/* It is too large for the loader's reserve, so its first use allocates it. */
__thread uint64_t local[4096];

static int enter_loader(void)
{
    return ++local[7] == 1;
}

static unsigned char *trampoline(void)
{
    unsigned char *code;
    __asm__("lea local@tlsdesc(%%rip), %%rax; mov (%%rax), %%rax" : "=a"(code));
    return code;
}
#else
typedef uint64_t lanes __attribute__((vector_size(32)));
extern unsigned char *_GLOBAL_OFFSET_TABLE_[] __attribute__((visibility("hidden")));

__attribute__((noipa)) uint64_t add(lanes numbers)
{
    return numbers[0] + numbers[1] + numbers[2] + numbers[3];
}

static int enter_loader(void)
{
    return add((lanes){1, 20, 300, 4000}) == 4321;
}

static unsigned char *trampoline(void)
{
    return _GLOBAL_OFFSET_TABLE_[2];
}
#endif

/* glibc's own record would be of the processor that the process started on. */
static int has_avx512(void)
{
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return (low & 0xe0) == 0xe0;
}

/* Returns whether the result is right and the stack is intact. */
int compute(void)
{
    volatile uint64_t canaries[CANARIES];
    for (int i = 0; i < CANARIES; i++)
        canaries[i] = i;
    if (has_avx512())
        __asm__ volatile("vpternlogd $0xff, %zmm31, %zmm31, %zmm31");
    __asm__ volatile("vcmptrueps %%ymm15, %%ymm15, %%ymm15" ::: "xmm15");
    int right = enter_loader();
    for (int i = 0; i < CANARIES; i++)
        right &= canaries[i] == (uint64_t)i;
    return right;
}

/* Makes the loader believe what it would if the process had started without AVX. */
int shrink(void)
{
    unsigned char *code = trampoline();
    for (unsigned char *end = code + 128; code < end; code++) {
        if (code[0] != 0x48 || code[1] != 0x2b || code[2] != 0x25) /* sub size(%rip), %rsp */
            continue;
        uint64_t *size = (uint64_t *)(code + 7 + *(int32_t *)(code + 3));
        mprotect((void *)((uintptr_t)size & -PAGE), PAGE, PROT_READ | PROT_WRITE);
        *size = SIZE_WITHOUT_AVX;
        return 1;
    }
    return 0;
}
