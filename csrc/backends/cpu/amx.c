/* Large GEMMs in bfloat16 on AMX, the matrix unit of Intel's processors.
 *
 * AMX has eight tile registers of 16 rows of 64 bytes. One instruction multiplies two tiles of
 * *pairs*, and adds the result to a tile of 16 x 16 float32 accumulators. A pair is two bfloat16
 * neighbours along the depth (k). Each row of the left tile holds a row of a, and each row of the
 * right tile holds two interleaved rows of b. Here four tiles hold accumulators, two hold a, and
 * two hold b. */
#include "backends/cpu/isa.h"

#include <stddef.h>

#if defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#include <cpuid.h>
#include <immintrin.h>
#include <math.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

BS_BEGIN_TARGET("avx512f,avx512bw,avx512bf16")
#include "backends/cpu/avx512.h"
#include "backends/cpu/kernels/half.h"
#include "backends/cpu/kernels/parts.h"

/* A *strip* is two tiles' worth of a's rows or b's columns, packed one depth step at a time. */
enum { STRIP = 2 * LANES, STEP = 2 * LANES, STEP_VECTORS = 2 * LANES };

/* These use assembly because the intrinsics do not tell the compiler that they access memory. */
#define LOAD_TILE(instruction, tile, from)                                                         \
    __asm__ volatile(instruction " (%0,%1,1), %%tmm" #tile : : "r"(from), "r"(64L) : "memory")
#define STORE_TILE(tile, to)                                                                       \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"(64L) : "memory")
#define MULTIPLY_TILES(sums, left, right)                                                          \
    __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums : :)

INLINE vec load_at(const bs_matrix *from, int64_t row, int64_t column, const bs_dtype dtype) {
    if (row >= from->rows || column >= from->width) return (vec){0};
    const int64_t index = row * from->stride + column, left = from->width - column;
    if (dtype == BS_FLOAT32) return vec_load((const float *)from->data + index, left);
    const halves stored = (halves)_mm512_castsi512_si256(_mm512_maskz_loadu_epi16(
        FIRST_LANES(bs_min(left, LANES)), element_address(from->data, index, dtype)));
    return dtype == BS_FLOAT16 ? from_float16(stored) : from_bfloat16(stored);
}

INLINE __m512i round_both(vec low, vec high) {
    return (__m512i)_mm512_cvtne2ps_pbh(high, low);
}

/* Packs the tile at (row, column) of the source, with zeros beyond the source's edges. */
INLINE void pack_tile(vec *to, const bs_matrix *from, int64_t row, int64_t column,
                      const bool by_rows, const bool is_left, const bs_dtype dtype) {
    const __m512i interleaved = (__m512i)(lane_numbers() | (lane_numbers() + LANES) << 16);
    vec tile[LANES];
#pragma GCC unroll 2
    for (int64_t i = 0; i < LANES; i++) {
        if (by_rows)
            tile[i] = (vec)_mm512_permutexvar_epi16(
                interleaved, round_both(load_at(from, row + 2 * i, column, dtype),
                                        load_at(from, row + 2 * i + 1, column, dtype)));
        else
            tile[i] = (vec)round_both(load_at(from, row + i, column, dtype),
                                      load_at(from, row + i, column + LANES, dtype));
    }
    if (by_rows == is_left) vec_transpose(tile);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) vec_store((float *)(to + i), tile[i], LANES);
}

/* Packs a source of [depth, side] if `by_rows`, else of [side, depth], reading it in order. */
INLINE void pack_strips(vec *to, bs_matrix from, const bool by_rows, const bool is_left,
                        const bs_dtype dtype) {
    const int64_t steps = bs_divide_up(by_rows ? from.rows : from.width, STEP);
    for (int64_t row = 0; row < bs_round_up(from.rows, STRIP); row += by_rows ? STEP : LANES) {
        for (int64_t column = 0; column < bs_round_up(from.width, STRIP);
             column += by_rows ? LANES : STEP) {
            const int64_t side = by_rows ? column : row, step = (by_rows ? row : column) / STEP;
            pack_tile(to + (side / STRIP * steps + step) * STEP_VECTORS + side % STRIP, &from, row,
                      column, by_rows, is_left, dtype);
        }
    }
}

static void pack_left(vec *to, bs_matrix from, bool by_rows) {
    if (by_rows)
        pack_strips(to, from, true, true, BS_FLOAT32);
    else
        pack_strips(to, from, false, true, BS_FLOAT32);
}

static void pack_right(vec *to, bs_matrix from, bool by_rows) {
    if (by_rows)
        WITH_CONSTANT_DTYPE(from.dtype, pack_strips, to, from, true, false);
    else
        WITH_CONSTANT_DTYPE(from.dtype, pack_strips, to, from, false, false);
}

typedef struct {
    const vec *left, *right;
    int64_t steps;
    float scale;
    bool adds;
} strip_gemm;

