/* The ops: what each computes, and the launch that asks a back end for one.
 *
 * This file is the contract between the graph and every back end. Operands are float32 matrices
 * unless marked; T is the number of packed tokens. `x?` may be absent. "=" sets an output and "+="
 * adds to it. Every reduction has a fixed order, so a launch always gives the same bits.
 *
 * An operand marked ~ may be float16 or bfloat16 instead, on every back end. An operand marked ^
 * may have those types on a back end that `computes_in_16_bits`. A launch has at most one of the
 * two types, and unless an op says otherwise its operands choose freely between that and float32.
 * Arithmetic and sums are in float32. A store rounds to nearest, ties to even, and overflows to
 * infinity: nothing clamps, and NaN stays NaN, because loss scaling relies on seeing them.
 *
 * An operand marked * is as one marked ~, but may also be quantized (base/quantized_rows.h). It
 * then stands for its decoded values, and has whole rows with no gaps between them. */
#ifndef BS_GRAPH_OPS_H
#define BS_GRAPH_OPS_H

#include <stdbool.h>
#include <stdint.h>

#include "base/dtype.h"

typedef enum {
    /* out: y^ [T, W] = scale * embedding[ids]
     * in:  embedding* [V, W], whose first row is that of `first_id`; ids [T, 1] int32
     * An id that has no row gives zeros. With `adds`, the embedding is float32, and y +=. */
    BS_OP_EMBED,
    /* out: d_embedding [V, W], whose rows ids[t] += scale * dy[t], in order of t; but with
     *      `skips_padding`, not for the id `padding_id`. Its first row is that of `first_id`, and
     *      ids that have no row are skipped
     * in:  dy^ [T, W], ids [T, 1] int32, order [T, 1] int32 (0..T-1, sorted by id and then by t) */
    BS_OP_EMBED_BACKWARD,

    /* The three GEMMs. The first input decides the type: a weight of another type is converted to
     * it, though a quantized one may keep more precision, and y and dx have that type or float32.
     * With `reduced_precision`, a back end may round float32 factors to float16's 11 bits of
     * precision, keeping their range (TF32); an element below 2^-28 of its row's largest may keep
     * fewer.
     *
     * out: y^ [T, N] = scale * x weightᵀ + bias; or with `adds`, which takes no bias, +=
     * in:  x^ [T, K], weight* [N, K], bias? [1, N] */
    BS_OP_LINEAR,
    /* out: dx^ [T, K] = scale * dy weight; or with `adds`, a float32 dx +=
     * in:  dy^ [T, N], weight* [N, K] */
    BS_OP_LINEAR_BACKWARD_INPUT,
    /* out: d_weight? [N, K] += scale * dyᵀ x, or = if it `overwrites`, whatever it held;
     *      d_bias? [1, N] += column sums of dy
     * in:  dy^ [T, N], x? [T, K] of dy's type (there if d_weight is) */
    BS_OP_LINEAR_BACKWARD_WEIGHT,

    /* The three GEMMs for a mixture of E experts, whose weights are stacked. Expert e has rows
     * [e * N, (e + 1) * N) of the weight, and takes rows [offsets[e], offsets[e + 1]) of x, y and
     * their gradients. The offsets rise from 0 to R, and an expert may have no rows. Types and
     * `overwrites` are as above.
     *
     * out: y^ [R, N] = scale * x weightᵀ, or +=
     * in:  x^ [R, K], weight* [E*N, K], offsets [E + 1, 1] int32 */
    BS_OP_GROUPED_LINEAR,
    /* out: dx^ [R, K] = scale * dy weight        in: dy^ [R, N], weight* [E*N, K], offsets */
    BS_OP_GROUPED_LINEAR_BACKWARD_INPUT,
    /* out: d_weight [E*N, K] += scale * dyᵀ x, or =
     * in:  dy^ [R, N], x [R, K] of dy's type, offsets */
    BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT,

    /* Sends each token to the k experts with its highest logits, the best first, and the lower
     * index first among equals. Whatever the logits hold, the k are different experts. The T*k
     * pairs of token and expert are sorted by expert and then by token, which gives each a row.
     *
     * out: gates [T, k] = softmax(logits) at those experts, over their sum if it `normalizes`;
     *      rows [T, k] int32 = each pair's row; tokens [T*k, 1] int32 = each row's token;
     *      offsets [E + 1, 1] int32 = each expert's first row
     * in:  logits [T, E], with k <= E <= BS_MAX_EXPERTS and k <= BS_MAX_ACTIVE_EXPERTS */
    BS_OP_ROUTE,
    /* With `balance`, each visible token also adds Σ_e balance[e] * softmax(logits)[e] to the loss.
     * out: d_logits [T, E] =        in: d_gates [T, k], logits [T, E], balance? [E, 1] */
    BS_OP_ROUTE_BACKWARD,
    /* Sums what ROUTE would do with the counted tokens, given `active_experts` as k. Row r of the
     * outputs covers the r-th run of ceil(T / R) tokens.
     * out: choices [R, E] = how many of them go to each expert; probabilities [R, E] = Σ softmax
     * in:  logits [T, E], counted [T, 1] int32 */
    BS_OP_EXPERT_LOAD,

    /* out: y^ [T, W] = Σ_j gates[t, j] * x[rows[t, j]], in order of j; a negative row adds nothing
     * in:  x^ [R, W], rows [T, k] int32 below R, gates? [T, k], inverse?
     * `inverse` lists the rows of y that read each row of x. A back end ignores it: without gates,
     * the gradient is this op with the two lists exchanged. */
    BS_OP_GATHER,
    /* The gradient of a GATHER with gates, in which `rows` names each row of x once.
     * out: dx^ [R, W] =, d_gates [T, k] =        in: dy^ [T, W], x^ [R, W], rows, gates */
    BS_OP_GATHER_BACKWARD,

    /* RMS norm; or layer norm, if `centered` first takes each row's mean off x. In all the norms,
     * `weight` stands for `weight_offset` plus the operand.
     * With a `sum` it starts with DROPOUT_ADD, and the sum as stored then stands for x.
     * out: y^ [T, W] = weight * x / sqrt(row mean of x² + epsilon) + bias, sum?^ [T, W] =
     * in:  x^ [T, W], weight [1, W], bias? [1, W], addend?^ [T, W] */
    BS_OP_NORM,
    /* out: dx^ [T, W] = the gradient + addend, d_weight? [1, W] +=, d_bias? [1, W] +=
     * in:  dy^ [T, W], x^ [T, W], weight [1, W], addend?^ [T, W] */
    BS_OP_NORM_BACKWARD,

    /* An RMS norm over each head of queries and keys. A row starts with `heads` heads of Dq
     * elements, then has `key_heads` heads of Dk, and the other columns are copied. A head may be
     * as wide as a whole row of NORM. out: y^ [T, W] =        in: x^ [T, W], q_weight [1, Dq],
     * k_weight [1, Dk] */
    BS_OP_QK_NORM,
    /* out: dx^ [T, W] =, d_q_weight? [1, Dq] +=, d_k_weight? [1, Dk] +=
     * in:  dy^ [T, W], x^ [T, W], q_weight, k_weight */
    BS_OP_QK_NORM_BACKWARD,

    /* out: y^ [T, W] = dropout(activation(x) * gate); it may be the same memory as x
     * in:  x^ [T, W], gate? [T, W] of x's type */
    BS_OP_ACTIVATE,
    /* out: dx [T, W] =, d_gate? [T, W] = (there if the gate is), of x's type
     * in:  dy^, x^, gate? */
    BS_OP_ACTIVATE_BACKWARD,

    /* out: y^ [T, W] = dropout(x) + addend        in: x^ [T, W], addend?^ [T, W]
     * y may be the same memory as an input of its type. Without dropout it needs no sequences. */
    BS_OP_DROPOUT_ADD,

    /* out: y~ [T, W] = x        in: x* [T, W] */
    BS_OP_CONVERT,

    /* out: y^ [T, W] = scale * x; but 0 for a token that is not visible, if it `zeroes_masked`
     * in:  x^ [T, W] */
    BS_OP_SCALE,

    /* Reads each row as [heads, P, head_size], and writes it as [P, heads, head_size]. That parts
     * Q, K and V that a checkpoint groups by head. With P for `heads`, it is its own gradient.
     * out: y^ [T, W] =        in: x^ [T, W] */
    BS_OP_REGROUP,

    /* Rotates the first 2F of `head_size` elements in each of a row's first `heads` heads, and
     * copies the other columns. Elements i and i + F of a head, (a, b), become
     * scale * (a cos - b sin, b cos + a sin) at the angle positions[t] * frequencies[i], a float32
     * product. `inverse` negates the angle, which gives the gradient.
     * out: y^ [T, W] =        in: x^ [T, W], positions [T, 1] int32, frequencies [F, 1] */
    BS_OP_ROTARY,

    /* Attention of each sequence of `queries` (T tokens) to the same sequence of `keys` (S tokens),
     * with H heads of D elements. There are G heads of keys and values, where G divides H, and
     * query head h uses head h / (H / G). Memory is linear in length.
     *
     *   score(i, j) = scale * q[i]·k[j] + bias[buckets[clamp(j - i, -R, R) + R], head]
     *   y[i]        = Σ_j dropout(softmax_j(score)) v[j]
     *
     * A `cap` c turns each score into c * tanh(score / c). A `window` w, which needs `causal`,
     * hides the keys with j <= i - w, and they cost no time. Each is off if it is 0, and neither
     * comes with a bias or `masked_row_sees_all`.
     *
     * i and j count from the sequence's start. The softmax is over the visible keys, and with
     * `causal` only those with j <= i. A query with no such key is a fully masked row, and follows
     * transformers' sdpa: its y and log_sum are 0, and it passes on no gradient. But with
     * `masked_row_sees_all`, as for T5, it weighs all the keys of its sequence equally (score 0),
     * future ones too, and passes gradients to q, k and v as if its scores were real, but none to
     * the bias. A sequence with queries has at least one key; a sequence with neither is allowed.
     *
     * q, k, v, y and their gradients all have one type. If that type has 16 bits, the softmax's
     * weights and their gradients may be rounded to it before they are multiplied; scores never
     * are.
     *
     * out: y [T, H*D] =, log_sum [T, H] = log Σ_j exp(score)
     * in:  q^ [T, H*D], k [S, G*D], v [S, G*D], bias? [B, H], buckets? [2R + 1, 1] int32 in [0, B)
     */
    BS_OP_ATTENTION,
    /* out: dq [T, H*D] =, dk [S, G*D] =, dv [S, G*D] =, d_bias? [B, H] +=
     * in:  q, k, v, bias?, buckets?, y, log_sum, dy [T, H*D] */
    BS_OP_ATTENTION_BACKWARD,

    /* out: cache [R, W] of x's type, whose rows places[t] = x[t]
     * in:  x^ [T, W], places [T, 1] int32, all different; a negative one stores nothing */
    BS_OP_CACHE_WRITE,
    /* ATTENTION for one query in each sequence, which stands at the last of its keys and sees at
     * least one. A key's row of the cache holds its k and then its v. There is no dropout,
     * and no window: the caller lists only the keys inside it.
     * The keys may be fewer than S and than `longest`, so that a launch can serve as they grow.
     * out: y [T, H*D] =, of the type that q and the cache share
     * in:  q^ [T, H*D], cache [R, 2*G*D], places [S, 1] int32 (each key's row), bias?, buckets? */
    BS_OP_CACHED_ATTENTION,
    /* ATTENTION for a chunk of each sequence, whose earlier keys and values are in a cache. Key s
     * is row places[s] of the cache. But with `causal`, the queries stand at the last of their
     * sequence's keys, so that i counts from its first key; those last keys are the chunk's own
     * rows of k and v, and their places are not read. There is no dropout, and without `causal`
     * there is no k, v or bias. A masked key's row is read, and must be finite.
     * out: y [T, H*D] =, of the type that q, k, v and the cache share
     * in:  q^ [T, H*D], k? [T, G*D], v? [T, G*D], bias?, buckets?, cache [R, 2*G*D],
     *      places [S, 1] int32 */
    BS_OP_CHUNK_ATTENTION,

    /* With L = log Σ exp(logits[t]) and e = label_smoothing, a label in [0, V) costs
     *   weights[t] * (L - (1 - e) * logits[t, label] - e * mean(logits[t]) + z_loss * L²).
     * A negative label costs 0 and has a zero gradient, whatever its logits hold. Logits of -inf
     * are allowed when e is 0. With a `cap` c, the logits are BS_TANH's output, and the gradient is
     * for its input: each element is also multiplied by 1 - (logit / c)².
     *
     * out: losses [T, 1] =, d_logits?^ [T, V] = gradient_scale * the gradient; may be `logits`
     * in:  logits [T, V], labels [T, 1] int32, weights? [T, 1] */
    BS_OP_CROSS_ENTROPY,
    /* Like CROSS_ENTROPY, but each logit z has a target y. A row whose label is not negative costs
     * weights[t] times the mean of (z - y)²; or if `binary`, of log(1 + exp(z)) - y * z.
     * out: losses [T, 1] =, d_logits?^ [T, V] = gradient_scale * the gradient; may be `logits`
     * in:  logits [T, V], labels [T, 1] int32, weights? [T, 1], targets [T, V] */
    BS_OP_TARGET_LOSS,
    /* LINEAR, BS_TANH if there is a `cap`, CROSS_ENTROPY or with targets TARGET_LOSS, and their
     * gradients, a chunk of rows at a time. No back end sees it: backends/head.c issues it as those
     * ops. `overwrites` is as for LINEAR_BACKWARD_WEIGHT. The addend joins LINEAR's output, in the
     * columns from `first_id` on.
     * out: losses [T, 1] =, dx? [T, K] = of x's type, d_weight? [V, K] +=, d_bias? [1, V] +=,
     *      d_addend? [T, N] =
     * in:  x^ [T, K], weight* [V, K], bias? [1, V], labels [T, 1] int32, weights? [T, 1],
     *      targets? [T, V], addend? [T, N] */
    BS_OP_HEAD_LOSS,

    /* out: sum [1, 1] float64 = Σ x², finite if x is        in: x [N, W] with no gaps */
    BS_OP_SUM_SQUARES,

    /* The updates. Each has the same operands, all with no gaps, and g = gradient_scale * gradient.
     * out: weight [N, W], mean? [N, W], squares?, all updated; copy?~ [N, W] = the new weight
     * in:  gradient [N, W] */

    /* mean    += (1 - beta1) * (g - mean)
     * squares  = beta2 * squares + (1 - beta2) * g², [N, W]
     * weight  *= decay
     * weight  -= step_size * mean / (sqrt(squares) * square_correction + epsilon) */
    BS_OP_ADAMW,
    /* SGD has no squares. Without a mean, the two middle lines are left out.
     *   g      += weight_decay * weight
     *   mean    = beta1 * mean + (1 - dampening) * g
     *   g       = mean; or with `nesterov`, g + beta1 * mean
     *   weight -= step_size * g */
    BS_OP_SGD,
    /* With S = g² + epsilon, and average(a, b) = beta2 * a + (1 - beta2) * b:
     *   squares = average(squares, S), [N, W], and u = g / sqrt(squares)
     *
     * But if `factored`, squares is [1, N + W]: R, the averages of S's row means, and then C,
     * the averages of its column means. Their product would underflow, so u takes two steps:
     *   u = g / sqrt(R[i] / mean(R)) / sqrt(C[j])
     *
     * The weight may be a stack of M `matrices` with N / M rows each. Each matrix then has its own
     * C and mean(R), and squares is [1, N + M*W].
     *
     * Then, with RMS the root mean square over the whole weight:
     *   rate   = step_size, times max(least_scale, RMS(weight)) if `scales_by_weight`
     *   u     *= rate / max(1, RMS(u) / clip_threshold)
     *   mean   = beta1 * mean + (1 - beta1) * u, and then u = mean; if there is a mean
     *   weight = weight - weight_decay * rate * weight - u */
    BS_OP_ADAFACTOR,

    /* The collectives of a tensor-parallel group, whose ranks all run the same ops. No back end
     * sees them: pipeline/step/collectives.c issues them as other ops. x has no gaps.
     *
     * out: y [T, W] = Σ of the ranks' x, in order of rank        in: x [T, W] */
    BS_OP_ALL_REDUCE,
    /* out: y [T, N] = the first N columns of the ranks' x, side by side        in: x [T, W] */
    BS_OP_ALL_GATHER,

    /* A back end sees these two only in `run_lists`.
     *
     * out: y [T, W] = x, in the memory of `to_rank`        in: x [T, W], in that of `from_rank`
     * Neither has gaps. A rank copies to a peer, or to or from BS_HOST_RANK. */
    BS_OP_COPY,
    /* Each rank's later ops wait for every rank's earlier ops. */
    BS_OP_BARRIER,

    BS_OP_COUNT
} bs_op_kind;

