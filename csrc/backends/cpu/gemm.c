/* Splits a linear op, plain or grouped, among threads, and sends each piece to our own GEMM kernels
 * or to the BLAS. */
#include "backends/cpu/gemm.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "backends/cpu/isa.h"
#include "backends/cpu/pages.h"
#include "base/heap.h"

enum { ROW_MAJOR = 101, AS_STORED = 111, TRANSPOSED = 112 }; /* CBLAS's constants */

/* A half-precision or quantized weight is converted to float32 a panel at a time, and the BLAS
 * reads the panel from the cache. The BLAS repacks the other operand for each panel, so smaller
 * panels would cost more. */
enum { PANEL_COLUMNS = 512, PANEL_DEPTH = 256 };

/* Moving an expert's weight through memory takes about as long as multiplying it by this many rows.
 * Threads that share an expert cut its weight at multiples of the unit. */
enum { ROWS_OF_WEIGHT_TRAFFIC = 16, EXPERT_UNIT = 32 };

/* A thread can be interrupted only between pieces. At 25 GFLOP/s, a piece takes a third of a
 * second. */
static const int64_t MOST_TERMS_IN_A_PIECE = INT64_C(1) << 32;

typedef void (*sgemm_function)(int layout, int a_form, int b_form, int m, int n, int k, float alpha,
                               const float *a, int a_stride, const float *b, int b_stride,
                               float beta, float *c, int c_stride);

static _Atomic(sgemm_function) sgemm;
static bool blas_does_all;
static int (*set_mkl_threads_here)(int threads); /* per thread: other users of MKL keep theirs */

/* OpenBLAS maps a buffer as it loads, and another whenever more calls overlap than ever before. It
 * ends the process if it cannot. So we check for space first, have it map one call's buffer at
 * once, and let calls take turns with that buffer while space is short. */
enum { BLAS_LIBRARY_BYTES = 48 << 20, BLAS_BUFFER_BYTES = 34 << 20, BLAS_THREAD_BYTES = 1 << 20 };
static pthread_mutex_t blas_turn = PTHREAD_MUTEX_INITIALIZER;

static bs_status check_space(int64_t bytes, int64_t left) {
    if (left >= bytes) return BS_OK;
    return bs_fail(BS_OUT_OF_MEMORY,
                   "the BLAS needs %lld MiB of address space, but the process's limit leaves %lld; "
                   "raise `ulimit -v` or `ulimit -d`",
                   (long long)bytes >> 20, (long long)bs_max(left, 0) >> 20);
}

/* A smaller GEMM may need no buffer. */
enum { WARM_UP_SIDE = 128, WARM_UP_ELEMENTS = WARM_UP_SIDE * WARM_UP_SIDE };

/* `matrices` has space for an operand and a result. */
static void warm_up(float *matrices, sgemm_function multiply_with) {
    const int side = WARM_UP_SIDE;
    multiply_with(ROW_MAJOR, AS_STORED, AS_STORED, side, side, side, 1, matrices, side, matrices,
                  side, 0, matrices + WARM_UP_ELEMENTS, side);
}

static bs_status map_first_buffer(sgemm_function multiply_with) {
    float *matrices;
    BS_TRY(check_space(BLAS_BUFFER_BYTES, bs_pages_left()));
    BS_TRY(BS_NEW(matrices, 2L * WARM_UP_ELEMENTS));
    warm_up(matrices, multiply_with);
    free(matrices);
    return BS_OK;
}

typedef struct {
    float *matrices;
    int64_t left; /* the least address space that a thread found */
} thread_warm_up;

/* It sets no message, which would itself need thread-local storage. */
static void warm_up_thread(void *context, int thread) {
    (void)thread;
    thread_warm_up *shared = context;
    pthread_mutex_lock(&blas_turn);
    shared->left = bs_min(shared->left, bs_pages_left());
    if (shared->left >= BLAS_THREAD_BYTES) warm_up(shared->matrices, atomic_load(&sgemm));
    pthread_mutex_unlock(&blas_turn);
}

