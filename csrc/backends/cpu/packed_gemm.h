/* The description of a GEMM, which our CPU kernels and the BLAS wrapper both take. */
#ifndef BS_BACKENDS_CPU_PACKED_GEMM_H
#define BS_BACKENDS_CPU_PACKED_GEMM_H

#include "backends/cpu/share.h"

/* c [m, n] = scale * a [m, k] b [k, n], or with `adds`, +=. a and b may be stored transposed, and b
 * may be half precision. */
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

static inline int64_t bs_packed_floats(const bs_gemm *p) {
    const int64_t depth = bs_min(bs_gemm_depth(p), BS_PACKED_DEPTH) + 18;
    return bs_packed_right_floats(p) + depth * (bs_min(p->c.rows, BS_PACKED_ROWS) + 31);
}

/* A GEMM with this few rows is *thin*: moving its weight costs much of its time. kernels/quads.h
 * packs all such rows, at most BS_THIN_DEPTH of the depth at a time. */
enum { BS_MOST_THIN_ROWS = 96, BS_THIN_DEPTH = 512 };

static inline bool bs_fits_quads(const bs_gemm *p) {
    return p->b_transposed && !p->a_transposed && p->b.dtype == BS_FLOAT32 &&
           p->c.rows <= BS_MOST_THIN_ROWS && p->c.width % 8 == 0 && p->a.width % 4 == 0;
}

/* The scratch of kernels/quads.h, for up to this GEMM's rows. */
static inline int64_t bs_quads_floats(const bs_gemm *p) {
    return bs_round_up(bs_min(p->c.rows, BS_MOST_THIN_ROWS), 4) * bs_min(p->a.width, BS_THIN_DEPTH);
}

#endif
