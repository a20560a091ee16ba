#include "text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_DEPTH = 256 };
static const char ESCAPES[] = "\"\\/bfnrt", ESCAPED[] = "\"\\/\b\f\n\r\t";

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    exit(1);
}

void *resize(void *old, size_t size) {
    void *new = realloc(old, size);
    if (!new) fail("out of memory");
    return new;
}

// Each `scan` moves past what it is named for, or returns false where that goes wrong.

static bool scan_digits(const char **at) {
    const char *first = *at;
    while (**at >= '0' && **at <= '9') ++*at;
    return *at > first;
}

static bool scan_byte(const char **at, char wanted) { return **at == wanted && ++*at; }

static bool scan_number(const char **at) {
    scan_byte(at, '-');
    if (!scan_byte(at, '0') && !scan_digits(at)) return false;
    if (scan_byte(at, '.') && !scan_digits(at)) return false;
    if (!scan_byte(at, 'e') && !scan_byte(at, 'E')) return true;
    if (!scan_byte(at, '+')) scan_byte(at, '-');
    return scan_digits(at);
}

static bool scan_string(const char **at) {
    if (!scan_byte(at, '"')) return false;
    for (; **at != '"'; ++*at) {
        if ((unsigned char)**at < ' ') return false;
        if (!scan_byte(at, '\\')) continue;
        bool is_code = **at == 'u' && strspn(*at + 1, "0123456789abcdefABCDEF") >= 4;
        if (!is_code && !(**at && strchr(ESCAPES, **at))) return false;
    }
    return scan_byte(at, '"');
}

static bool scan_word(const char **at, const char *word) {
    return !strncmp(*at, word, strlen(word)) && (*at += strlen(word));
}

static bool scan_value(const char **at, int depth) {
    switch (**at) {
    case '"': return scan_string(at);
    case 't': return scan_word(at, "true");
    case 'f': return scan_word(at, "false");
    case 'n': return scan_word(at, "null");
    case '[':
    case '{': break;
    default: return scan_number(at);
    }
    if (depth == MAX_DEPTH) fail("the JSON is nested over %d deep", MAX_DEPTH);
    char close = **at == '[' ? ']' : '}';
    *at = skip_space(*at + 1);
    if (scan_byte(at, close)) return true;
    do {
        *at = skip_space(*at);
        if (close == '}') {
            if (!scan_string(at)) return false;
            *at = skip_space(*at);
            if (!scan_byte(at, ':')) return false;
            *at = skip_space(*at);
        }
        if (!scan_value(at, depth + 1)) return false;
        *at = skip_space(*at);
    } while (scan_byte(at, ','));
    return scan_byte(at, close);
}

const char *check(const char *at, const char *start, const char *what) {
    if (!scan_value(&at, 0)) fail("%s has bad JSON at byte %td", what, at - start + 1);
    return at;
}

// It has been checked, so only its quotes and brackets matter.
static const char *end_of(Json at) {
    if (*at != '"' && *at != '[' && *at != '{') return scan_value(&at, 0), at;
    // A table, since branches on such short runs are mostly guessed wrong.
    static const signed char nesting[256] = {['['] = 1, ['{'] = 1, [']'] = -1, ['}'] = -1};
    int depth = 0, quoted = 0;
    do {
        unsigned char byte = *at++;
        if (__builtin_expect(byte == '\\', 0)) at++;
        quoted ^= byte == '"';
        depth += nesting[byte] & (quoted - 1);
    } while (depth | quoted);
    return at;
}

bool next(Json container, Cursor *cursor) {
    const char *at = skip_space(cursor->value ? end_of(cursor->value) : container + 1);
    if (*at == ']' || *at == '}') return false;
    if (*at == ',') at = skip_space(at + 1);
    if (*container == '{') {
        cursor->key = at;
        at = skip_space(skip_space(end_of(at)) + 1);
    }
    cursor->value = at;
    return true;
}

static unsigned long hex(const char *at) {
    char digits[5] = {at[0], at[1], at[2], at[3]};
    return strtoul(digits, NULL, 16);
}

