/* Large GEMMs at a micro-batch's size: a few hundred rows, against weights that are not in cache.
 *
 * A BLAS copies a large block of the weight before it starts, and waits for memory meanwhile. Here
 * a block of a is packed to stay in L2, and b is packed a few columns at a time, straight into L1.
 * The next data to be packed is prefetched between tiles, so loads overlap the arithmetic. A
 * half-precision weight is converted to float32 as it is packed, and a quantized one just before.
 *
 * In a *thin* GEMM, such as an expert's, each weight meets only a few dozen rows, and so the weight
 * needs about half of a core's bandwidth. That many prefetches between two tiles would fill the
 * core's miss buffers and stall it, so they are spread through each tile's loop.
 *
 * The same loops multiply pairs of bfloat16 (kernels/panels.h), if the including file names the
 * instruction as NATIVE_DOT_PAIRS(a, b, sum). */
#ifndef BS_BACKENDS_CPU_KERNELS_PACKED_H
#define BS_BACKENDS_CPU_KERNELS_PACKED_H

#include "backends/cpu/kernels/panels.h"
#include "backends/cpu/kernels/parts.h"
#include "backends/cpu/kernels/quantized.h"

/* The tile of c whose accumulators fill three quarters of the registers. */
enum { PANEL_VECTORS = 2, PANEL = PANEL_VECTORS * LANES, PANEL_ROWS = 3 * TILE_VECTORS };

#ifdef NATIVE_DOT_PAIRS
enum { HAS_PAIRS = true };
#else
enum { HAS_PAIRS = false };
#endif

/* sum + a * b, for vectors of cells. */
INLINE vec multiply_cells(vec a, vec b, vec sum, const bool in_pairs) {
#ifdef NATIVE_DOT_PAIRS
    if (in_pairs) return NATIVE_DOT_PAIRS((bits)a, (bits)b, sum);
#endif
    (void)in_pairs;
    return vec_fma(a, b, sum);
}

/* A pair may look like a NaN or a denormal, so it is moved as an integer. */
INLINE vec repeat_cell(const float *cell) {
    uint32_t value;
    memcpy(&value, cell, sizeof value);
    return (vec)(value + (bits){0});
}

static void pack_left(float *to, bs_matrix from, bool by_rows, bool in_pairs) {
    if (HAS_PAIRS && in_pairs)
        pack(to, from, by_rows, PANEL_ROWS, true, BS_FLOAT32);
    else
        pack(to, from, by_rows, PANEL_ROWS, false, BS_FLOAT32);
}

static void pack_right(float *to, bs_matrix from, bool by_rows, bool in_pairs) {
    if (HAS_PAIRS && in_pairs)
        WITH_CONSTANT_DTYPE(from.dtype, pack, to, from, by_rows, PANEL, true);
    else
        WITH_CONSTANT_DTYPE(from.dtype, pack, to, from, by_rows, PANEL, false);
}

typedef struct {
    float *c;
    const float *a, *b;
    int64_t stride, b_stride, depth, columns; /* the depth is in steps */
    float scale;
    bool adds, in_pairs;
} packed_tile;

INLINE void add_products(vec sums[PANEL_ROWS][PANEL_VECTORS], packed_tile t, bs_range depth,
                         const int rows) {
#pragma GCC unroll 4
    for (int64_t k = depth.first; k < depth.end; k++) {
#pragma GCC unroll 12
        for (int i = 0; i < rows; i++) {
            const vec left = repeat_cell(t.a + k * PANEL_ROWS + i);
#pragma GCC unroll 4
            for (int64_t j = 0; j < PANEL_VECTORS; j++)
                sums[i][j] = multiply_cells(left, vec_load(t.b + k * t.b_stride + j * LANES, LANES),
                                            sums[i][j], t.in_pairs);
        }
    }
}

enum { PREFETCH_STEPS = 128 / LANES };

/* `spread` is NULL, or a prefetcher to advance once in every PREFETCH_STEPS of the depth. */
INLINE void multiply_tile(packed_tile t, const int rows, int64_t stored_rows, prefetcher *spread) {
    vec sums[PANEL_ROWS][PANEL_VECTORS] = {0};
    for (int64_t i = 0; i < stored_rows; i++) {
        __builtin_prefetch(t.c + i * t.stride, 1);
        __builtin_prefetch(t.c + i * t.stride + bs_min(t.columns, PANEL) - 1, 1);
    }
    int64_t k = 0;
    for (; spread && k + PREFETCH_STEPS <= t.depth; k += PREFETCH_STEPS) {
        prefetch_some(spread);
        add_products(sums, t, (bs_range){k, k + PREFETCH_STEPS}, rows);
    }
    add_products(sums, t, (bs_range){k, t.depth}, rows);
#pragma GCC unroll 12
    for (int i = 0; i < rows; i++) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < PANEL_VECTORS; j++) {
            const int64_t left = t.columns - j * LANES;
            if (i >= stored_rows || left <= 0) continue;
            float *to = t.c + i * t.stride + j * LANES;
            const vec before = t.adds ? vec_load(to, left) : (vec){0};
            vec_store(to, vec_fma(sums[i][j], vec_all(t.scale), before), left);
        }
    }
}

INLINE void multiply_tiles(packed_tile t, int64_t rows, prefetcher ahead[2], prefetcher *spread) {
    for (; rows > 0; rows -= PANEL_ROWS) {
        prefetch_some(&ahead[0]);
        if (!spread) prefetch_some(&ahead[1]);
        if (rows > bs_min(8, PANEL_ROWS - 2))
            multiply_tile(t, PANEL_ROWS, bs_min(rows, PANEL_ROWS), spread);
        else if (rows > 4)
            multiply_tile(t, PANEL_ROWS - 4, rows, spread);
        else
            multiply_tile(t, 4, rows, spread);
        t.a += panel_floats(t.depth, PANEL_ROWS);
        t.c += rows > PANEL_ROWS ? PANEL_ROWS * t.stride : 0;
    }
}