bs_status bs_blas_prepare_threads(bs_thread_pool *pool) {
    thread_warm_up shared = {.left = bs_pages_left()};
    if (shared.left == INT64_MAX || !bs_blas_is_loaded() || set_mkl_threads_here) return BS_OK;
    BS_TRY(BS_NEW(shared.matrices, 2L * WARM_UP_ELEMENTS));
    bs_thread_pool_run(pool, warm_up_thread, &shared);
    free(shared.matrices);
    return check_space(BLAS_THREAD_BYTES, shared.left);
}

static bool blas_takes_turns(int threads) {
    return !set_mkl_threads_here && bs_pages_left() / BLAS_BUFFER_BYTES < 2L * threads;
}

bs_status bs_cpu_load_blas(const char *path, bool all_gemms) {
    if (bs_blas_is_loaded()) return BS_OK;
    BS_TRY(check_space(BLAS_LIBRARY_BYTES + BLAS_BUFFER_BYTES, bs_pages_left()));
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return bs_fail(BS_DEVICE, "could not load the BLAS: %s", dlerror());

    void (*set_openblas_threads)(int) =
        (void (*)(int))dlsym(library, "scipy_openblas_set_num_threads");
    set_mkl_threads_here = (int (*)(int))dlsym(library, "MKL_Set_Num_Threads_Local");
    const sgemm_function found =
        (sgemm_function)dlsym(library, set_openblas_threads ? "scipy_cblas_sgemm" : "cblas_sgemm");
    if (!found || (!set_openblas_threads && !set_mkl_threads_here)) {
        dlclose(library);
        return bs_fail(BS_DEVICE, "%s has neither scipy-openblas32's symbols nor MKL's", path);
    }
    if (set_openblas_threads) {
        set_openblas_threads(1);
        BS_TRY(map_first_buffer(found));
    }
    blas_does_all = all_gemms;
    atomic_store(&sgemm, found);
    return BS_OK;
}

bool bs_blas_is_loaded(void) {
    return atomic_load(&sgemm) != NULL;
}

static bs_matrix factor_tile(const bs_matrix *factor, bool transposed, bs_range rows,
                             bs_range columns) {
    return bs_matrix_tile(factor, transposed ? (bs_tile){columns, rows} : (bs_tile){rows, columns});
}

/* The part of a GEMM that covers one tile of c and one range of the depth. Every range after the
 * first adds to c. */
static bs_gemm part_of(const bs_gemm *p, bs_tile tile, bs_range depth) {
    bs_gemm part = *p;
    part.c = bs_matrix_tile(&p->c, tile);
    part.a = factor_tile(&p->a, p->a_transposed, tile.rows, depth);
    part.b = factor_tile(&p->b, p->b_transposed, depth, tile.columns);
    part.adds |= depth.first > 0;
    return part;
}

static void call_blas(const bs_share *share, const bs_gemm *p) {
    const bool takes_turns = blas_takes_turns(share->open_threads);
    if (takes_turns) pthread_mutex_lock(&blas_turn);
    if (set_mkl_threads_here) set_mkl_threads_here(1);
    atomic_load (&sgemm)(ROW_MAJOR, p->a_transposed ? TRANSPOSED : AS_STORED,
                         p->b_transposed ? TRANSPOSED : AS_STORED, (int)p->c.rows, (int)p->c.width,
                         (int)bs_gemm_depth(p), p->scale, p->a.data, (int)p->a.stride, p->b.data,
                         (int)p->b.stride, p->adds ? 1 : 0, p->c.data, (int)p->c.stride);
    if (takes_turns) pthread_mutex_unlock(&blas_turn);
}

