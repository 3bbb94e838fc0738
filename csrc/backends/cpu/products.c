#include "backends/cpu/products.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "backends/cpu/cpu.h"
#include "backends/cpu/isa.h"

enum { ROW_MAJOR = 101, AS_STORED = 111, TRANSPOSED = 112 }; /* CBLAS's constants */

/* A weight of 16 bits is widened a panel at a time, which the BLAS then reads from the cache. It
 * packs the other factor again for each panel, so narrower panels would cost more. */
enum { PANEL_COLUMNS = 512, PANEL_DEPTH = 256 };

typedef void (*sgemm_function)(int layout, int a_form, int b_form, int m, int n, int k, float alpha,
                               const float *a, int a_stride, const float *b, int b_stride,
                               float beta, float *c, int c_stride);

static _Atomic(sgemm_function) sgemm;
static int (*set_mkl_threads_here)(int threads); /* per thread: other users of MKL keep theirs */

bs_status bs_cpu_load_blas(const char *path) {
    if (bs_blas_is_loaded()) return BS_OK;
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
    if (set_openblas_threads) set_openblas_threads(1);
    atomic_store(&sgemm, found);
    return BS_OK;
}

bool bs_blas_is_loaded(void) {
    return atomic_load(&sgemm) != NULL;
}

/* c [m, n] = scale * a [m, k] b [k, n] + keep * c, where a factor may be stored transposed. */
typedef struct {
    bs_matrix c, a, b;
    int a_form, b_form;
    float keep;
} product;

static int64_t depth_of(const product *p) {
    return p->a_form == AS_STORED ? p->a.width : p->a.rows;
}

static bs_matrix factor_tile(const bs_matrix *factor, int form, bs_range rows, bs_range columns) {
    return bs_matrix_tile(factor,
                          form == AS_STORED ? (bs_tile){rows, columns} : (bs_tile){columns, rows});
}

/* The terms in `depth` of one tile of c. Those after the first add to what is there. */
static product part_of(const product *p, bs_tile tile, bs_range depth) {
    return (product){.c = bs_matrix_tile(&p->c, tile),
                     .a = factor_tile(&p->a, p->a_form, tile.rows, depth),
                     .b = factor_tile(&p->b, p->b_form, depth, tile.columns),
                     .a_form = p->a_form,
                     .b_form = p->b_form,
                     .keep = depth.first == 0 ? p->keep : 1};
}

static void call_blas(const bs_share *share, product p) {
    if (set_mkl_threads_here) set_mkl_threads_here(1);
    atomic_load (&sgemm)(ROW_MAJOR, p.a_form, p.b_form, (int)p.c.rows, (int)p.c.width,
                         (int)depth_of(&p), (float)share->launch->settings.scale, p.a.data,
                         (int)p.a.stride, p.b.data, (int)p.b.stride, p.keep, p.c.data,
                         (int)p.c.stride);
}

static int64_t panel_scratch(const bs_launch *launch) {
    const bs_matrix *weight = &launch->in[1];
    if (weight->dtype == BS_FLOAT32) return 0;
    return bs_min(bs_size_multiply(weight->rows, weight->width),
                  (int64_t)PANEL_COLUMNS * PANEL_DEPTH);
}

static void multiply_by_panels(const bs_share *share, const product *p, bs_tile own) {
    float *scratch = bs_share_scratch(share, share->thread);
    const int64_t depth = depth_of(p);
    for (int64_t column = own.columns.first; column < own.columns.end; column += PANEL_COLUMNS) {
        const bs_tile tile = {own.rows, {column, bs_min(column + PANEL_COLUMNS, own.columns.end)}};
        for (int64_t k = 0; k < depth; k += PANEL_DEPTH) {
            product part = part_of(p, tile, (bs_range){k, bs_min(k + PANEL_DEPTH, depth)});
            const bs_matrix panel = bs_matrix_make(scratch, part.b.rows, part.b.width, BS_FLOAT32);
            share->isa->convert(panel, part.b);
            part.b = panel;
            call_blas(share, part);
        }
    }
}

/* Each thread packs the whole of the factor that is not split, so split the longer side. */
static bs_tile own_tile(const bs_share *share, const bs_matrix *c) {
    bs_tile own = {.rows.end = c->rows, .columns.end = c->width};
    if (c->rows > c->width)
        own.rows = bs_share_range(share, c->rows, 16);
    else
        own.columns = bs_share_range(share, c->width, 16);
    return own;
}

static void multiply(const bs_share *share, product p) {
    const bs_tile own = own_tile(share, &p.c);
    if (own.rows.first == own.rows.end || own.columns.first == own.columns.end) return;
    if (p.b.dtype == BS_FLOAT32)
        call_blas(share, part_of(&p, own, (bs_range){0, depth_of(&p)}));
    else
        multiply_by_panels(share, &p, own);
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
    const float keep = bias || share->launch->settings.adds ? 1 : 0;
    multiply(share, (product){*y, in[0], in[1], AS_STORED, TRANSPOSED, keep});
}

static void linear_backward_input(const bs_share *share) {
    const bs_matrix *dx = &share->launch->out[0], *in = share->launch->in;
    multiply(share, (product){*dx, in[0], in[1], AS_STORED, AS_STORED, .keep = 0});
}

static void linear_backward_weight(const bs_share *share) {
    const bs_matrix *out = share->launch->out, *dy = &share->launch->in[0];
    if (out[0].data)
        multiply(share,
                 (product){out[0], *dy, share->launch->in[1], TRANSPOSED, AS_STORED, .keep = 1});

    float *d_bias = bs_row(&out[1], 0);
    if (!d_bias) return;
    const bs_range columns = bs_share_range(share, dy->width, 16);
    for (int64_t row = 0; row < dy->rows; row++) {
        const float *terms = bs_row(dy, row);
        for (int64_t column = columns.first; column < columns.end; column++)
            d_bias[column] += terms[column];
    }
}

const bs_cpu_kernel *bs_product_kernel(bs_op_kind kind) {
    static const bs_cpu_kernel kernels[BS_OP_COUNT] = {
        [BS_OP_LINEAR] = {.phases = {linear}, .scratch_floats = panel_scratch},
        [BS_OP_LINEAR_BACKWARD_INPUT] = {.phases = {linear_backward_input},
                                         .scratch_floats = panel_scratch},
        [BS_OP_LINEAR_BACKWARD_WEIGHT] = {.phases = {linear_backward_weight}},
    };
    return kernels[kind].phases[0] ? &kernels[kind] : NULL;
}
