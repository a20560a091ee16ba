// JSON as text: a value is a pointer to its first byte in a document that has been checked, so
// nothing is copied, and numbers keep every digit.
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef const char *Json;

// UTF-8 that may hold NULs, and is followed by one.
typedef struct {
    char *bytes;
    size_t length;
} Text;

// An array's elements, or an object's keys and values, in turn.
typedef struct {
    Json key, value;
} Cursor;

typedef struct {
    const char *key;
    Json value;
} Field;

// Prints the cause and exits with 1.
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
// `realloc` that never returns null.
void *resize(void *old, size_t size);

// Reads stdin, which must be an object with no keys but these, and fills in the values that it has.
// A null key ends the list.
void read_request(Field *fields);
// A field that is absent or null has no bytes, or is an error if required.
Text string_of(Field field, bool required);

// Checks one value, and returns where it ends. An error names `what`, and a byte counted from `start`.
const char *check(const char *at, const char *start, const char *what);
static inline const char *skip_space(const char *at) {
    while (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t') at++;
    return at;
}
// Advances a cursor that began as zeros, and returns false at the end.
bool next(Json container, Cursor *cursor);
// The last value under this key, or a null pointer.
Json member(Json object, Text key);
Text decode(Json string);
int compare_text(Text a, Text b);

void print_compact(Json value);
void print_string(const char *bytes, size_t length);
