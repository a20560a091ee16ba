// A tool that does what its input says: `VERB [A [B]]`. It is built as a command, as a component,
// as a reactor for stateful calls, and as a filter, which has no clock, random bytes or files.

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static char input[1 << 16];
static int total;
static char note[64] = "initial";
static volatile char *heap;

static int report(int result) {
    if (result < 0) fprintf(stderr, "%s", strerror(errno));
    return result < 0;
}

static int copy_out(int file) {
    for (int count; file >= 0 && (count = read(file, input, sizeof input)) > 0;) write(1, input, count);
    return report(file);
}

static int obey(const char *verb, const char *a, const char *b) {
#define IS(name) (!strcmp(verb, name))
    struct timespec now;
    if (IS("echo")) return printf("%s", a) < 0;
    if (IS("exit")) exit(atoi(a));
    if (IS("env")) return printf("%s", getenv(a) ? getenv(a) : "unset") < 0;
    if (IS("close")) return report(close(atoi(a))) || report(write(atoi(a), "x", 1));
    if (IS("seek")) return printf("%d ", isatty(atoi(a))) < 0 || report(lseek(atoi(a), 0, SEEK_CUR));
    if (IS("wild")) return report(write(1, (char *)-16, 8));
    while (IS("flood")) puts("0123456789");
    while (IS("hog")) heap = malloc(1 << 20), heap[0] = 1;

#ifndef FILTER
    struct stat status;
    if (IS("sleep")) return sleep(atoi(a));
    if (IS("clock")) {
        clock_gettime(*a == 'w' ? CLOCK_REALTIME : CLOCK_MONOTONIC, &now);
        return printf("%ld", now.tv_nsec) < 0;
    }
    if (IS("random")) return getentropy(&now, sizeof now) || printf("%llx", now.tv_sec) < 0;
    if (IS("read")) return copy_out(open(a, O_RDONLY));
    if (IS("write")) {
        int file = open(a, O_WRONLY | O_CREAT, 0644);
        return report(file < 0 ? file : write(file, b, strlen(b)));
    }
    if (IS("stat")) return report(stat(a, &status));
    if (IS("mkdir")) return report(mkdir(a, 0755));
    if (IS("rmdir")) return report(rmdir(a));
    if (IS("unlink")) return report(unlink(a));
    if (IS("rename")) return report(rename(a, b));
    if (IS("link")) return report(link(a, b));
    if (IS("symlink")) return report(symlink(a, b));
    if (IS("readlink")) return report(readlink(a, note, sizeof note));
    if (IS("touch")) return report(utimensat(AT_FDCWD, a, (struct timespec[2]){0}, 0));
#endif

    // These change or show its state, and then end as B says.
    if (IS("add")) total += atoi(a);
    if (IS("note")) strncpy(note, a, sizeof note - 1);
    if (IS("grow")) {
        heap = (char *)(__builtin_wasm_memory_grow(0, atoi(a) * 16) << 16);
        for (int at = 0; at < atoi(a) << 20; at += 4096) total += heap[at]++;
    }
    if (IS("poke")) for (int page = 0; page < atoi(a); page++) heap[page * 8192]++;
    printf("%d %s %d %zu %p", total, note, heap ? heap[0] : 0, __builtin_wasm_memory_size(0), (void *)&now);
    fflush(stdout);
    if (!strcmp(b, "trap")) __builtin_trap();
    if (!strcmp(b, "spin")) for (volatile int forever = 1; forever;) {}
    return !strcmp(b, "fail");
}

__attribute__((export_name("run"))) int run(void) {
    int count = read(0, input, sizeof input - 1);
    input[count < 0 ? 0 : count] = 0;
    char *verb = strtok(input, " "), *a = strtok(NULL, " "), *b = strtok(NULL, " ");
    int status = obey(verb ? verb : "", a ? a : "", b ? b : "");
    return fflush(stdout) ? 1 : status;
}

#ifndef REACTOR
int main(int count, char **arguments) {
    for (int i = 1; i < count; i++) printf("[%s]", arguments[i]);
    return run();
}
#endif