INLINE void multiply_panel_as(packed_tile t, int64_t rows, prefetcher ahead[2], const bool is_thin,
                              const bool in_pairs) {
    prefetcher spread = ahead[1]; /* local, so that it stays in registers */
    t.in_pairs = in_pairs;        /* as constants */
    if (!is_thin || in_pairs) t.b_stride = PANEL;
    multiply_tiles(t, rows, ahead, is_thin ? &spread : NULL);
    if (is_thin) ahead[1] = spread;
}

/* If these two were inlined into their caller's loops, the accumulators could lose a register. */
static __attribute__((noinline)) void multiply_panel(packed_tile t, int64_t rows,
                                                     prefetcher ahead[2]) {
    if (HAS_PAIRS && t.in_pairs)
        multiply_panel_as(t, rows, ahead, false, true);
    else
        multiply_panel_as(t, rows, ahead, false, false);
}

static __attribute__((noinline)) void multiply_thin_panel(packed_tile t, int64_t rows,
                                                          prefetcher ahead[2]) {
    if (HAS_PAIRS && t.in_pairs)
        multiply_panel_as(t, rows, ahead, true, true);
    else
        multiply_panel_as(t, rows, ahead, true, false);
}

/* Whether c is the weight that a thin GEMM waits for: its gradient, over few tokens. A tile of few
 * rows does better to prefetch its own part of c. */
INLINE bool waits_for_c(const bs_gemm *p) {
    return p->a_transposed && p->adds && bs_gemm_depth(p) <= BS_MOST_THIN_ROWS && PANEL_ROWS > 8;
}

/* A forward GEMM gains from it well beyond a thin one's rows, as in a prefill's chunk. */
INLINE bool spreads_prefetches(const bs_gemm *p) {
    enum { MOST_FORWARD_ROWS = 256 };
    return p->c.rows <= (p->b_transposed ? MOST_FORWARD_ROWS : BS_MOST_THIN_ROWS) || waits_for_c(p);
}

/* A thin GEMM does not repay a copy of b that only brings its rows closer together, unless they are
 * so far apart that they would evict each other from L2. */
INLINE bool reads_b_in_place(const bs_gemm *p) {
    return p->c.rows <= BS_MOST_THIN_ROWS && !p->b_transposed && p->b.dtype == BS_FLOAT32 &&
           p->b.stride < 1024 && p->c.width % PANEL == 0;
}

static void multiply_parts(const bs_gemm *p, float *scratch, bool in_pairs) {
    const int64_t per_step = in_pairs ? 2 : 1;
    float *right = scratch, *left = scratch + bs_packed_right_floats(p);
    const part_shape shape = {
        {BS_PACKED_ROWS, PANEL_ROWS},
        {per_step * BS_PACKED_DEPTH, bs_right_unit(p, true, per_step * LANES)},
        {BS_PACKED_COLUMNS, bs_right_unit(p, false, PANEL)}};
    const bool is_thin = spreads_prefetches(p), in_place = !in_pairs && reads_b_in_place(p);
    prefetcher ahead[2] = {0};
    packed_part at = next_part(p, (packed_part){0}, shape);
    do {
        const int64_t rows = at.rows.end - at.rows.first,
                      depth = steps_of(at.depth.end - at.depth.first, in_pairs);
        const int64_t tiles = bs_divide_up(rows, PANEL_ROWS);
        if (at.columns.first == 0) {
            pack_left(left, left_of(p, at), p->a_transposed, in_pairs);
            ahead[0] = prefetcher_for(left_of(p, next_block(p, at, shape)),
                                      tiles * bs_divide_up(p->c.width, PANEL));
        }
        const packed_part next = next_part(p, at, shape);
        const bs_matrix c = bs_matrix_tile(&p->c, (bs_tile){at.rows, at.columns});
        const bs_matrix b = bs_unquantized(right_of(p, at), p, scratch, decode_matrix);
        if (!in_place) pack_right(right, b, !p->b_transposed, in_pairs);
        const int64_t calls = tiles * (is_thin ? bs_max(1, depth / PREFETCH_STEPS) : 1);
        ahead[1] = prefetcher_for(waits_for_c(p)
                                      ? bs_matrix_tile(&p->c, (bs_tile){next.rows, next.columns})
                                      : right_of(p, next),
                                  calls * bs_divide_up(c.width, PANEL));
        for (int64_t column = 0; column < c.width; column += PANEL) {
            const packed_tile t = {.c = (float *)c.data + column,
                                   .a = left,
                                   .b = in_place
                                            ? (const float *)b.data + column
                                            : right + column / PANEL * panel_floats(depth, PANEL),
                                   .stride = c.stride,
                                   .b_stride = in_place ? b.stride : PANEL,
                                   .depth = depth,
                                   .columns = c.width - column,
                                   .scale = p->scale,
                                   .adds = p->adds || at.depth.first > 0,
                                   .in_pairs = in_pairs};
            (is_thin ? multiply_thin_panel : multiply_panel)(t, rows, ahead);
        }
        at = next;
    } while (at.rows.first || at.depth.first || at.columns.first);
}

#ifdef NATIVE_TRANSPOSE /* without that instruction, it has not been measured to beat OpenBLAS */
static void multiply_packed(const bs_gemm *p, float *scratch) {
    multiply_parts(p, scratch, false);
}
#endif

#ifdef NATIVE_DOT_PAIRS
static void multiply_in_pairs(const bs_gemm *p, float *scratch) {
    multiply_parts(p, scratch, true);
}
#endif

#endif
