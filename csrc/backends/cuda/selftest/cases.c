/* The self-test case of each fast path. A case runs every kernel of its path, at the smallest size
 * that crosses a boundary between two of the kernel's blocks. */
#include "backends/cuda/selftest/selftest.h"

enum { MOST_TOKENS = BS_FEWEST_SPLIT_KEYS + 64, BUCKETS = 5 };

static bs_matrix random_matrix(bs_selftest *selftest, int64_t rows, int64_t width, bs_dtype dtype) {
    return bs_selftest_random(selftest, rows, width, dtype, -1);
}

static bs_matrix blank_like(bs_selftest *selftest, bs_matrix matrix) {
    return bs_selftest_blank(selftest, matrix.rows, matrix.width, matrix.dtype);
}

/* One sequence of `longest` tokens, one of which is masked, followed by a sequence of `other`
 * tokens unless that is 0. */
static bs_sequences make_sequences(bs_selftest *selftest, int longest, int other) {
    const int tokens = longest + other;
    int32_t owner[MOST_TOKENS], visible[MOST_TOKENS];
    for (int i = 0; i < MOST_TOKENS; i++) {
        owner[i] = i >= longest;
        visible[i] = i != 2;
    }
    return (bs_sequences){.count = other ? 2 : 1,
                          .longest = longest,
                          .offsets =
                              bs_selftest_column(selftest, (int32_t[]){0, longest, tokens}, 3).data,
                          .first_visible = bs_selftest_column(selftest, (int32_t[]){0, 0}, 2).data,
                          .owner = bs_selftest_column(selftest, owner, tokens).data,
                          .visible = bs_selftest_column(selftest, visible, tokens).data};
}

static bs_matrix make_buckets(bs_selftest *selftest) {
    static const int32_t buckets[] = {0, 1, 1, 2, 3, 3, 4};
    return bs_selftest_column(selftest, buckets, BS_COUNT_OF(buckets));
}

static bs_matrix make_places(bs_selftest *selftest, int count, int rows) {
    int32_t places[MOST_TOKENS];
    for (int i = 0; i < count; i++) places[i] = (int32_t)(bs_random_fold(0, i) % rows);
    return bs_selftest_column(selftest, places, count);
}

/* Puts earlier keys before the first sequence of a launch of ATTENTION. */
static bs_launch as_chunk(bs_selftest *selftest, bs_launch launch, int other) {
    enum { PAST = 45, ROWS = 41 };
    const int longest = PAST + launch.queries.longest;
    launch.kind = BS_OP_CHUNK_ATTENTION;
    launch.out[1] = (bs_matrix){0};
    launch.in[5] = random_matrix(selftest, ROWS, 2 * launch.in[1].width, launch.in[1].dtype);
    launch.in[6] = make_places(selftest, longest + other, ROWS);
    launch.keys = make_sequences(selftest, longest, other);
    return launch;
}

/* Two query heads share one key/value head. When the backward pass is tested, both runs use the
 * same forward kernel. The window's edge crosses several steps of a sweep, and the scores fall on
 * both sides of the point where the cap's tanh changes its formula. */
