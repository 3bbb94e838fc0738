/* Every instruction set agrees with the plain kernels, which the Python tests check against NumPy.
 *
 * This runs where Python does not, such as on Arm under an emulator. It also compiles the kernels
 * with AVX-512's width and tile but no intrinsics, so that shape is tested on any processor. */
#define ISA_SYMBOL sixteen_lanes
#define ISA_NAME "sixteen lanes"
#define ISA_FLOPS 1
#define LANES 16
#define TILE_VECTORS 4
#define NATIVE_DOT_PAIRS(a, b, sum)                                                                \
    ((sum) + (vec)((a) << 16) * (vec)((b) << 16) + (vec)((a) & ~0xffffU) * (vec)((b) & ~0xffffU))
#include "backends/cpu/kernels/table.h"

#include <stdlib.h>

#include "backends/cpu/cpu.h"
#include "check.h"

enum { ROWS = 113, HEADS = 2, WIDTH = HEADS * 83, BUCKETS = 5, THREADS = 3, SCRATCH = 1 << 17 };
static const size_t SCRATCH_BYTES = sizeof(float) * THREADS * SCRATCH;

static float inputs[BS_MAX_INPUTS][ROWS * WIDTH];
static uint16_t narrow_weight[ROWS * WIDTH];
static char *scratch; /* from the heap, so that a kernel may keep any type there */
static int32_t labels[ROWS], buckets[7], owner[ROWS], visible[ROWS];
static const int32_t offsets[] = {0, 100, ROWS}, first_visible[] = {3, 0};

typedef struct {
    float values[BS_MAX_OUTPUTS][ROWS * WIDTH];
} outputs;

static void make_inputs(void) {
    if (!scratch) scratch = malloc(SCRATCH_BYTES);
    for (int operand = 0; operand < BS_MAX_INPUTS; operand++)
        for (int i = 0; i < ROWS * WIDTH; i++)
            inputs[operand][i] = (float)random_between(-2000, 2000) / 1000;
    for (int row = 0; row < ROWS; row++) {
        labels[row] = random_between(-1, ROWS - 1);
        owner[row] = row >= offsets[1];
        visible[row] = row >= 3 && row % 7 != 5;
    }
    for (int i = 0; i < BS_COUNT_OF(buckets); i++) buckets[i] = random_between(0, BUCKETS - 1);
}

static bs_matrix weight_of_type(bs_dtype dtype) {
    if (dtype == BS_FLOAT32) return bs_matrix_make(inputs[1], ROWS, WIDTH, dtype);
    bs_convert_to_16_bits(narrow_weight, inputs[1], dtype, BS_COUNT_OF(narrow_weight));
    return bs_matrix_make(narrow_weight, ROWS, WIDTH, dtype);
}

