/* The description of a GEMM, which our CPU kernels and the BLAS wrapper both take. */
#ifndef BS_BACKENDS_CPU_PACKED_GEMM_H
#define BS_BACKENDS_CPU_PACKED_GEMM_H

#include "backends/cpu/share.h"
#include "base/quantized_rows.h"

/* c [m, n] = scale * a [m, k] b [k, n], or with `adds`, +=. a and b may be stored transposed, and b
 * may be half precision or quantized. */
struct bs_gemm {
    bs_matrix c, a, b;
    bool a_transposed, b_transposed, adds;
    float scale;
};

static inline int64_t bs_gemm_depth(const bs_gemm *p) {
    return p->a_transposed ? p->a.rows : p->a.width;
}

/* kernels/packed.h works on blocks of a, and groups of b's columns, of at most these sizes. */
enum { BS_PACKED_ROWS = 528, BS_PACKED_DEPTH = 192, BS_PACKED_COLUMNS = 64 };

/* The scratch holds one block of a and one group of b's columns, padded for any tile size. In
 * bfloat16, twice the depth fits. */
static inline int64_t bs_packed_right_floats(const bs_gemm *p) {
    const int64_t columns = bs_round_up(bs_min(p->c.width, BS_PACKED_COLUMNS), 32);
    return bs_round_up(bs_min(bs_gemm_depth(p), BS_PACKED_DEPTH), 16) * columns;
}

static inline int64_t bs_packed_left_floats(const bs_gemm *p) {
    const int64_t depth = bs_min(bs_gemm_depth(p), BS_PACKED_DEPTH) + 18;
    return bs_round_up(depth * (bs_min(p->c.rows, BS_PACKED_ROWS) + 31), 16);
}

/* After those two, it holds a quantized b's group of columns as floats, until they are packed. */
static inline int64_t bs_packed_floats(const bs_gemm *p) {
    const int64_t right = bs_packed_right_floats(p);
    return right + bs_packed_left_floats(p) + (bs_dtype_is_quantized(p->b.dtype) ? 2 * right : 0);
}

/* Returns a tile of b, which is decoded into the scratch if it is quantized. */
static inline bs_matrix bs_unquantized(bs_matrix tile, const bs_gemm *p, float *scratch,
                                       void (*convert)(bs_matrix to, bs_matrix from)) {
    if (!bs_dtype_is_quantized(tile.dtype)) return tile;
    float *spare = scratch + bs_packed_right_floats(p) + bs_packed_left_floats(p);
    const bs_matrix decoded = bs_matrix_make(spare, tile.rows, tile.width, BS_FLOAT32);
    convert(decoded, tile);
    return decoded;
}

/* The multiple at which to cut the depth or the columns: `unit`, or along a quantized row, a block.
 */
static inline int64_t bs_right_unit(const bs_gemm *p, bool is_depth, int64_t unit) {
    return bs_dtype_is_quantized(p->b.dtype) && is_depth == p->b_transposed ? BS_BLOCK_WEIGHTS
                                                                            : unit;
}

/* kernels/skinny.h takes this many rows of a transposed a at a time. */
enum { BS_SKINNY_TRANSPOSED_DEPTH = 64 };

/* The part of b that it works on: all of it, padded, or as much as stays in L1. */
static inline int64_t bs_skinny_part_floats(const bs_gemm *p) {
    const int64_t most = 4096;
    const int64_t rows =
        p->a_transposed ? bs_min(p->b.rows, BS_SKINNY_TRANSPOSED_DEPTH) : p->b.rows;
    return bs_min(bs_size_multiply(bs_round_up(rows, 16), bs_round_up(p->b.width, 16)), most);
}

/* Its scratch, which holds that part if b has to be packed. */
static inline int64_t bs_skinny_floats(const bs_gemm *p) {
    return p->b_transposed || p->c.width % 16 ? bs_skinny_part_floats(p) : 0;
}

/* A GEMM with this few rows is *thin*: moving its weight costs much of its time. kernels/quads.h
 * packs all such rows, and as much of their depth as BS_THIN_FLOATS holds. With few rows that is
 * all of it, so the weight is read in order. */
enum { BS_MOST_THIN_ROWS = 96, BS_THIN_FLOATS = 512 * BS_MOST_THIN_ROWS };

static inline bool bs_fits_quads(const bs_gemm *p) {
    return p->b_transposed && !p->a_transposed && p->b.dtype == BS_FLOAT32 &&
           p->c.rows <= BS_MOST_THIN_ROWS && p->c.width % 8 == 0 && p->a.width % 4 == 0;
}

/* The scratch of kernels/quads.h, for up to this GEMM's rows. */
static inline int64_t bs_quads_floats(const bs_gemm *p) {
    return bs_min(bs_round_up(bs_min(p->c.rows, BS_MOST_THIN_ROWS), 4) * p->a.width,
                  BS_THIN_FLOATS);
}

#endif