void bs_attention_selftest(bs_selftest *selftest) {
    enum { HEADS = 2, OTHER = 5 };
    const bs_variant variant = selftest->module.variant;
    const bs_dtype dtype = (bs_dtype)variant.type;
    const int64_t tokens = variant.tile + 3 + OTHER, size = variant.head_size;
    const bs_sequences sequences = make_sequences(selftest, variant.tile + 3, OTHER);
    const bs_matrix q = random_matrix(selftest, tokens, HEADS * size, dtype);
    const bs_matrix k = random_matrix(selftest, tokens, size, dtype);
    const bs_matrix v = random_matrix(selftest, tokens, size, dtype);
    const bs_matrix y = blank_like(selftest, q);
    const bs_matrix log_sum = bs_selftest_blank(selftest, tokens, HEADS, BS_FLOAT32);
    bs_launch launch = {.kind = BS_OP_ATTENTION,
                        .settings = {.scale = 0.25,
                                     .cap = variant.capped ? 2 : 0,
                                     .heads = HEADS,
                                     .window = variant.windowed ? 21 : 0,
                                     .causal = true,
                                     .dropout = variant.dropout / 4.0},
                        .out = {y, log_sum},
                        .in = {q, k, v},
                        .queries = sequences,
                        .keys = sequences};
    if (variant.biased) {
        launch.in[3] = random_matrix(selftest, BUCKETS, HEADS, BS_FLOAT32);
        launch.in[4] = make_buckets(selftest);
    }
    selftest->tolerance = 0.03; /* tensor cores take the softmax's weights in as few as 8 bits */
    bs_selftest_add(selftest, variant.chunked ? as_chunk(selftest, launch, OTHER) : launch);
    if (selftest->module.source == BS_SOURCE_tensor_attention) return;

    launch.kind = BS_OP_ATTENTION_BACKWARD;
    for (int i = 0; i < 3; i++) launch.out[i] = blank_like(selftest, launch.in[i]);
    if (variant.biased) launch.out[3] = random_matrix(selftest, BUCKETS, HEADS, BS_FLOAT32);
    launch.in[5] = y;
    launch.in[6] = log_sum;
    launch.in[7] = random_matrix(selftest, tokens, q.width, dtype);
    bs_selftest_add(selftest, launch);
}

void bs_decoding_selftest(bs_selftest *selftest) {
    enum { LONGEST = BS_FEWEST_SPLIT_KEYS + 30, OTHER = 5, HEADS = 2, HEAD_SIZE = 16, ROWS = 41 };
    const bs_matrix q = random_matrix(selftest, 2, (int64_t)HEADS * HEAD_SIZE, BS_FLOAT16);
    selftest->tolerance = 1e-4;
    bs_launch launch = {.kind = BS_OP_CACHED_ATTENTION,
                        .settings = {.scale = 1, .heads = HEADS},
                        .out = {blank_like(selftest, q)},
                        .in = {q, random_matrix(selftest, ROWS, 2 * q.width, q.dtype),
                               make_places(selftest, LONGEST + OTHER, ROWS),
                               random_matrix(selftest, BUCKETS, HEADS, BS_FLOAT32),
                               make_buckets(selftest)},
                        .keys = make_sequences(selftest, LONGEST, OTHER)};
    bs_selftest_add(selftest, launch);

    launch.settings.cap = 2;
    launch.out[0] = blank_like(selftest, q);
    launch.in[3] = launch.in[4] = (bs_matrix){0};
    bs_selftest_add(selftest, launch);
}

static void add_gemms(bs_selftest *selftest, bs_dtype dtype) {
    enum { TOKENS = 24, INPUTS = 32, OUTPUTS = 40 };
    const bs_matrix x = random_matrix(selftest, TOKENS, INPUTS, dtype);
    const bs_matrix weight = random_matrix(selftest, OUTPUTS, INPUTS, dtype);
    const bs_matrix bias = random_matrix(selftest, 1, OUTPUTS, BS_FLOAT32);
    const bs_matrix dy = random_matrix(selftest, TOKENS, OUTPUTS, dtype);
    const bs_launch launches[] = {
        {.kind = BS_OP_LINEAR, .out = {blank_like(selftest, dy)}, .in = {x, weight, bias}},
        {.kind = BS_OP_LINEAR_BACKWARD_INPUT, .out = {blank_like(selftest, x)}, .in = {dy, weight}},
        {.kind = BS_OP_LINEAR_BACKWARD_WEIGHT,
         .out = {random_matrix(selftest, OUTPUTS, INPUTS, BS_FLOAT32)},
         .in = {dy, x}},
        {.kind = BS_OP_LINEAR,
         .out = {bs_selftest_blank(selftest, TOKENS, OUTPUTS, BS_FLOAT32)},
         .in = {x, weight, bias}},
        {.kind = BS_OP_LINEAR_BACKWARD_INPUT,
         .settings = {.adds = true},
         .out = {random_matrix(selftest, TOKENS, INPUTS, BS_FLOAT32)},
         .in = {dy, weight}},
    };
    for (int i = 0; i < BS_COUNT_OF(launches); i++) {
        bs_launch launch = launches[i];
        launch.settings.scale = 0.5;
        bs_selftest_add(selftest, launch);
    }
}

