/* A service that answers with its count of calls and their input, unless told to misbehave. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

int main(void)
{
    for (int count = 1;; count++) {
        char request[64] = "";
        int call = accept(0, NULL, NULL);
        recv(call, request, sizeof request - 1, MSG_WAITALL);
        dprintf(call, "%d %s", count, request);
        if (!strcmp(request, "abort"))
            fputs("last words", stderr), abort();
        if (!strcmp(request, "hog"))
            for (;;)
                memset(malloc(1 << 20), 1, 1 << 20);
        if (!strcmp(request, "hang"))
            while (send(call, "", 0, MSG_NOSIGNAL) == 0)
                usleep(10000);
        close(call);
    }
}