/* The right strip stays in L1, so the left strip is loaded with a non-temporal hint. */
INLINE void multiply_strips(vec sums[4][LANES], strip_gemm s, prefetcher ahead[3]) {
    __asm__ volatile("tilezero %%tmm0\n tilezero %%tmm1\n tilezero %%tmm2\n tilezero %%tmm3" : :);
    for (int64_t step = 0; step < s.steps; step++) {
        const vec *left = s.left + step * STEP_VECTORS, *right = s.right + step * STEP_VECTORS;
        LOAD_TILE("tileloaddt1", 4, left);
        LOAD_TILE("tileloadd", 6, right);
        MULTIPLY_TILES(0, 4, 6);
        LOAD_TILE("tileloadd", 7, right + LANES);
        MULTIPLY_TILES(1, 4, 7);
        LOAD_TILE("tileloaddt1", 5, left + LANES);
        MULTIPLY_TILES(2, 5, 6);
        MULTIPLY_TILES(3, 5, 7);
#pragma GCC unroll 3
        for (int i = 0; i < 3; i++) prefetch_some(&ahead[i]);
    }
    STORE_TILE(0, sums[0]);
    STORE_TILE(1, sums[1]);
    STORE_TILE(2, sums[2]);
    STORE_TILE(3, sums[3]);
}

/* Computes one strip of c's columns. */
INLINE void multiply_columns(bs_matrix c, strip_gemm s, prefetcher ahead[3]) {
    for (int64_t first = 0; first < c.rows; first += STRIP, s.left += s.steps * STEP_VECTORS) {
        vec sums[4][LANES];
        multiply_strips(sums, s, ahead);
        for (int64_t i = 0; i < bs_min(STRIP, c.rows - first); i++) {
#pragma GCC unroll 2
            for (int64_t j = 0; j < 2; j++) {
                const int64_t left = c.width - j * LANES;
                if (left <= 0) continue;
                float *to = bs_row(&c, first + i) + j * LANES;
                const vec before = s.adds ? vec_load(to, left) : (vec){0};
                vec_store(to, vec_fma(sums[i / LANES * 2 + j][i % LANES], vec_all(s.scale), before),
                          left);
            }
        }
    }
}

static void configure_tiles(void) {
    struct {
        uint8_t palette, rest[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    for (int tile = 0; tile < 8; tile++) {
        shapes.row_bytes[tile] = sizeof(vec);
        shapes.rows[tile] = LANES;
    }
    __asm__ volatile("ldtilecfg %0" : : "m"(shapes));
}

static void multiply_on_tiles(const bs_gemm *p, float *scratch) {
    vec *right = (vec *)scratch, *left = (vec *)(scratch + bs_packed_right_floats(p));
    const part_shape shape = {{BS_PACKED_ROWS - BS_PACKED_ROWS % STRIP, STRIP},
                              {(int64_t)2 * BS_PACKED_DEPTH, bs_right_unit(p, true, STEP)},
                              {BS_PACKED_COLUMNS, bs_right_unit(p, false, STRIP)}};
    prefetcher ahead[3] = {0};
    configure_tiles();
    packed_part at = next_part(p, (packed_part){0}, shape);
    do {
        const int64_t steps = bs_divide_up(at.depth.end - at.depth.first, STEP);
        const int64_t calls = steps * bs_divide_up(at.rows.end - at.rows.first, STRIP);
        if (at.columns.first == 0) {
            pack_left(left, left_of(p, at), p->a_transposed);
            ahead[0] = prefetcher_for(left_of(p, next_block(p, at, shape)),
                                      calls * bs_divide_up(p->c.width, STRIP));
        }
        const packed_part next = next_part(p, at, shape);
        const bs_matrix c = bs_matrix_tile(&p->c, (bs_tile){at.rows, at.columns});
        const int64_t strips = bs_divide_up(c.width, STRIP);
        pack_right(right, bs_unquantized(right_of(p, at), p, scratch, bs_isa_avx512.convert),
                   !p->b_transposed);
        ahead[1] = prefetcher_for(right_of(p, next), calls * strips);
        ahead[2] = prefetcher_for(bs_matrix_tile(&p->c, (bs_tile){next.rows, next.columns}),
                                  calls * strips);
        for (int64_t strip = 0; strip < strips; strip++)
            multiply_columns(bs_matrix_tile(&c, (bs_tile){{0, c.rows}, {strip * STRIP, c.width}}),
                             (strip_gemm){left, right + strip * steps * STEP_VECTORS, steps,
                                          p->scale, p->adds || at.depth.first > 0},
                             ahead);
        at = next;
    } while (at.rows.first || at.depth.first || at.columns.first);
    __asm__ volatile("tilerelease" : :); /* otherwise each context switch saves the tiles */
}
BS_END_TARGET

/* Linux gives the tiles only to a process that asks. */
bs_gemm_function *bs_amx_gemm(void) {
    enum { AMX_BF16 = 1 << 22, AMX_TILE = 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned eax, ebx, ecx, edx;
    const bool usable = __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & AMX_BF16) &&
                        (edx & AMX_TILE) &&
                        syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
    return usable ? multiply_on_tiles : NULL;
}
#else
bs_gemm_function *bs_amx_gemm(void) {
    return NULL;
}
#endif