/* In float16, because older GPUs have no GEMMs in bfloat16. */
void bs_gemm_selftest(bs_selftest *selftest) {
    selftest->tolerance = 2e-3; /* where TF32 is allowed, only one of the two paths may choose it */
    add_gemms(selftest, BS_FLOAT32);
    add_gemms(selftest, BS_FLOAT16);
}

void bs_updates_selftest(bs_selftest *selftest) {
    static const int64_t sizes[] = {7, BS_UPDATE_CHUNK + 9, 64};
    bs_launch updates[BS_COUNT_OF(sizes)];
    selftest->tolerance = 1e-5;
    for (int i = 0; i < BS_COUNT_OF(sizes); i++) {
        updates[i] = (bs_launch){.kind = BS_OP_ADAMW,
                                 .settings = {.gradient_scale = 0.5,
                                              .beta1 = 0.9,
                                              .beta2 = 0.99,
                                              .epsilon = 1e-3,
                                              .decay = 0.9,
                                              .weight_decay = 0.1,
                                              .square_correction = 2,
                                              .step_size = 0.1 * (i + 1)},
                                 .out = {random_matrix(selftest, 1, sizes[i], BS_FLOAT32),
                                         random_matrix(selftest, 1, sizes[i], BS_FLOAT32),
                                         bs_selftest_random(selftest, 1, sizes[i], BS_FLOAT32, 0),
                                         bs_selftest_blank(selftest, 1, sizes[i], BS_BFLOAT16)},
                                 .in = {random_matrix(selftest, 1, sizes[i], BS_FLOAT32)}};
        bs_selftest_add(selftest, updates[i]);
    }
    for (int i = 0; i < BS_COUNT_OF(sizes); i++) {
        updates[i].kind = BS_OP_SGD;
        updates[i].out[2] = (bs_matrix){0};
        bs_selftest_add(selftest, updates[i]);
    }
    for (int i = 0; i < BS_COUNT_OF(sizes); i++) {
        bs_selftest_add(selftest,
                        (bs_launch){.kind = BS_OP_SUM_SQUARES,
                                    .out = {bs_selftest_blank(selftest, 1, 1, BS_FLOAT64)},
                                    .in = {updates[i].in[0]}});
    }
}

/* GEMMs, and a kernel that reads each of the step's values. A graph runs the same kernels as the
 * plain path, so there is no tolerance. */
void bs_graphs_selftest(bs_selftest *selftest) {
    enum { TOKENS = 4, VOCAB_SIZE = 24 };
    selftest->values = (bs_step_values){.seed = 0x0123456789abcdefULL, .gradient_scale = 0.375};
    add_gemms(selftest, BS_FLOAT32);
    const bs_matrix x = random_matrix(selftest, TOKENS, VOCAB_SIZE, BS_FLOAT32);
    const bs_matrix logits = blank_like(selftest, x);
    bs_selftest_add(selftest, (bs_launch){.kind = BS_OP_DROPOUT_ADD,
                                          .settings = {.dropout = 0.5, .site = 3},
                                          .out = {logits},
                                          .in = {x},
                                          .queries = make_sequences(selftest, TOKENS - 1, 1)});
    const bs_matrix labels =
        bs_selftest_column(selftest, (int32_t[]){0, 7, -1, VOCAB_SIZE - 1}, TOKENS);
    bs_selftest_add(selftest,
                    (bs_launch){.kind = BS_OP_CROSS_ENTROPY,
                                .out = {bs_selftest_blank(selftest, TOKENS, 1, BS_FLOAT32),
                                        blank_like(selftest, x)},
                                .in = {logits, labels}});
}