static void multiply_by_panels(const bs_share *share, const bs_gemm *p) {
    float *scratch = bs_share_scratch(share, share->thread);
    const int64_t depth = bs_gemm_depth(p);
    for (int64_t column = 0; column < p->c.width; column += PANEL_COLUMNS) {
        const bs_tile tile = {{0, p->c.rows}, {column, bs_min(column + PANEL_COLUMNS, p->c.width)}};
        for (int64_t k = 0; k < depth; k += PANEL_DEPTH) {
            bs_gemm part = part_of(p, tile, (bs_range){k, bs_min(k + PANEL_DEPTH, depth)});
            const bs_matrix panel = bs_matrix_make(scratch, part.b.rows, part.b.width, BS_FLOAT32);
            share->isa->convert(panel, part.b);
            part.b = panel;
            call_blas(share, &part);
        }
    }
}

static bs_gemm gemm_of(const bs_launch *launch) {
    const bool is_forward = launch->kind == BS_OP_LINEAR;
    const bool is_weight = launch->kind == BS_OP_LINEAR_BACKWARD_WEIGHT;
    return (bs_gemm){.c = launch->out[0],
                     .a = launch->in[0],
                     .b = launch->in[1],
                     .a_transposed = is_weight,
                     .b_transposed = is_forward,
                     .adds = is_weight
                                 ? !launch->settings.overwrites
                                 : launch->settings.adds || (is_forward && launch->in[2].data),
                     .scale = (float)launch->settings.scale};
}

/* A thinner GEMM would be mostly padding. */
enum { MOST_UNPACKED_SIDE = 16 };

static bool is_worth_packing(const bs_gemm *p) {
    return bs_min(bs_min(p->c.rows, p->c.width), bs_gemm_depth(p)) > MOST_UNPACKED_SIDE;
}

/* Up to this side, an adapter's or a router's weight is multiplied fastest by kernels/skinny.h. */
enum { MOST_SKINNY_SIDE = 64 };

static bool is_skinny(const bs_gemm *p) {
    const bs_matrix *weight = p->a_transposed ? &p->c : &p->b;
    return weight->dtype == BS_FLOAT32 && bs_min(weight->rows, weight->width) <= MOST_SKINNY_SIDE;
}

/* The scratch suffices for our kernels and for the BLAS, so a memory plan need not know which will
 * run. */
static int64_t scratch_for(const bs_gemm *p, bool packs) {
    const int64_t panel =
        bs_min(bs_size_multiply(p->b.rows, p->b.width), (int64_t)PANEL_COLUMNS * PANEL_DEPTH);
    return bs_max(packs ? bs_packed_floats(p) : 0,
                  p->b.dtype == BS_FLOAT32 ? bs_skinny_floats(p) : panel);
}

/* For this many rows, as a decode step of many prompts has, reading the weight where it lies beats
 * both packing it and the kernel for few rows. */
enum { FEWEST_QUAD_ROWS = 10, MOST_QUAD_ROWS = 32 };

static bool suits_quads(const bs_gemm *p) {
    return p->c.rows >= FEWEST_QUAD_ROWS && p->c.rows <= MOST_QUAD_ROWS && bs_fits_quads(p) &&
           bs_min(p->c.width, bs_gemm_depth(p)) > MOST_UNPACKED_SIDE;
}

static bool takes_quads(const bs_isa *isa, const bs_gemm *p) {
    return isa->multiply_in_quads && suits_quads(p) && !(blas_does_all && is_worth_packing(p));
}

bool bs_gemm_takes(const bs_isa *isa, const bs_launch *launch) {
    if (launch->kind != BS_OP_LINEAR || launch->in[0].rows > BS_MOST_FEW_ROWS) return true;
    const bs_gemm p = gemm_of(launch);
    return takes_quads(isa, &p);
}

/* A smaller micro-batch may take quads. */
static int64_t gemm_scratch(const bs_launch *launch) {
    const bs_gemm p = gemm_of(launch);
    bs_gemm thin = p;
    thin.c.rows = bs_min(p.c.rows, MOST_QUAD_ROWS);
    return bs_max(scratch_for(&p, is_worth_packing(&p)),
                  suits_quads(&thin) ? bs_quads_floats(&thin) : 0);
}

