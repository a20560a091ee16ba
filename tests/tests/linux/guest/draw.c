// Prints a random number and the time, over and over.

#include <stdio.h>
#include <sys/random.h>
#include <time.h>

int main(void) {
    for (;;) {
        unsigned long number;
        struct timespec now;
        getrandom(&number, sizeof number, 0);
        clock_gettime(CLOCK_REALTIME, &now);
        dprintf(1, "%lx %ld\n", number, now.tv_sec);
    }
}
