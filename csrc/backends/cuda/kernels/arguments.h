/* The kernels, and the one struct that each takes by value. Host code and kernels both compile this
 * file, and NVRTC has no standard headers, so it keeps to built-in types. graph/ops.h says what the
 * operands mean; an absent one has a null `data`. */
#ifndef BS_BACKENDS_CUDA_KERNELS_ARGUMENTS_H
#define BS_BACKENDS_CUDA_KERNELS_ARGUMENTS_H

#include "backends/cuda/kernels/search_arguments.h"
#include "base/random.h"

/* Blocks and grids have one dimension. */
enum {
    BS_WARP = 32,
    BS_BLOCK = 256, /* threads in a block, unless the kernel says otherwise */
    BS_BLOCK_WARPS = BS_BLOCK / BS_WARP,
    BS_LARGEST_BLOCK = 1024,
    BS_GROUP = 4, /* neighbouring elements that a thread takes at a time: 16 bytes of float32 */
    BS_WIDE_GROUP = 8, /* or of a 16-bit type */
    BS_TILE = 64,      /* attention works on square tiles of this many queries, keys or columns */
};

/* Of attention on tensor cores. */
enum {
    BS_TENSOR_BLOCK = 128,
    BS_LARGEST_TENSOR_RADIUS = 255, /* for d_bias, whose sums by distance are in shared memory */
    BS_QUERY_TERMS =
        4, /* floats of `query_terms` for each query and head; otherwise there is one */
};

enum {
    BS_SPLIT_KEYS = 256,    /* that a block of the split-key kernel takes */
    BS_MOST_TENSORS = 28,   /* in one launch, whose arguments may take 4096 bytes */
    BS_UPDATE_CHUNK = 8192, /* elements that a block updates, in a launch for many tensors */
};

/* bs_dtype, which kernels cannot include. */
enum { BS_KERNEL_FLOAT32 = 0, BS_KERNEL_FLOAT16 = 2, BS_KERNEL_BFLOAT16 = 3 };

typedef struct {
    void *data;
    long long stride;
    int type;
} bs_rows;

typedef struct {
    float *data;
    long long stride;
} bs_float_rows;

/* The shape that a kernel's operands share. */
typedef struct {
    long long rows, width;
    long long spans; /* in a row; element-wise kernels give a warp to each */
    int span;        /* its columns */
    int aligned;     /* every row of every operand starts on a multiple of 16 bytes */
} bs_extent;

typedef struct {
    const int *data;
    long long stride;
} bs_int_column;

/* What changes from one launch of a CUDA graph to the next. A kernel that is given a pointer to
 * these goes by them, and not by the key or the scale among its arguments. */
typedef struct {
    unsigned long long seed;
    float gradient_scale;
} bs_step_scalars;

typedef struct {
    bs_step_scalars *to;
    bs_step_scalars value;
} bs_step_scalars_arguments;

/* What a dropout's key is made of in a graph. */
typedef struct {
    const bs_step_scalars *step; /* or null */
    int number;
} bs_dropout_site;

/* Dropout over packed tokens. Without dropout the pointers are null. */
typedef struct {
    bs_dropout dropout;
    bs_dropout_site site;
    const int *offsets, *owner;
    int first_sample;
} bs_token_dropout;

typedef struct {
    bs_rows table, tokens; /* y or dy is `tokens` */
    bs_int_column ids, order;
    bs_extent extent; /* of `tokens` */
    float scale;
    int skipped_id; /* the row that gets no gradient, or -1 */
} bs_embed_arguments;

/* A row's mean, in two parts: the rounding of a large mean need not be small beside the spread
 * around it. */
typedef struct {
    float mean, rest;
} bs_row_center;

typedef struct {
    bs_rows out; /* y or dx */
    bs_rows x, dy, addend;
    bs_rows update; /* or absent; forward first sets x = dropout(update) + addend */
    bs_token_dropout mask;
    const float *gain, *bias;
    bs_row_center *row_centers; /* [rows] or null; backward sets it */
    float *row_scales;          /* likewise, to 1 / sqrt(mean of x² + epsilon) */
    bs_extent extent;
    float epsilon;
} bs_norm_arguments;