/* Each thread packs the whole of the operand that is not split, so split the longer side. */
static bs_tile own_tile(const bs_share *share, const bs_matrix *c) {
    bs_tile own = {.rows.end = c->rows, .columns.end = c->width};
    if (c->rows > c->width)
        own.rows = bs_share_range(share, c->rows, 16);
    else
        own.columns = bs_share_range(share, c->width, 16);
    return own;
}

/* Our kernel for a whole GEMM, or NULL for the BLAS. */
static bs_gemm_function *choose_function(const bs_share *share, const bs_gemm *p, bool packs,
                                         bool in_quads) {
    if (packs && share->in_bfloat16) return share->in_bfloat16;
    if (in_quads) return share->isa->multiply_in_quads;
    if (blas_does_all) return NULL;
    if (is_skinny(p)) return share->isa->multiply_skinny;
    return packs ? share->isa->multiply : NULL;
}

static void multiply_piece(const bs_share *share, const bs_gemm *p, bs_gemm_function *function) {
    if (function)
        function(p, bs_share_scratch(share, share->thread));
    else if (p->b.dtype == BS_FLOAT32)
        call_blas(share, p);
    else
        multiply_by_panels(share, p);
}

typedef struct {
    int64_t rows, columns, depth;
} piece_size;

/* Halving the longest side keeps the pieces near cubes, which need the least packing for their
 * arithmetic. */
static piece_size size_pieces(const bs_gemm *p) {
    piece_size size = {p->c.rows, p->c.width, bs_gemm_depth(p)};
    while (bs_size_multiply(size.rows * size.columns, size.depth) > MOST_TERMS_IN_A_PIECE) {
        int64_t *longest = size.rows > size.columns ? &size.rows : &size.columns;
        if (size.depth > *longest) longest = &size.depth;
        *longest = bs_round_up(bs_divide_up(*longest, 2), 64);
    }
    return size;
}

static bs_range piece_from(int64_t first, int64_t most, int64_t end) {
    return (bs_range){first, bs_min(first + most, end)};
}

/* Computes one tile of a GEMM on this thread. */
static void multiply_tile(const bs_share *share, const bs_gemm *whole, bs_tile own,
                          bs_gemm_function *function) {
    if (own.rows.first == own.rows.end || own.columns.first == own.columns.end) return;
    const int64_t depth = bs_gemm_depth(whole);
    const bs_gemm p = part_of(whole, own, (bs_range){0, depth});
    const piece_size size = size_pieces(&p);
    for (int64_t row = 0; row < p.c.rows; row += size.rows) {
        for (int64_t column = 0; column < p.c.width; column += size.columns) {
            const bs_tile tile = {piece_from(row, size.rows, p.c.rows),
                                  piece_from(column, size.columns, p.c.width)};
            for (int64_t k = 0; k < depth && !bs_share_is_stopped(share); k += size.depth) {
                const bs_gemm piece = part_of(&p, tile, piece_from(k, size.depth, depth));
                multiply_piece(share, &piece, function);
            }
        }
    }
}

static void multiply(const bs_share *share) {
    const bs_gemm whole = gemm_of(share->launch);
    multiply_tile(
        share, &whole, own_tile(share, &whole.c),
        choose_function(share, &whole, is_worth_packing(&whole), takes_quads(share->isa, &whole)));
}

static void linear(const bs_share *share) {
    const bs_matrix *y = &share->launch->out[0], *in = share->launch->in;
    const float *bias = bs_row(&in[2], 0);
    if (bias) {
        const bs_tile own = own_tile(share, y);
        for (int64_t row = own.rows.first; row < own.rows.end; row++)
            memcpy(bs_row(y, row) + own.columns.first, bias + own.columns.first,
                   (size_t)(own.columns.end - own.columns.first) * sizeof *bias);
    }
    multiply(share);
}

