// The stateful Wasm tool of the row `wasm_rollback`. Its input is `VERB VALUE COUNT`, and the last
// two pick COUNT pages scattered over its heap.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { PAGES = 512 << 8, WORDS = 512, STRIDE = 40503 };
static uint64_t (*heap)[WORDS];

__attribute__((export_name("run"))) int run(void) {
    char line[64] = {0}, verb;
    unsigned value, count;
    if (read(0, line, sizeof line - 1) < 0 || sscanf(line, "%c %u %u", &verb, &value, &count) != 3) return 2;
    if (!heap && !(heap = aligned_alloc(sizeof *heap, PAGES * sizeof *heap))) return 2;
    long long answer = 0;
    for (unsigned i = 0; i < count; i++) {
        unsigned number = (value * 7919 + i * STRIDE) % PAGES;
        uint64_t *page = heap[number];
        if (verb == 'f') page[0] = page[WORDS - 1] = number + 1;
        if (verb == 'd') page[0] = page[WORDS - 1] = 0;
        if (verb == 'c') answer += page[0] == number + 1 && page[WORDS - 1] == number + 1;
    }
    // Fill and check succeed. Dirtying says when it was done, and fails.
    struct timespec now;
    if (verb == 'd' && !clock_gettime(CLOCK_REALTIME, &now)) answer = now.tv_sec * 1000000000ll + now.tv_nsec;
    return write(1, line, sprintf(line, "%lld", answer)) < 0 || verb == 'd';
}
