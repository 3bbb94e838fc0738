/* The options of one call of generate, which follow transformers'. */
#ifndef BS_GENERATE_OPTIONS_H
#define BS_GENERATE_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

typedef enum { BS_STOP_WHEN_UNLIKELY, BS_STOP_WHEN_FULL, BS_STOP_WHEN_IMPOSSIBLE } bs_beam_stopping;

/* Lengths count the prompt and its padding. An id of -1 means none. */
typedef struct {
    int beams, returned; /* `returned` sequences for each row; with beams, at most `beams` */
    int max_length, min_length;
    const int64_t *end_ids;
    int end_id_count;

    int banned_ngram; /* 0: none */
    double repetition_penalty;
    /* Sequences of ids that must not be completed, each followed by a -1. */
    const int64_t *bad_words;
    int bad_words_length;
    int forced_first, forced_last;
    bool renormalizes; /* beams take a second log-softmax, after the penalty and the bans */

    bool sample; /* only with one beam */
    double temperature, top_p;
    int top_k; /* 0: all */
    uint64_t seed;
    int64_t first_row; /* the rows on earlier data-parallel ranks, so that samples differ */

    double length_penalty;
    bs_beam_stopping stopping;

    bool without_adapters; /* see bs_request */

    /* If not NULL, this is called on the caller's thread after each step, with the length so far.
     * It returns false to stop. It requires `beams` to be 1. */
    bool (*on_token)(void *context, int length);
    void *context;
} bs_generation;

#endif