static inline bool bs_op_is_collective(bs_op_kind kind) {
    return kind == BS_OP_ALL_REDUCE || kind == BS_OP_ALL_GATHER;
}

static inline bool bs_op_links_ranks(bs_op_kind kind) {
    return kind == BS_OP_COPY || kind == BS_OP_BARRIER;
}

enum { BS_HOST_RANK = -1 }; /* as an end of a COPY: staging memory */

enum { BS_MAX_OUTPUTS = 5, BS_MAX_INPUTS = 8, BS_MAX_OPERANDS = BS_MAX_OUTPUTS + BS_MAX_INPUTS };

enum { BS_MAX_EXPERTS = 1024, BS_MAX_ACTIVE_EXPERTS = 32 };

typedef enum {
    BS_RELU,
    BS_GELU_ERF,
    BS_GELU_TANH,
    BS_SILU,
    BS_TANH, /* cap * tanh(x / cap) */
    BS_ACTIVATION_COUNT
} bs_activation;

/* The scalars of an op. Each op reads the fields that its formula names. */
typedef struct {
    double scale, epsilon, cap, weight_offset;
    bs_activation activation;
    int heads, key_heads, head_size, window;
    bool causal, masked_row_sees_all, centered, inverse, skips_padding;
    bool zeroes_masked, normalizes, binary;
    bool adds, overwrites, reduced_precision;
    int padding_id, first_id, active_experts;
    int to_rank, from_rank;
    int chunk_rows; /* of HEAD_LOSS, at most; 0 leaves it to the back end */

    double dropout; /* the rate; see base/random.h for the mask */
    int site;
    uint64_t seed;

    double label_smoothing, z_loss, gradient_scale;
    double beta1, beta2, decay, step_size, square_correction;
    double weight_decay, dampening, least_scale, clip_threshold;
    bool nesterov, factored, scales_by_weight;
    int matrices; /* of ADAFACTOR; 0 stands for 1 */
} bs_op_settings;

