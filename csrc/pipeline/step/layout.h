/* A step's memory plan: where every value goes in its device's arena. The same numbers say how much
 * is needed and where things are, so a prediction cannot drift from what is allocated.
 *
 *   | the batch | borders | each stage's slots | temporaries | op scratch |
 *   | prefetched weights | gradients that are being reduced | the mailbox for collectives |
 *
 * The fused head needs far more scratch than any other op, at a time when few temporaries are
 * alive. So its scratch starts just above those, and runs on into the other ops' scratch.
 */
#ifndef BS_PIPELINE_STEP_LAYOUT_H
#define BS_PIPELINE_STEP_LAYOUT_H

#include "pipeline/state/placed_model.h"
#include "pipeline/step/batch.h"

/* Where each region starts, and where the arena ends. */
typedef struct {
    int64_t borders, slots, temporaries, scratch, prefetched, gradients, mailbox, end;
    int64_t head_scratch;
} bs_arena_layout;

typedef struct {
    int64_t start, bytes; /* of the first slot */
    int count;
} bs_slots;

/* A value that leaves its stage, on one device. */
typedef struct {
    int64_t start; /* within the arena; -1 if it is not there */
    int depth;     /* of its ring, or BS_WHOLE_BATCH */
} bs_border;

enum { BS_WHOLE_BATCH = INT32_MAX };

typedef struct {
    bs_arena_layout arenas[BS_MAX_DEVICES];
    bs_slots *slots;            /* [stages] */
    int64_t *offsets;           /* [values] within a slot, or the temporaries */
    bs_border *borders;         /* [devices, values] */
    int64_t mailbox_slot_bytes; /* see pipeline/step/collectives.c */
    int value_count;
    int head_rows; /* rows in a chunk of the loss, if more than the default; else 0 */
} bs_layout;

/* Fills in a zeroed `layout`; free it even after a failure. Stage s gets kept[s] slots, and ring r
 * gets depths[r] places. The results other than the losses get no place on the device that sets
 * them: they have buffers of their own. A `lean` layout never enlarges the loss's chunks. */
bs_status bs_layout_make(bs_layout *layout, const bs_placed_model *placed, const bs_staged *staged,
                         const bs_batch *batch, const int *kept, const int *depths, bool lean);

static inline int64_t bs_mailbox_bytes(const bs_layout *layout, const bs_placed_model *placed) {
    return 2 * layout->mailbox_slot_bytes * bs_placed_model_ranks(placed);
}

void bs_layout_format(bs_text *text, const bs_layout *layout, const bs_placed_model *placed);

void bs_layout_free(bs_layout *layout);

/* The bytes of an activation for `tokens` tokens. */
int64_t bs_value_bytes(const bs_value *value, int64_t tokens);

/* The bytes of a ring, and where a micro-batch starts in it. Each place can hold the largest
 * micro-batch. If all the batch's rows take no more than that, they lie end to end instead. */
int64_t bs_ring_bytes(const bs_value *value, const bs_batch *batch, int depth);
int64_t bs_ring_offset(const bs_value *value, const bs_batch *batch, int depth, int micro_batch);

/* An op's launch for a micro-batch of this size, in which each operand that is present has its
 * shape, but no real address. */
bs_launch bs_launch_shapes(const bs_op_list *program, const bs_op *op, const bs_micro_batch *size);

#endif