static void linear_backward_weight(const bs_share *share) {
    const bs_matrix *out = share->launch->out, *dy = &share->launch->in[0];
    if (out[0].data) multiply(share);

    float *d_bias = bs_row(&out[1], 0);
    if (!d_bias) return;
    const bs_range columns = bs_share_range(share, dy->width, 16);
    for (int64_t row = 0; row < dy->rows; row++) {
        const float *terms = bs_row(dy, row);
        for (int64_t column = columns.first; column < columns.end; column++)
            d_bias[column] += terms[column];
    }
}

/* The linear op that one expert of a grouped op runs on `rows`. */
static bs_launch expert_launch(const bs_launch *grouped, int64_t expert, bs_range rows) {
    const bool is_weight = grouped->kind == BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT;
    const bs_matrix stacked = is_weight ? grouped->out[0] : grouped->in[1];
    const int64_t height = stacked.rows / (grouped->in[2].rows - 1), count = rows.end - rows.first;
    const bs_matrix weight = bs_matrix_rows(stacked, expert * height, height);
    return (bs_launch){
        .kind = is_weight                               ? BS_OP_LINEAR_BACKWARD_WEIGHT
                : grouped->kind == BS_OP_GROUPED_LINEAR ? BS_OP_LINEAR
                                                        : BS_OP_LINEAR_BACKWARD_INPUT,
        .settings = grouped->settings,
        .out = {is_weight ? weight : bs_matrix_rows(grouped->out[0], rows.first, count)},
        .in = {bs_matrix_rows(grouped->in[0], rows.first, count),
               is_weight ? bs_matrix_rows(grouped->in[1], rows.first, count) : weight}};
}

/* An expert's weight is never in cache, so our kernels' prefetching pays however few its rows. */
static bool expert_packs(const bs_launch *op) {
    const bs_matrix *weight = op->kind == BS_OP_LINEAR_BACKWARD_WEIGHT ? &op->out[0] : &op->in[1];
    return bs_min(weight->rows, weight->width) > MOST_UNPACKED_SIDE;
}

/* One expert may get all the rows, or only a few. */
static int64_t grouped_scratch(const bs_launch *launch) {
    const int64_t rows = launch->in[0].rows;
    const bs_launch all = expert_launch(launch, 0, (bs_range){0, rows});
    const bs_gemm p = gemm_of(&all);
    const int64_t floats = scratch_for(&p, expert_packs(&all));
    if (all.kind != BS_OP_LINEAR) return floats;
    const bs_launch few = expert_launch(launch, 0, (bs_range){0, bs_min(rows, BS_MOST_FEW_ROWS)});
    const int64_t few_floats = bs_isa_chosen()->kernels[BS_OP_LINEAR].scratch_floats(&few);
    return bs_max(floats, bs_max(few_floats, rows > BS_MOST_FEW_ROWS ? bs_quads_floats(&p) : 0));
}

static bs_range rows_of(const bs_launch *grouped, int64_t expert) {
    return (bs_range){bs_integer(&grouped->in[2], expert), bs_integer(&grouped->in[2], expert + 1)};
}

/* An expert's time, in rows of arithmetic. An expert with no rows is touched only to zero its
 * gradient. */
static int64_t cost_of(const bs_launch *grouped, int64_t expert) {
    const bs_range rows = rows_of(grouped, expert);
    const bool zeroes =
        grouped->kind == BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT && grouped->settings.overwrites;
    return rows.first < rows.end || zeroes ? rows.end - rows.first + ROWS_OF_WEIGHT_TRAFFIC : 0;
}

/* AMX repays the rounding of a weight to bfloat16 as soon as a tile is full, but the vector unit
 * only after several dozen rows. */
static bool repays_bfloat16(const bs_share *share, int64_t rows) {
    const bool on_vectors = share->in_bfloat16 == share->isa->multiply_in_bfloat16;
    return rows > (on_vectors ? BS_MOST_THIN_ROWS / 2 : MOST_UNPACKED_SIDE);
}