/* Rows in device memory. `data` is aligned to the element only, and NULL for an absent operand. */
typedef struct {
    void *data;
    int64_t rows, width;
    int64_t stride; /* elements from one row to the next; at least `width` */
    bs_dtype dtype;
    /* A quantized row cannot be entered in its middle. So `data` is always the start of a row that
     * is `stride` wide, and a back end's own tiles of it start at this column. It is 0 in a launch.
     */
    int32_t first_column;
} bs_matrix;

/* How T packed tokens fall into sequences. The pointers are to device memory. */
typedef struct {
    int32_t count;                /* sequences; some may be empty */
    int32_t longest;              /* tokens in the longest of them */
    int32_t first_sample;         /* the row of the whole batch that sequence 0 is */
    const int32_t *offsets;       /* [count + 1] where each starts, from 0 to T */
    const int32_t *first_visible; /* [count] index of its first visible token, else its length */
    const int32_t *owner;         /* [T] the sequence that each token belongs to */
    const int32_t *visible;       /* [T] 1 if the token may be attended to, else 0 */
} bs_sequences;

/* One op with its operands resolved. Every operand that is present has a row and a column. */
typedef struct {
    bs_op_kind kind;
    bs_op_settings settings;
    bs_matrix out[BS_MAX_OUTPUTS], in[BS_MAX_INPUTS]; /* in the order listed above */
    bs_sequences queries; /* the op's own tokens; read by any op with dropout or visibility */
    bs_sequences keys;    /* attention only */
    void *scratch;        /* the bytes that the back end asked for; aligned, uninitialized */
} bs_launch;

/* Outputs, then inputs, for code that treats them alike. */
static inline bs_matrix *bs_launch_operand(bs_launch *launch, int index) {
    return index < BS_MAX_OUTPUTS ? &launch->out[index] : &launch->in[index - BS_MAX_OUTPUTS];
}

/* The op's name in lower case, such as "linear_backward_input". */
const char *bs_op_name(bs_op_kind kind);

/* A matrix with no gaps between its rows. */
static inline bs_matrix bs_matrix_make(void *data, int64_t rows, int64_t width, bs_dtype dtype) {
    return (bs_matrix){.data = data, .rows = rows, .width = width, .stride = width, .dtype = dtype};
}

/* The bytes of a matrix with no gaps between its rows. */
static inline int64_t bs_matrix_bytes(bs_matrix matrix) {
    return matrix.rows * bs_row_bytes(matrix.dtype, matrix.width);
}

/* Rows [first, first + count) of a matrix. An absent matrix stays absent. */
bs_matrix bs_matrix_rows(bs_matrix matrix, int64_t first, int64_t count);

/* The same for columns. */
bs_matrix bs_matrix_columns(bs_matrix matrix, int64_t first, int64_t count);

#endif
