/* Feeds sequences through the model a token at a time, with their keys and values cached.
 *
 * A row of the batch has several *slots*, one for each beam or sample. A slot's history is a list
 * of cache rows. Each cache row is written once, so slots share the source, the prompt and any
 * common prefix, and a beam changes its parent by copying a list of indices. A windowed layer's
 * cache is smaller, and a token's row there follows from its row in the history (graph/rings.h).
 *
 * A model with two rotary tables changes to the long table at the step where the batch's longest
 * row outgrows the short table. Every cached key is then stale, so the caches are *refilled*. */
#ifndef BS_GENERATE_DECODER_H
#define BS_GENERATE_DECODER_H

#include "pipeline/step/step.h"

/* A live sequence: `slot` inherits the history of `parent`, and appends `token`. */
typedef struct {
    int slot, parent;
    int64_t token;
} bs_continuation;

/* What all of a call's decoders have in common. */
typedef struct {
    int slots_per_row, most_steps;
    int first_long_step;   /* from bs_first_long_step */
    bool without_adapters; /* see bs_request */
} bs_decoding;

typedef struct {
    bs_placed_model placed; /* a shallow copy of the model, with its own arenas */
    const bs_padded_batch *prompts;
    int slots_per_row, most_steps, first_long_step, steps;
    int64_t slots, pitch; /* `pitch` is the longest that a history can get */
    bs_rings rings;
    bool without_adapters;
    bool has_full_layers; /* some layer attends to the whole history */
    BS_LIST(bs_slab_part) caches;
    BS_LIST(int) cache_devices;
    int32_t *prompt_counts;     /* [rows] the tokens that the prefill stored */
    int32_t *histories, *spare; /* [slots, pitch] */
    int32_t *cached_ids;        /* the token in each row of a full layer's cache */

    /* Space for a step's batch, and for its results. */
    int64_t *ids, *positions;
    int32_t *rows[BS_SIDE_COUNT], *window_rows;
    uint8_t *masks[BS_SIDE_COUNT];
    bs_buffer *logits_on_device;
    float *logits; /* [continuations, vocabulary] on the host, after each bs_decoder_step */
} bs_decoder;

/* The target side's caches hold the prompts, and then a row for each slot and step. */
static inline int64_t bs_first_prompt_row(const bs_padded_batch *prompts, int64_t row) {
    return row * prompts->length[BS_TARGET];
}

static inline int64_t bs_first_new_row(const bs_padded_batch *prompts) {
    return bs_first_prompt_row(prompts, prompts->rows);
}

/* The pad ids before a prompt's last token, if the model's positions skip them. transformers counts
 * them again once it decodes from a cache, so they lower only the first step's position. */
int bs_skipped_positions(const bs_padded_batch *prompts, int64_t row, int positionless_id);

/* The id that takes no position, or -1. */
static inline int bs_positionless_id(const bs_batch_rules *rules) {
    return rules->position_rule == BS_COUNT_NON_PAD ? rules->pad_id : -1;
}

/* The first step that takes the long rotary table, given all of a call's prompts; INT_MAX if the
 * model has none. */
int bs_first_long_step(const bs_padded_batch *prompts, const bs_batch_rules *rules);

/* The decode step's program, which the placed model owns. */
bs_status bs_decoder_program(const bs_staged **staged, bs_placed_model *placed);

/* Whether a decode step transfers anything through a communicator. */
bool bs_decoder_uses_communicator(const bs_placed_model *placed);

/* Call this once, before opening any of a call's decoders. The decoders may then run on several
 * threads, and `*most_at_once` is set to how many of them can overlap. */
bs_status bs_decoder_prepare(int *most_at_once, bs_placed_model *placed, bool without_adapters);

/* Allocates the caches, and runs the prefill over the source and all but the last token of each
 * prompt. `decoder` starts zeroed, and must be closed even after a failure. */
bs_status bs_decoder_open(bs_decoder *decoder, const bs_placed_model *placed,
                          const bs_padded_batch *prompts, bs_decoding decoding);

/* Runs one token for each of the `count` sequences in `live`, and sets `decoder->logits`. With
 * count 0 it runs an empty step, so that this rank still joins the collectives. */
bs_status bs_decoder_step(bs_decoder *decoder, const bs_continuation *live, int count);

/* Whether the next step needs a refill first. */
static inline bool bs_decoder_is_stale(const bs_decoder *decoder) {
    return decoder->steps > 0 && decoder->steps == decoder->first_long_step;
}

/* Computes the keys and values again for the histories that `live` is about to inherit. With count
 * 0 it runs an empty step. */
bs_status bs_decoder_refill(bs_decoder *decoder, const bs_continuation *live, int count);

/* The rest are for a caller that writes each step's target side and histories on the devices, and
 * reads `logits_on_device` there. The caller gives the slot of each of `count` sequences to
 * bs_decoder_place_source, and then plans a step for histories of up to `longest` tokens. If a
 * refill is coming, the caller also gives each earlier step's sequences to bs_decoder_append. */
void bs_decoder_append(bs_decoder *decoder, const bs_continuation *live, int count);
void bs_decoder_place_source(bs_decoder *decoder, int sequence, int slot);
bs_status bs_decoder_plan(bs_static_step **step, bs_decoder *decoder, int count, int64_t longest);

void bs_decoder_close(bs_decoder *decoder);

#endif
