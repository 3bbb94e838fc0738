/* Every instruction set agrees with the plain kernels, which the Python tests check against NumPy.
 *
 * This runs where Python does not, such as on Arm under an emulator. It also compiles the kernels
 * with AVX-512's width and tile but no intrinsics, so that shape is tested on any processor. */
#define ISA_SYMBOL sixteen_lanes
#define ISA_NAME "sixteen lanes"
#define ISA_FLOPS 1
#define LANES 16
#define TILE_VECTORS 4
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
        REQUIRE(bs_cpu_choose_instruction_set(bs_cpu_instruction_set(i)) == BS_OK);
        printf("comparing %s\n", bs_isa_chosen()->name);
        compare_with_plain(bs_isa_chosen());
    }
}

RUN_TESTS("vector_widths", sixteen_lanes_agree, this_processors_sets_agree)
