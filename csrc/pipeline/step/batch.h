/* Turns a padded batch into packed tokens, and splits it into micro-batches.
 *
 * A row is one sequence, unless it packs several. On each side, a sequence keeps one span of
 * positions, from the first that matters to the last. A masked position inside the span is computed
 * but never attended to, so the distance between two tokens is the difference of their indices. */
#ifndef BS_PIPELINE_STEP_BATCH_H
#define BS_PIPELINE_STEP_BATCH_H

#include "pipeline/step/padded.h"

/* The places that one sequence keeps, and where they go among all the packed tokens. */
typedef struct {
    int32_t place, count, token;
} bs_span;

typedef struct {
    int32_t first_sequence, sequences;
    int32_t first_token[BS_SIDE_COUNT], tokens[BS_SIDE_COUNT], longest[BS_SIDE_COUNT];
} bs_micro_batch;

/* Where one side's arrays start in `metadata`. */
typedef struct {
    int64_t inputs[BS_INPUT_COUNT], offsets, first_visible, owner, visible;
    int64_t widths[BS_INPUT_COUNT]; /* each input's elements for a token */
} bs_batch_sections;

typedef struct {
    int64_t rows, length[BS_SIDE_COUNT]; /* of the padded batch */
    int64_t sequences, tokens[BS_SIDE_COUNT];
    bs_span *spans[BS_SIDE_COUNT]; /* [sequences] */
    bs_micro_batch *micro_batches;
    int micro_batch_count;
    int fewest_micro_batches, most_micro_batches; /* the useful range of counts for this batch */
    bs_micro_batch capacity; /* the most of each size that any micro-batch has */
    /* Everything that ops read about the batch, in one block, which each device gets a copy of. */
    int32_t *metadata;
    int64_t metadata_count;
    bs_batch_sections sections[BS_SIDE_COUNT];
} bs_batch;

typedef struct {
    bs_batch_rules rules;
    bool loss_only; /* drop all that no counted label depends on */
    bool balances;  /* but keep every unmasked token, since the balancing loss depends on it */
    int64_t micro_batches; /* at most; or 0 to choose for this many `devices` */
    int devices;
    int64_t micro_batch_tokens; /* that choice gives a side about this many, at most */
    bool pads;                  /* add empty micro-batches, to make exactly `micro_batches` */
} bs_packing;

enum { BS_MICRO_BATCHES_PER_DEVICE = 4 }; /* by default, so that the devices overlap */

/* The tokens beyond which a micro-batch is no faster and only takes memory, on a device with this
 * nominal rate. */
int64_t bs_micro_batch_tokens(const bs_graph *graph, double flops);

/* Fills in a zeroed `batch`, but for its metadata, from a padded batch that has passed
 * bs_padded_check. Free `batch` even after a failure. */
bs_status bs_batch_pack(bs_batch *batch, const bs_padded_batch *padded, const bs_packing *packing);

/* Sets `sections` and `metadata_count`, after bs_batch_pack. Planning needs only these sizes. */
void bs_batch_lay_out_metadata(bs_batch *batch, const bs_batch_rules *rules);

/* Only a backward pass reads the ids' sorted orders. A dry run reads only the ids and positions. */
typedef enum { BS_FOR_DRY_RUN, BS_FOR_FORWARD, BS_FOR_BACKWARD } bs_metadata_use;

/* Sets `metadata`, once it has been laid out. */
bs_status bs_batch_write_metadata(bs_batch *batch, const bs_padded_batch *padded,
                                  const bs_batch_rules *rules, bs_metadata_use use);

/* One micro-batch's sequences and input columns, within a copy of `metadata` on a device. */
bs_sequences bs_batch_sequences(const bs_batch *batch, const int32_t *metadata, bs_side side,
                                int micro_batch);
int32_t *bs_batch_input(const bs_batch *batch, int32_t *metadata, bs_side side, bs_input input,
                        int micro_batch);

void bs_batch_free(bs_batch *batch);

#endif
