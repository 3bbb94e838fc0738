/* Expands the fused head into GEMMs and a cross-entropy for each chunk of rows. */
#include "backends/head.h"

#include "base/sizes.h"

/* Rows of logits start on a cache line, whatever the vocabulary's size. */
static int64_t logits_stride(const bs_launch *head) {
    return bs_round_up(head->in[1].rows, 16);
}

static int64_t matrix_bytes(const bs_launch *head, int64_t rows, bs_dtype dtype) {
    return bs_aligned(bs_size_multiply(rows, logits_stride(head) * bs_dtype_bytes(dtype)));
}

static bool has_gradients(const bs_launch *head) {
    return head->out[1].data || head->out[2].data || head->out[3].data || head->out[4].data;
}

/* The columns of the logits, or of their gradient, that the head's addend belongs to. */
static bs_matrix addend_columns(bs_matrix all, const bs_launch *head) {
    return bs_matrix_columns(all, head->settings.first_id, head->in[6].width);
}

/* The logits are float32. Their gradient has x's type, and overwrites them if that is float32
 * too. */
static int64_t logits_bytes(const bs_launch *head, int64_t rows) {
    const bs_dtype dtype = head->in[0].dtype;
    const bool apart = has_gradients(head) && dtype != BS_FLOAT32;
    return bs_size_add(matrix_bytes(head, rows, BS_FLOAT32),
                       apart ? matrix_bytes(head, rows, dtype) : 0);
}

/* Writes the launches for rows [first, first + rows), and returns how many there are. */
static int expand(bs_launch *launches, const bs_launch *head, void *logits_data, int64_t first,
                  int64_t rows) {
    const bs_matrix x = bs_matrix_rows(head->in[0], first, rows), weight = head->in[1];
    const bs_matrix labels = bs_matrix_rows(head->in[3], first, rows);
    const bs_matrix label_weights = bs_matrix_rows(head->in[4], first, rows);
    const bs_matrix targets = bs_matrix_rows(head->in[5], first, rows);
    const bs_matrix losses = bs_matrix_rows(head->out[0], first, rows);
    const bs_matrix dx = bs_matrix_rows(head->out[1], first, rows), d_weight = head->out[2];
    bs_matrix logits = bs_matrix_make(logits_data, rows, weight.rows, BS_FLOAT32);
    logits.stride = logits_stride(head);
    bs_matrix d_logits = has_gradients(head) ? logits : (bs_matrix){0};
    if (d_logits.data && x.dtype != BS_FLOAT32) {
        d_logits.data = (char *)logits_data + matrix_bytes(head, rows, BS_FLOAT32);
        d_logits.dtype = x.dtype;
    }

    int count = 0;
    launches[count++] =
        (bs_launch){.kind = BS_OP_LINEAR, .out = {logits}, .in = {x, weight, head->in[2]}};
    if (head->in[6].data)
        launches[count++] = (bs_launch){
            .kind = BS_OP_DROPOUT_ADD,
            .out = {addend_columns(logits, head)},
            .in = {bs_matrix_rows(head->in[6], first, rows), addend_columns(logits, head)}};
    if (head->settings.cap > 0)
        launches[count++] = (bs_launch){.kind = BS_OP_ACTIVATE, .out = {logits}, .in = {logits}};
    launches[count++] = (bs_launch){.kind = targets.data ? BS_OP_TARGET_LOSS : BS_OP_CROSS_ENTROPY,
                                    .out = {losses, d_logits},
                                    .in = {logits, labels, label_weights, targets}};
    if (dx.data)
        launches[count++] =
            (bs_launch){.kind = BS_OP_LINEAR_BACKWARD_INPUT, .out = {dx}, .in = {d_logits, weight}};
    if (d_weight.data || head->out[3].data)
        launches[count++] = (bs_launch){.kind = BS_OP_LINEAR_BACKWARD_WEIGHT,
                                        .out = {d_weight, head->out[3]},
                                        .in = {d_logits, d_weight.data ? x : (bs_matrix){0}}};
    if (head->out[4].data)
        launches[count++] = (bs_launch){.kind = BS_OP_CONVERT,
                                        .out = {bs_matrix_rows(head->out[4], first, rows)},
                                        .in = {addend_columns(d_logits, head)}};
    for (int i = 0; i < count; i++) {
        launches[i].settings = head->settings;
        launches[i].settings.activation = BS_TANH;
        launches[i].settings.overwrites &= first == 0;
    }
    return count;
}

static int64_t chunk_rows(const bs_backend *backend, const bs_launch *head) {
    return head->settings.chunk_rows ? head->settings.chunk_rows : backend->head_rows;
}

int64_t bs_head_scratch_bytes(const bs_backend *backend, const bs_device_context *context,
                              const bs_launch *head) {
    const int64_t rows = bs_min(head->in[0].rows, chunk_rows(backend, head));
    bs_launch launches[BS_MOST_HEAD_LAUNCHES];
    char somewhere; /* sizes depend on which operands are present, not on where they are */
    int64_t most = 0;
    for (int i = expand(launches, head, &somewhere, 0, rows); i-- > 0;)
        most = bs_max(most, backend->scratch_bytes(context, &launches[i]));
    return bs_size_add(logits_bytes(head, rows), most);
}

bool bs_head_next_chunk(bs_head_chunk *chunk, const bs_backend *backend, const bs_launch *head) {
    /* The chunks are equal, because each reads the whole weight and a short last chunk would be
     * costly. */
    const int64_t tokens = head->in[0].rows, first = chunk->end;
    const int64_t rows = bs_divide_up(tokens, bs_divide_up(tokens, chunk_rows(backend, head)));
    if (first == tokens) return false;
    chunk->end = bs_min(first + rows, tokens);
    chunk->count = expand(chunk->launches, head, head->scratch, first, chunk->end - first);
    for (int i = 0; i < chunk->count; i++)
        chunk->launches[i].scratch = (char *)head->scratch + logits_bytes(head, rows);
    return true;
}
