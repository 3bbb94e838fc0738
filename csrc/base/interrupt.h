/* How long work finds out that it is no longer wanted.
 *
 * Each thread watches one interrupt, or none. The caller's thread watches for Ctrl-C, and a crew's
 * member for the crew to be stopped. */
#ifndef BS_BASE_INTERRUPT_H
#define BS_BASE_INTERRUPT_H

#include <stdbool.h>

#include "base/status.h"

typedef struct {
    bool (*requested)(void *context);
    void *context;
} bs_interrupt;

/* Has this thread watch `interrupt`, which may be NULL. Returns the one to put back afterwards. */
const bs_interrupt *bs_interrupt_watch(const bs_interrupt *interrupt);

/* The one that this thread watches, or NULL. Any thread may ask a crew's. */
const bs_interrupt *bs_interrupt_watched(void);

/* Fails with BS_INTERRUPTED if that one is requested. It is cheap: asking may wait for the
 * interpreter's lock, so it is done at most twenty times a second. */
bs_status bs_interrupt_check(void);

#endif
