// The tool `json`: runs a query, in a subset of jq's language, and prints one result a line.

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "text.h"

enum { MAX_STEPS = 100 };
// The orders that a comparison accepts.
enum { LESS = 1, EQUAL = 2, GREATER = 4 };

// Each step maps a value to any number of others, which go to the next step.
typedef struct Step {
    enum { FIELD, INDEX, EACH, KEYS, LENGTH, SELECT, COMPARE, KEEP, PRINT } kind;
    struct Step *next;
    bool optional;
    Text name;
    long index;
    // SELECT runs these, which end in a KEEP that passes on what SELECT was given.
    struct Step *condition;
    Json subject;
    int orders;
    Json operand;
} Step;

static Step steps[MAX_STEPS], *unused = steps;
static const char *query, *at;

static bool take(const char *token) {
    const char *here = skip_space(at);
    while (*token && *token == *here) token++, here++;
    return !*token && (at = here);
}

static _Noreturn void expected(const char *what) {
    fail("the query needs %s at byte %td", what, skip_space(at) - query + 1);
}

static Step *append(Step *last, int kind) {
    if (unused == steps + MAX_STEPS) fail("the query has over %d steps", MAX_STEPS);
    unused->kind = kind;
    return last->next = unused++;
}

static Json parse_literal(void) {
    Json literal = skip_space(at);
    at = check(literal, query, "the query");
    return literal;
}

static Step *parse_field(Step *last) {
    last = append(last, FIELD);
    if (*at == '"') {
        last->name = decode(parse_literal());
    } else {
        last->name.bytes = (char *)at;
        for (; isalnum((unsigned char)*at) || *at == '_'; at++) last->name.length++;
    }
    return last;
}

static Step *parse_brackets(Step *last) {
    if (take("]")) return append(last, EACH);
    if (*(at = skip_space(at)) == '"') {
        last = parse_field(last);
    } else {
        char *end;
        (last = append(last, INDEX))->index = strtol(at, &end, 10);
        if (end == at) expected("a whole number, a string or `]`");
        at = end;
    }
    if (!take("]")) expected("`]`");
    return last;
}

static Step *parse_path(Step *last) {
    for (;; last->optional |= take("?")) {
        if (take("[")) last = parse_brackets(last);
        else if (!take(".")) return last;
        else if (isalpha((unsigned char)*at) || *at == '_' || *at == '"') last = parse_field(last);
        else if (*at == '.') expected("a name");
    }
}

static Step *parse_comparison(Step *last) {
    static const struct {
        const char *token;
        int orders;
    } all[] = {{"==", EQUAL},           {"!=", LESS | GREATER}, {"<=", LESS | EQUAL},
               {">=", GREATER | EQUAL}, {"<", LESS},            {">", GREATER}};
    for (size_t i = 0; i < sizeof all / sizeof *all; i++) {
        if (!take(all[i].token)) continue;
        (last = append(last, COMPARE))->orders = all[i].orders;
        last->operand = parse_literal();
        if (*last->operand == '[' || *last->operand == '{') fail("arrays and objects cannot be compared");
        break;
    }
    return last;
}

static Step *parse_pipeline(Step *last) {
    do {
        if (take("keys")) {
            last = append(last, KEYS);
        } else if (take("length")) {
            last = append(last, LENGTH);
        } else if (take("select(")) {
            Step head = {0};
            last = append(last, SELECT);
            append(parse_pipeline(&head), KEEP)->condition = last;
            last->condition = head.next;
            if (!take(")")) expected("`)`");
        } else if (*skip_space(at) != '.') {
            expected("a path, `keys`, `length` or `select(`");
        }
        last = parse_comparison(parse_path(last));
    } while (take("|"));
    return last;
}

// Types in the order in which they compare.
static const char *const TYPES[] = {"null", "false", "true", "a number", "a string", "an array", "an object"};
enum { NUL, NO, YES, NUMBER, STRING, ARRAY, OBJECT };

static int type_of(Json value) {
    static const char firsts[] = "nft0\"[{";
    const char *first = strchr(firsts, *value);
    return first ? first - firsts : NUMBER;
}

static int compare_strings(const void *a, const void *b) {
    Text left = decode(*(const Json *)a), right = decode(*(const Json *)b);
    int order = compare_text(left, right);
    free(left.bytes);
    free(right.bytes);
    return order;
}