static void multiply_expert_tile(bs_share share, const bs_launch *op, bs_tile tile) {
    const bs_gemm p = gemm_of(op), part = part_of(&p, tile, (bs_range){0, bs_gemm_depth(&p)});
    float *scratch = bs_share_scratch(&share, share.thread);
    if (!repays_bfloat16(&share, op->in[0].rows)) share.in_bfloat16 = NULL;
    if (op->kind == BS_OP_LINEAR && op->in[0].rows <= BS_MOST_FEW_ROWS) {
        const bs_launch few = {.kind = BS_OP_LINEAR,
                               .settings = op->settings,
                               .out = {part.c},
                               .in = {part.a, part.b},
                               .scratch = scratch};
        _Atomic int64_t taken = 0;
        share.isa->kernels[BS_OP_LINEAR].phases[0](
            &(bs_share){.launch = &few, .threads = 1, .taken = &taken});
    } else {
        const bool in_quads = share.isa->multiply_in_quads && bs_fits_quads(&p) && !blas_does_all;
        multiply_tile(&share, &p, tile, choose_function(&share, &p, expert_packs(op), in_quads));
    }
}

/* Runs the fraction `part / cost` of one expert's op on this thread. The op is cut along the
 * weight, so that no two threads read the same weights. */
static void run_expert(const bs_share *share, const bs_launch *op, bs_range part, int64_t cost) {
    const bs_matrix *c = &op->out[0];
    const bool is_weight = op->kind == BS_OP_LINEAR_BACKWARD_WEIGHT;
    const int64_t side = is_weight ? c->rows : c->width, units = bs_divide_up(side, EXPERT_UNIT);
    const bs_range own = {bs_min(side, units * part.first / cost * EXPERT_UNIT),
                          bs_min(side, units * part.end / cost * EXPERT_UNIT)};
    if (own.first == own.end) return;
    if (op->in[0].rows > 0)
        multiply_expert_tile(
            *share, op, is_weight ? (bs_tile){own, {0, c->width}} : (bs_tile){{0, c->rows}, own});
    else
        for (int64_t row = own.first; row < own.end; row++)
            memset(bs_row(c, row), 0, (size_t)c->width * sizeof(float));
}

/* The experts' costs are laid end to end, and each thread takes an equal stretch. So most experts
 * run whole on one thread, yet a single busy expert is shared by all the threads. */
static void multiply_groups(const bs_share *share) {
    const bs_launch *launch = share->launch;
    const int64_t experts = launch->in[2].rows - 1;
    int64_t total = 0;
    for (int64_t expert = 0; expert < experts; expert++) total += cost_of(launch, expert);
    const bs_range own = bs_share_range(share, total, 1);
    for (int64_t expert = 0, start = 0; expert < experts && start < own.end; expert++) {
        const int64_t cost = cost_of(launch, expert);
        const bs_range part = {bs_max(0, own.first - start), bs_min(cost, own.end - start)};
        start += cost;
        if (part.first >= part.end || bs_share_is_stopped(share)) continue;
        const bs_launch op = expert_launch(launch, expert, rows_of(launch, expert));
        run_expert(share, &op, part, cost);
    }
}

const bs_cpu_kernel *bs_gemm_kernel(bs_op_kind kind) {
    static const bs_cpu_kernel kernels[BS_OP_COUNT] = {
        [BS_OP_LINEAR] = {.phases = {linear}, .scratch_floats = gemm_scratch},
        [BS_OP_LINEAR_BACKWARD_INPUT] = {.phases = {multiply}, .scratch_floats = gemm_scratch},
        [BS_OP_LINEAR_BACKWARD_WEIGHT] = {.phases = {linear_backward_weight},
                                          .scratch_floats = gemm_scratch},
        [BS_OP_GROUPED_LINEAR] = {{multiply_groups}, .scratch_floats = grouped_scratch},
        [BS_OP_GROUPED_LINEAR_BACKWARD_INPUT] = {{multiply_groups},
                                                 .scratch_floats = grouped_scratch},
        [BS_OP_GROUPED_LINEAR_BACKWARD_WEIGHT] = {{multiply_groups},
                                                  .scratch_floats = grouped_scratch},
    };
    return kernels[kind].phases[0] ? &kernels[kind] : NULL;
}
