/* Prints the first random bytes that this process asks for. */
#include <stdio.h>
#include <sys/random.h>

int main(void)
{
    unsigned long words[2];
    if (getrandom(words, sizeof words, 0) != sizeof words)
        return 1;
    printf("%016lx%016lx\n", words[0], words[1]);
    return 0;
}