/* bs_activation, which kernels cannot include. */
enum { BS_KERNEL_RELU, BS_KERNEL_GELU_ERF, BS_KERNEL_GELU_TANH, BS_KERNEL_SILU };

typedef struct {
    bs_rows out; /* y or dx */
    bs_rows d_gate, x, gate, dy;
    bs_token_dropout mask;
    bs_extent extent;
    int activation;
} bs_activate_arguments;

typedef struct {
    bs_rows y, x, addend;
    bs_token_dropout mask;
    bs_extent extent;
} bs_dropout_add_arguments;

typedef struct {
    bs_rows y, x;
    bs_float_rows frequencies;
    bs_int_column positions;
    long long rows, width;
    long long pairs; /* in a head */
    int heads, inverse;
} bs_rotary_arguments;

/* Column sums of (x - row_centers) * row_scales * factor, where all but x may be absent. A block
 * takes one slab of rows, and a lane one column of it, or with `grouped` BS_GROUP of them. */
typedef struct {
    float *partial;    /* [slabs, width] is set to each slab's sums; null if there is one slab, */
    bs_float_rows sum; /* whose sums are added to this, `sum_width` of them to a row */
    bs_rows x, factor;
    const bs_row_center *row_centers;
    const float *row_scales;
    long long rows, width, slab_rows, sum_width;
    int grouped;
} bs_sum_columns_arguments;

typedef struct {
    double *sums;          /* [blocks] is set to each block's share of the sum */
    const float *x;        /* [count] to be squared; or null, */
    const double *squares; /* and [count] shares from an earlier launch, for one block */
    long long count;
    int aligned; /* as in bs_extent */
} bs_sum_squares_arguments;

/* Unless its rows matter, a parameter is one long row. */
typedef struct {
    float *weight, *mean, *squares;
    const float *gradient;
    bs_rows copy;
    bs_extent extent;
    float gradient_scale, beta1, one_minus_beta1, beta2, one_minus_beta2, one_minus_dampening;
    float decay, weight_decay, step_size, square_correction, epsilon;
    int nesterov;
} bs_update;

/* In a launch for many tensors, tensor i has the blocks from ends[i - 1] up to ends[i]. */
typedef struct {
    bs_update tensors[BS_MOST_TENSORS];
    int ends[BS_MOST_TENSORS];
} bs_many_updates;

typedef struct {
    bs_sum_squares_arguments tensors[BS_MOST_TENSORS];
    int ends[BS_MOST_TENSORS];
} bs_many_sums;

/* A sum, as the shares that the blocks of one launch have left. */
typedef struct {
    double *sums;
    int count;
} bs_shares;

/* A slab is some rows, and a strip BS_BLOCK columns. What only factors need is null without. */
typedef struct {
    bs_update update;
    float *row_partial, *column_partial; /* [strips, rows] and [slabs, width]: sums of g² */
    float *row_scales, *column_scales;   /* 1 / sqrt(R) and 1 / sqrt(C) */
    bs_shares row_factors, u_squares;    /* Σ R and Σ u² */
    bs_shares weight_squares;            /* null unless the rate depends on it */
    long long strips, slabs, slab_rows;
    float least_scale, clip_threshold;
} bs_adafactor_arguments;

/* A block, of any whole number of warps, takes a row at a time. */
typedef struct {
    bs_rows d_logits;
    bs_float_rows losses, logits, weights;
    bs_int_column labels;
    bs_extent extent;
    const bs_step_scalars *step; /* or null */
    float label_smoothing, z_loss, gradient_scale;
} bs_cross_entropy_arguments;

/* The grid is [sequences, heads / block_heads, tiles]: a block takes one tile of queries or of
 * keys. */
typedef struct {
    bs_rows q, k, v, y, dq, dk, dv, dy;
    bs_float_rows bias, log_sum;
    bs_int_column buckets;
    float *query_terms;    /* what the queries' backward kernel leaves for the keys' */
    float *bucket_partial; /* [sequences, tiles, bucket_count, heads] or null; shares of d_bias */
    const int *query_offsets, *key_offsets, *first_visible, *visible;
    bs_dropout dropout;
    bs_dropout_site site;
    int first_sample, heads, head_size, tiles, bucket_count, radius, causal, blind_sees_all;
    int group_heads; /* query heads that share a head of keys and values */
    int block_heads; /* query heads that a block takes in turn: one, or a group */
    float scale;
} bs_attention_arguments;

