/* A growing string, for printing op lists, schedules and memory plans. */
#ifndef BS_BASE_TEXT_H
#define BS_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Zero-initialise it, and free() its `data`. */
typedef struct {
    char *data; /* NUL-terminated; NULL while empty */
    size_t length, capacity;
    bool incomplete; /* memory ran out, and later text was dropped */
} bs_text;

void bs_text_add(bs_text *text, const char *format, ...) __attribute__((format(printf, 2, 3)));

typedef struct {
    char text[24];
} bs_size_text;

/* A byte count as people read it, such as "1.50 GiB". */
bs_size_text bs_format_bytes(int64_t bytes);

#endif