/* Every operand is [ROWS, WIDTH] unless the op needs another shape. */
static bs_launch make_launch(bs_op_kind kind, bs_activation activation_kind, outputs *out) {
    const bs_sequences sequences = {2, offsets[1], 0, offsets, first_visible, owner, visible};
    const bool variant = activation_kind / 2; /* the activation also picks the other ops' options */
    bs_launch launch = {.kind = kind, .queries = sequences, .keys = sequences, .scratch = scratch};
    launch.settings = (bs_op_settings){.scale = 0.1,
                                       .epsilon = 0.1,
                                       .activation = activation_kind,
                                       .heads = HEADS,
                                       .causal = activation_kind % 2,
                                       .blind_sees_all = variant,
                                       .centered = variant,
                                       .inverse = variant,
                                       .skips_padding = variant,
                                       .dropout = 0.2,
                                       .label_smoothing = 0.1,
                                       .z_loss = 0.01,
                                       .gradient_scale = 1,
                                       .beta1 = 0.5,
                                       .beta2 = 0.5,
                                       .decay = 0.9,
                                       .step_size = 0.1,
                                       .square_correction = 1,
                                       .weight_decay = 0.1,
                                       .dampening = 0.2,
                                       .clip_threshold = 0.5,
                                       .nesterov = variant,
                                       .factored = variant,
                                       .scales_by_weight = activation_kind % 2};
    for (int i = 0; i < BS_MAX_OUTPUTS; i++) {
        for (int j = 0; j < ROWS * WIDTH; j++) out->values[i][j] = 1;
        launch.out[i] = bs_matrix_make(out->values[i], ROWS, WIDTH, BS_FLOAT32);
    }
    for (int i = 0; i < BS_MAX_INPUTS; i++)
        launch.in[i] = bs_matrix_make(inputs[i], ROWS, WIDTH, BS_FLOAT32);
    if (kind == BS_OP_CROSS_ENTROPY || kind == BS_OP_ROTARY)
        launch.in[1] = bs_matrix_make(labels, ROWS, 1, BS_INT32);
    if (kind == BS_OP_ROTARY) launch.in[2] = bs_matrix_make(inputs[2], 37, 1, BS_FLOAT32);
    if (kind == BS_OP_EMBED || kind == BS_OP_EMBED_BACKWARD)
        launch.in[1] = bs_matrix_make(owner, ROWS, 1, BS_INT32);
    if (kind == BS_OP_ATTENTION || kind == BS_OP_ATTENTION_BACKWARD) {
        if (!variant) launch.in[IN_K].width = launch.in[IN_V].width = WIDTH / HEADS;
        launch.in[IN_BIAS] = bs_matrix_make(inputs[IN_BIAS], BUCKETS, HEADS, BS_FLOAT32);
        launch.in[IN_BUCKETS] = bs_matrix_make(buckets, BS_COUNT_OF(buckets), 1, BS_INT32);
        launch.out[3] = bs_matrix_make(out->values[3], BUCKETS, HEADS, BS_FLOAT32);
    }
    static const bs_dtype dtypes[] = {BS_FLOAT32, BS_FLOAT16, BS_BFLOAT16, BS_FLOAT32};
    if (kind == BS_OP_EMBED || kind == BS_OP_CONVERT)
        launch.in[0] = weight_of_type(dtypes[activation_kind]);
    if (kind == BS_OP_LINEAR) {
        launch.out[0].width = ROWS;
        launch.in[1] = weight_of_type(dtypes[activation_kind]);
        launch.settings.adds = variant;
        if (variant) launch.in[0].width = launch.in[1].width = WIDTH - 2;
        if (variant) launch.in[2] = (bs_matrix){0};
    }
    if (kind == BS_OP_CACHE_WRITE) launch.in[1] = bs_matrix_make(owner, ROWS, 1, BS_INT32);
    if (kind == BS_OP_CACHED_ATTENTION) {
        launch.in[0].rows = sequences.count;
        launch.in[2] = bs_matrix_make(owner, ROWS, 1, BS_INT32);
        launch.in[4] = bs_matrix_make(buckets, BS_COUNT_OF(buckets), 1, BS_INT32);
    }
    return launch;
}

static void run_op(outputs *out, const bs_isa *isa, bs_op_kind kind,
                   bs_activation activation_kind) {
    const bs_cpu_kernel *kernel = &isa->kernels[kind];
    const bs_launch launch = make_launch(kind, activation_kind, out);
    REQUIRE(scratch);
    REQUIRE(!kernel->scratch_floats || kernel->scratch_floats(&launch) <= SCRATCH);
    memset(scratch, 0xff, SCRATCH_BYTES); /* NaN, as float32 or float64 */
    bs_share share = {.launch = &launch, .threads = THREADS, .scratch_floats = SCRATCH};
    for (int i = 0; i < BS_MOST_PHASES && kernel->phases[i]; i++)
        for (share.thread = 0; share.thread < THREADS; share.thread++) kernel->phases[i](&share);
    if (kernel->finish) kernel->finish(&share);
    if (kind != BS_OP_SUM_SQUARES) return;
    double sum;
    memcpy(&sum, out->values[0], sizeof sum);
    out->values[0][0] = out->values[0][1] = (float)sum;
}

static void compare_with_plain(const bs_isa *isa) {
    static outputs found, expected;
    for (int test = 0; test < BS_OP_COUNT * BS_ACTIVATION_COUNT; test++) {
        const bs_op_kind kind = (bs_op_kind)(test / BS_ACTIVATION_COUNT);
        if (!bs_isa_plain.kernels[kind].phases[0]) continue;
        run_op(&expected, &bs_isa_plain, kind, (bs_activation)(test % BS_ACTIVATION_COUNT));
        run_op(&found, isa, kind, (bs_activation)(test % BS_ACTIVATION_COUNT));
        bs_set_message("%s, %s", isa->name, bs_op_name(kind));
        for (int i = 0; i < BS_MAX_OUTPUTS; i++) {
            float largest = 0;
            for (int j = 0; j < ROWS * WIDTH; j++)
                largest = fmaxf(largest, fabsf(expected.values[i][j]));
            for (int j = 0; j < ROWS * WIDTH; j++)
                REQUIRE(fabsf(found.values[i][j] - expected.values[i][j]) <= 1e-5F * largest);
        }
    }
}

static void sixteen_lanes_agree(void) {
    make_inputs();
    compare_with_plain(&sixteen_lanes);
}

static void this_processors_sets_agree(void) {
    make_inputs();
    for (int i = 0; bs_cpu_instruction_set(i + 1); i++) {
        REQUIRE(bs_cpu_choose_instruction_set(bs_cpu_instruction_set(i), false) == BS_OK);
        printf("comparing %s\n", bs_isa_chosen()->name);
        compare_with_plain(bs_isa_chosen());
    }
}