/* The grid is [sequences, heads]; or for the split-key kernel, [sequences, heads, splits]. */
typedef struct {
    bs_rows y, q, cache;
    bs_float_rows bias;
    bs_int_column places, buckets;
    float *scores; /* scratch: one for each key and head */
    /* Scratch, for each split and head: its mixed values, its largest score, and its weights' sum.
     */
    float *parts;
    int splits; /* of the longest sequence */
    const int *key_offsets, *visible;
    long long values;                    /* the column of the cache at which v starts */
    int heads, head_size, group, radius; /* `group` query heads share a head of keys */
    int aligned; /* so are q and the cache, and a head is whole wide groups */
    float scale;
} bs_cached_attention_arguments;

/* X(name, arguments): the kernel is bs_<name>. The number in an attention kernel's name is the
 * largest head size that it takes. */
#define BS_KERNELS(X)                                                                              \
    X(embed, bs_embed_arguments)                                                                   \
    X(embed_backward, bs_embed_arguments)                                                          \
    X(rms_norm, bs_norm_arguments)                                                                 \
    X(rms_norm_backward, bs_norm_arguments)                                                        \
    X(layer_norm, bs_norm_arguments)                                                               \
    X(layer_norm_backward, bs_norm_arguments)                                                      \
    X(activate, bs_activate_arguments)                                                             \
    X(activate_backward, bs_activate_arguments)                                                    \
    X(dropout_add, bs_dropout_add_arguments)                                                       \
    X(set_step_scalars, bs_step_scalars_arguments)                                                 \
    X(rotary, bs_rotary_arguments)                                                                 \
    X(cache_write, bs_embed_arguments)                                                             \
    X(cached_attention, bs_cached_attention_arguments)                                             \
    X(split_attention, bs_cached_attention_arguments)                                              \
    X(split_attention_merge, bs_cached_attention_arguments)                                        \
    X(search_feed, bs_feed_arguments)                                                              \
    X(search_measure, bs_search_arguments)                                                         \
    X(search_score, bs_search_arguments)                                                           \
    X(search_greedy, bs_search_arguments)                                                          \
    X(search_sample, bs_search_arguments)                                                          \
    X(search_beams, bs_search_arguments)                                                           \
    X(sum_columns, bs_sum_columns_arguments)                                                       \
    X(sum_squares, bs_sum_squares_arguments)                                                       \
    X(adamw, bs_update)                                                                            \
    X(sgd, bs_update)                                                                              \
    X(many_sum_squares, bs_many_sums)                                                              \
    X(many_adamw, bs_many_updates)                                                                 \
    X(many_sgd, bs_many_updates)                                                                   \
    X(adafactor_sums, bs_adafactor_arguments)                                                      \
    X(adafactor_factors, bs_adafactor_arguments)                                                   \
    X(adafactor_measure, bs_adafactor_arguments)                                                   \
    X(adafactor_apply, bs_adafactor_arguments)                                                     \
    X(cross_entropy, bs_cross_entropy_arguments)                                                   \
    X(attention_64, bs_attention_arguments)                                                        \
    X(attention_128, bs_attention_arguments)                                                       \
    X(attention_256, bs_attention_arguments)                                                       \
    X(attention_backward_queries_64, bs_attention_arguments)                                       \
    X(attention_backward_queries_256, bs_attention_arguments)                                      \
    X(attention_backward_keys_64, bs_attention_arguments)                                          \
    X(attention_backward_keys_256, bs_attention_arguments)                                         \
    X(tensor_attention_64, bs_attention_arguments)                                                 \
    X(tensor_attention_128, bs_attention_arguments)                                                \
    X(tensor_attention_backward_queries_64, bs_attention_arguments)                                \
    X(tensor_attention_backward_queries_128, bs_attention_arguments)                               \
    X(tensor_attention_backward_keys_64, bs_attention_arguments)                                   \
    X(tensor_attention_backward_keys_128, bs_attention_arguments)

#endif
