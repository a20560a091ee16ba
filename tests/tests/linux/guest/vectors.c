/* Spins in the background with a pattern, chosen by argv[1], in the widest vector registers.
 * After SIGTERM it writes to /run/vectors whether they kept it. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define LOW "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15"
#define HIGH "16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31"
#define HOLD(move, kind, width, numbers)                                          \
    do {                                                                          \
        __asm__ volatile(".irp n," numbers "\n" move " \\n*" #width "(%0), %%" kind "\\n\n.endr\n" \
                         "1: cmpl $0, (%2)\nje 1b\n"                              \
                         ".irp n," numbers "\n" move " %%" kind "\\n, \\n*" #width "(%1)\n.endr\n" \
                         : : "r"(before), "r"(after), "r"(&stop) : "memory", "cc"); \
        used = width * (width == 64 ? 32 : 16);                                   \
    } while (0)

static volatile sig_atomic_t stop;
static unsigned char before[2048], after[2048];

static void on_term(int number)
{
    stop = number;
}

int main(int argc, char **argv)
{
    size_t used;
    for (size_t i = 0; i < sizeof before; i++)
        before[i] = argv[argc - 1][0] + i % 251;
    signal(SIGTERM, on_term);
    if (fork() != 0)
        return 0;

    if (__builtin_cpu_supports("avx512f"))
        HOLD("vmovdqu64", "zmm", 64, LOW "," HIGH);
    else if (__builtin_cpu_supports("avx"))
        HOLD("vmovdqu", "ymm", 32, LOW);
    else
        HOLD("movdqu", "xmm", 16, LOW);

    FILE *verdict = fopen("/run/vectors", "w");
    return fputs(memcmp(before, after, used) ? "lost" : "kept", verdict) < 0;
}