static void any_number_of_few_rows_is_multiplied(void) {
    static outputs found;
    make_inputs();
    REQUIRE(bs_cpu_choose_instruction_set(bs_cpu_instruction_set(0), false) == BS_OK);
    const bs_isa *sets[] = {&sixteen_lanes, bs_isa_chosen()};
    for (int test = 0; test < 2 * 16; test++) {
        bs_launch launch = make_launch(BS_OP_LINEAR, BS_SILU, &found);
        launch.in[0].rows = launch.out[0].rows = 1 + test / 2;
        sets[test % 2]->kernels[BS_OP_LINEAR].phases[0](&(bs_share){&launch, .threads = 1});
        for (int64_t i = 0; i < (int64_t)ROWS * ROWS; i++) {
            const float *x = inputs[0] + i / ROWS * WIDTH, *weight = inputs[1] + i % ROWS * WIDTH;
            double sum = 0;
            for (int k = 0; k < launch.in[0].width && i / ROWS < launch.in[0].rows; k++)
                sum += (double)x[k] * weight[k];
            REQUIRE(fabs(bs_row(&launch.out[0], i / ROWS)[i % ROWS] - (1 + 0.1 * sum)) < 1e-5);
        }
    }
}

static double rounded_element(const bs_matrix *matrix, bool transposed, int64_t i, int64_t j) {
    const int64_t index = transposed ? j * matrix->stride + i : i * matrix->stride + j;
    return from_bfloat16(to_bfloat16(vec_load_as(matrix->data, index, 1, matrix->dtype)))[0];
}

static void check_product_in_bfloat16(bs_multiplier *multiplier, bs_product p) {
    const int64_t floats = bs_packed_floats(&p), elements = p.c.rows * p.c.width;
    float *space = malloc((size_t)(floats + elements) * sizeof *space), *c = space;
    REQUIRE(space);
    for (int64_t i = 0; i < floats + elements; i++) space[i] = i < elements ? 1 : NAN;
    p.c.data = c;
    multiplier(&p, space + elements);
    for (int64_t i = 0; i < elements; i += 7) {
        double sum = 0;
        for (int64_t k = 0; k < bs_product_depth(&p); k++)
            sum += rounded_element(&p.a, p.a_transposed, i / p.c.width, k) *
                   rounded_element(&p.b, p.b_transposed, k, i % p.c.width);
        CHECK(fabs(c[i] - (p.adds + p.scale * sum)) < 1e-4);
    }
    free(space);
}

static void products_in_bfloat16_are_those_of_the_rounded_factors(void) {
    static const int64_t sizes[][3] = {{17, 17, 17}, {53, 83, 205}, {535, 66, 33}, {33, 40, 401}};
    static const bs_dtype dtypes[] = {BS_FLOAT32, BS_FLOAT16, BS_BFLOAT16};
    make_inputs();
    REQUIRE(bs_cpu_choose_instruction_set(bs_cpu_instruction_set(0), true) == BS_OK);
    if (bs_bfloat16_chosen()) printf("comparing %s with bfloat16\n", bs_isa_chosen()->name);
    if (bs_amx_multiplier()) printf("comparing AMX\n");
    for (int test = 0; test < 3 * BS_COUNT_OF(sizes); test++) {
        const int64_t m = sizes[test / 3][0], n = sizes[test / 3][1], k = sizes[test / 3][2];
        const bs_matrix b = weight_of_type(dtypes[(test + test / 3) % 3]);
        bs_product p = {.c = bs_matrix_make(NULL, m, n, BS_FLOAT32),
                        .a_transposed = test % 3 == 1,
                        .b_transposed = test % 3 == 2,
                        .adds = test % 2,
                        .scale = 0.5F};
        p.a = bs_matrix_make(inputs[0], p.a_transposed ? k : m, p.a_transposed ? m : k, BS_FLOAT32);
        p.b = bs_matrix_make(b.data, p.b_transposed ? n : k, p.b_transposed ? k : n, b.dtype);
        check_product_in_bfloat16(sixteen_lanes.multiply_in_bfloat16, p);
        if (bs_bfloat16_chosen())
            check_product_in_bfloat16(bs_isa_chosen()->multiply_in_bfloat16, p);
        if (bs_amx_multiplier()) check_product_in_bfloat16(bs_amx_multiplier(), p);
    }
}

RUN_TESTS("vector_widths", sixteen_lanes_agree, this_processors_sets_agree,
          any_number_of_few_rows_is_multiplied,
          products_in_bfloat16_are_those_of_the_rounded_factors)