static char *put_utf8(char *to, unsigned long code) {
    int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *to++ = (char)((more ? 0xff80 >> more : 0) | code >> 6 * more);
    while (more--) *to++ = (char)(0x80 | (code >> 6 * more & 0x3f));
    return to;
}

Text decode(Json string) {
    char *bytes = resize(NULL, end_of(string) - string), *to = bytes;
    for (const char *at = string + 1; *at != '"'; at++) {
        if (*at != '\\') {
            *to++ = *at;
        } else if (*++at != 'u') {
            *to++ = ESCAPED[strchr(ESCAPES, *at) - ESCAPES];
        } else {
            unsigned long code = hex(at + 1);
            at += 4;
            if (code >> 10 == 0x36 && !strncmp(at + 1, "\\u", 2) && hex(at + 3) >> 10 == 0x37) {
                code = 0x10000 + ((code & 0x3ff) << 10) + (hex(at + 3) & 0x3ff);
                at += 6;
            }
            // Half of a surrogate pair is no character.
            to = put_utf8(to, code >> 11 == 0x1b ? 0xfffd : code);
        }
    }
    *to = 0;
    return (Text){bytes, to - bytes};
}

int compare_text(Text a, Text b) {
    int order = memcmp(a.bytes, b.bytes, a.length < b.length ? a.length : b.length);
    return order ? order : (a.length > b.length) - (a.length < b.length);
}

static bool is_key(Json string, Text key) {
    const char *at = string + 1, *wanted = key.bytes, *end = wanted + key.length;
    for (; *at != '\\'; at++, wanted++)
        if (*at == '"' || wanted == end || *at != *wanted) return *at == '"' && wanted == end;
    Text name = decode(string);
    bool same = !compare_text(name, key);
    free(name.bytes);
    return same;
}

Json member(Json object, Text key) {
    Json found = NULL;
    for (Cursor each = {0}; next(object, &each);)
        if (is_key(each.key, key)) found = each.value;
    return found;
}

static Text plain(const char *text) { return (Text){(char *)text, strlen(text)}; }

void read_request(Field *fields) {
    // Or the C library would ask whether it is a terminal.
    setvbuf(stdout, NULL, _IOFBF, 0);
    size_t length = 0, room = 1024;
    char *input = resize(NULL, room);
    for (ssize_t count; (count = read(0, input + length, room - length - 1));) {
        if (count < 0) fail("cannot read the input");
        if ((length += count) + 1 == room) input = resize(input, room *= 2);
    }
    input[length] = 0;
    Json request = skip_space(strncmp(input, "\xef\xbb\xbf", 3) ? input : input + 3);
    if (*request != '{') fail("the input must be a JSON object with \"%s\" and \"%s\"", fields[0].key, fields[1].key);
    const char *end = skip_space(check(request, input, "the input"));
    if (end != input + length) fail("the input goes on after its object, at byte %td", end - input + 1);
    for (Cursor each = {0}; next(request, &each);) {
        Field *field = fields;
        while (field->key && !is_key(each.key, plain(field->key))) field++;
        if (!field->key) fail("the input has an unknown key, %.*s", (int)(end_of(each.key) - each.key), each.key);
        field->value = each.value;
    }
}

Text string_of(Field field, bool required) {
    Json value = field.value;
    if (!required && (!value || *value == 'n')) return (Text){0};
    if (!value || *value != '"') fail("the input needs a string as \"%s\"", field.key);
    return decode(value);
}

void print_compact(Json value) {
    for (const char *end = end_of(value); value < end; value = skip_space(value)) {
        size_t length = *value == '"' ? end_of(value) - value : 1;
        fwrite(value, 1, length, stdout);
        value += length;
    }
}

void print_string(const char *bytes, size_t length) {
    putchar('"');
    for (const char *at = bytes; at < bytes + length; at++) {
        const char *escaped = *at && *at != '/' ? strchr(ESCAPED, *at) : NULL;
        if (escaped) printf("\\%c", ESCAPES[escaped - ESCAPED]);
        else if ((unsigned char)*at < ' ') printf("\\u%04x", *at);
        else putchar(*at);
    }
    putchar('"');
}
