// The tool `regex`: prints each match of a PCRE2 pattern as a line of JSON, or replaces them all.

#include <pcre2.h>
#include <stdio.h>

#include "text.h"

static _Noreturn void explain(const char *doing, int error) {
    PCRE2_UCHAR message[256];
    pcre2_get_error_message(error, message, sizeof message);
    fail("%s: %s", doing, (char *)message);
}

static void print_group(Text text, const PCRE2_SIZE *spans, uint32_t group) {
    PCRE2_SIZE start = spans[2 * group], end = spans[2 * group + 1];
    if (start == PCRE2_UNSET) fputs("null", stdout);
    else print_string(text.bytes + start, end - start);
}

static void print_match(const pcre2_code *code, Text text, const PCRE2_SIZE *spans) {
    uint32_t groups, names, entry_size;
    PCRE2_SPTR entry;
    pcre2_pattern_info(code, PCRE2_INFO_CAPTURECOUNT, &groups);
    pcre2_pattern_info(code, PCRE2_INFO_NAMECOUNT, &names);
    pcre2_pattern_info(code, PCRE2_INFO_NAMEENTRYSIZE, &entry_size);
    pcre2_pattern_info(code, PCRE2_INFO_NAMETABLE, &entry);
    fputs("{\"match\":", stdout);
    print_group(text, spans, 0);
    fputs(",\"groups\":[", stdout);
    for (uint32_t group = 1; group <= groups; group++) {
        if (group > 1) putchar(',');
        print_group(text, spans, group);
    }
    fputs("],\"named\":{", stdout);
    // An entry is a group's number in two bytes, then its name, which needs no escaping.
    for (uint32_t name = 0; name < names; name++, entry += entry_size) {
        printf("%s\"%s\":", name ? "," : "", (const char *)entry + 2);
        print_group(text, spans, entry[0] << 8 | entry[1]);
    }
    puts("}}");
}

static void extract(const pcre2_code *code, Text text) {
    pcre2_match_data *match = pcre2_match_data_create_from_pattern(code, NULL);
    if (!match) fail("out of memory");
    const PCRE2_SIZE *spans = pcre2_get_ovector_pointer(match);
    for (uint32_t options = 0, from = 0;;) {
        int found = pcre2_match(code, (PCRE2_SPTR)text.bytes, text.length, from, options, match, NULL);
        if (found == PCRE2_ERROR_NOMATCH) return;
        if (found < 0) explain("cannot match", found);
        print_match(code, text, spans);
        from = spans[1];
        // The first match has checked the whole text's UTF-8.
        options = PCRE2_NO_UTF_CHECK | (spans[0] == spans[1] ? PCRE2_NOTEMPTY_ATSTART : 0);
    }
}

static void replace(const pcre2_code *code, Text text, Text with) {
    uint32_t options = PCRE2_SUBSTITUTE_GLOBAL | PCRE2_SUBSTITUTE_UNSET_EMPTY | PCRE2_SUBSTITUTE_OVERFLOW_LENGTH;
    PCRE2_SIZE length = text.length + 1024;
    PCRE2_UCHAR *result = NULL;
    int found = PCRE2_ERROR_NOMEMORY;
    // A first attempt that has too little room says how much the second needs.
    for (int attempt = 0; attempt < 2 && found == PCRE2_ERROR_NOMEMORY; attempt++) {
        result = resize(result, length);
        found = pcre2_substitute(code, (PCRE2_SPTR)text.bytes, text.length, 0, options, NULL, NULL,
                                 (PCRE2_SPTR)with.bytes, with.length, result, &length);
    }
    if (found < 0) explain("cannot replace", found);
    fwrite(result, 1, length, stdout);
}

int main(void) {
    Field fields[] = {{"pattern", NULL}, {"text", NULL}, {"replace", NULL}, {0}};
    read_request(fields);
    Text pattern = string_of(fields[0], true), text = string_of(fields[1], true);
    Text with = string_of(fields[2], false);
    int error;
    PCRE2_SIZE offset;
    uint32_t options = PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C;
    pcre2_code *code = pcre2_compile((PCRE2_SPTR)pattern.bytes, pattern.length, options, &error, &offset, NULL);
    if (!code) {
        char doing[64];
        sprintf(doing, "the pattern is wrong at byte %zu", offset);
        explain(doing, error);
    }
    if (with.bytes) replace(code, text, with);
    else extract(code, text);
    return fflush(stdout) != 0;
}