// Whether it is a short whole number, which needs none of Wasm's slow `long double`.
static bool as_whole(Json value, long long *whole) {
    const char *first = value + (*value == '-'), *digit = first;
    for (*whole = 0; isdigit((unsigned char)*digit) && digit - first < 18; digit++) *whole = *whole * 10 + *digit - '0';
    if (*value == '-') *whole = -*whole;
    return !isalnum((unsigned char)*digit) && *digit != '.';
}

static int compare_numbers(Json a, Json b) {
    long long first, second;
    if (as_whole(a, &first) && as_whole(b, &second)) return (first > second) - (first < second);
    // Wide enough to tell all 64-bit ids apart.
    long double left = strtold(a, NULL), right = strtold(b, NULL);
    return (left > right) - (left < right);
}

static int compare(Json a, Json b) {
    int order = type_of(a) - type_of(b);
    if (!order && type_of(a) == STRING) order = compare_strings(&a, &b);
    if (!order && type_of(a) == NUMBER) order = compare_numbers(a, b);
    return order < 0 ? LESS : order ? GREATER : EQUAL;
}

static long length_of(Json value) {
    long count = 0;
    if (*value == '"') {
        Text text = decode(value);
        for (size_t i = 0; i < text.length; i++) count += (text.bytes[i] & 0xc0) != 0x80;
        free(text.bytes);
    } else if (*value != 'n') {
        for (Cursor each = {0}; next(value, &each);) count++;
    }
    return count;
}

static Json element(Json array, long index) {
    if (index < 0) index += length_of(array);
    for (Cursor each = {0}; index >= 0 && next(array, &each); index--)
        if (index == 0) return each.value;
    return "null";
}

static char *sorted_keys(Json object) {
    size_t count = 0, used = 1;
    Json *keys = resize(NULL, (length_of(object) + 1) * sizeof *keys);
    for (Cursor each = {0}; next(object, &each); used += each.value - each.key) keys[count++] = each.key;
    qsort(keys, count, sizeof *keys, compare_strings);
    char *array = resize(NULL, used + 2), *to = stpcpy(array, "[");
    for (size_t i = 0; i < count; i++) {
        size_t length = check(keys[i], keys[i], "a key") - keys[i];
        if (i) *to++ = ',';
        to = (char *)memcpy(to, keys[i], length) + length;
    }
    free(keys);
    strcpy(to, "]");
    return array;
}

static void run(Step *step, Json value) {
    int type = type_of(value);
    const char *lack = NULL;
    switch (step->kind) {
    case FIELD:
        if (type == NUL || type == OBJECT) {
            Json found = type == OBJECT ? member(value, step->name) : NULL;
            run(step->next, found ? found : "null");
        } else lack = "fields";
        break;
    case INDEX:
        if (type == NUL || type == ARRAY) run(step->next, type == ARRAY ? element(value, step->index) : value);
        else lack = "indices";
        break;
    case EACH:
        if (type < ARRAY) lack = "elements";
        else for (Cursor each = {0}; next(value, &each);) run(step->next, each.value);
        break;
    case KEYS:
        if (type == OBJECT) {
            char *keys = sorted_keys(value);
            run(step->next, keys);
            free(keys);
        } else lack = "keys";
        break;
    case LENGTH:
        if (type == NUL || type >= STRING) {
            char length[24];
            sprintf(length, "%ld", length_of(value));
            run(step->next, length);
        } else lack = "length";
        break;
    case SELECT:
        step->subject = value;
        run(step->condition, value);
        break;
    case KEEP:
        if (type > NO) run(step->condition->next, step->condition->subject);
        break;
    case COMPARE: run(step->next, compare(value, step->operand) & step->orders ? "true" : "false"); break;
    case PRINT:
        print_compact(value);
        putchar('\n');
        break;
    }
    if (lack && !step->optional) fail("%s has no %s", TYPES[type], lack);
}

int main(void) {
    Field fields[] = {{"query", NULL}, {"json", NULL}, {0}};
    read_request(fields);
    Text text = string_of(fields[0], true);
    Json document = fields[1].value;
    if (!document) fail("the input needs a value as \"json\"");
    query = at = text.bytes;
    Step head = {0};
    append(parse_pipeline(&head), PRINT);
    if (skip_space(at) != query + text.length) expected("`|` or its end");
    run(head.next, document);
    return fflush(stdout) != 0;
}
