/* Leaves as many sleeping processes as it is allowed, and prints how many and what stopped it. */
#include <stdio.h>
#include <unistd.h>

int main(void)
{
    int count = 0;
    for (pid_t child; (child = fork()) >= 0; count++)
        if (child == 0)
            return pause();
    printf("%d %m\n", count);
    return 0;
}
