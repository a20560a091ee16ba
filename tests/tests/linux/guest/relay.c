// Two processes, one on each vCPU, count in registers and write each count over many shared pages.
// A snapshot that took the vCPUs and the pages at different moments leaves them out of step.
#define _GNU_SOURCE
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGES = 64 };

struct page {
    _Atomic long counts[2], total, broken;
    char rest[4096 - 4 * sizeof(long)];
};

static void count(struct page *pages, int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    if (sched_setaffinity(0, sizeof set, &set) != 0) pages->broken = 1;
    for (long turn = 0;; turn++) {
        for (struct page *page = pages; page < pages + PAGES; page++) {
            long before = page->counts[!cpu];
            long total = page->total++;
            long after = page->counts[!cpu];
            if (page->counts[cpu]++ != turn || total < turn + before || total > turn + after + 1)
                pages->broken = 1;
        }
    }
}

int main(int argc, char **argv) {
    int file = open("/dev/shm/relay", O_RDWR | O_CREAT, 0600);
    if (argc != 2 || ftruncate(file, PAGES * sizeof(struct page)) != 0) return 1;
    struct page *pages = mmap(0, PAGES * sizeof *pages, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    for (int cpu = 0; cpu < 2; cpu++) {
        if (strcmp(argv[1], "start") == 0 && fork() == 0 && daemon(0, 0) == 0) count(pages, cpu);
        // Two more turns have passed over every page.
        for (long from = pages->counts[cpu]; pages->counts[cpu] < from + 3;) usleep(1000);
    }
    puts(pages->broken ? "out of step" : "in step");
}
