#include "backends/cpu/products.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>

#include "backends/cpu/cpu.h"

enum { ROW_MAJOR = 101, AS_STORED = 111, TRANSPOSED = 112 }; /* CBLAS's constants */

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
    const bs_matrix *c, *a, *b;
    int a_form, b_form;
    float keep;
} product;

typedef struct {
    bs_range rows, columns;
} tile;

/* Each thread packs the whole of the factor that is not split, so split the longer side. */
static tile own_tile(const bs_share *share, const bs_matrix *c) {
    tile own = {.rows.end = c->rows, .columns.end = c->width};
    if (c->rows > c->width)
        own.rows = bs_share_range(share, c->rows, 16);
    else
        own.columns = bs_share_range(share, c->width, 16);
    return own;
}

static void multiply(const bs_share *share, product p) {
    const tile own = own_tile(share, p.c);
    const int64_t row = own.rows.first, column = own.columns.first;
    if (row == own.rows.end || column == own.columns.end) return;
    const float *a = p.a_form == AS_STORED ? bs_row(p.a, row) : bs_row(p.a, 0) + row;
    const float *b = p.b_form == AS_STORED ? bs_row(p.b, 0) + column : bs_row(p.b, column);
    const int64_t depth = p.a_form == AS_STORED ? p.a->width : p.a->rows;
    if (set_mkl_threads_here) set_mkl_threads_here(1);
    atomic_load (&sgemm)(ROW_MAJOR, p.a_form, p.b_form, (int)(own.rows.end - row),
                         (int)(own.columns.end - column), (int)depth,
                         (float)share->launch->settings.scale, a, (int)p.a->stride, b,
                         (int)p.b->stride, p.keep, bs_row(p.c, row) + column, (int)p.c->stride);
}

static void linear(const bs_share *share) {
    const bs_matrix *y = &share->launch->out[0], *in = share->launch->in;
    const float *bias = bs_row(&in[2], 0);
    if (bias) {
        const tile own = own_tile(share, y);
        for (int64_t row = own.rows.first; row < own.rows.end; row++)
            memcpy(bs_row(y, row) + own.columns.first, bias + own.columns.first,
                   (size_t)(own.columns.end - own.columns.first) * sizeof *bias);
    }
    multiply(share, (product){y, &in[0], &in[1], AS_STORED, TRANSPOSED, .keep = bias ? 1 : 0});
}

static void linear_backward_input(const bs_share *share) {
    const bs_matrix *dx = &share->launch->out[0], *in = share->launch->in;
    multiply(share, (product){dx, &in[0], &in[1], AS_STORED, AS_STORED, .keep = 0});
}

static void linear_backward_weight(const bs_share *share) {
    const bs_matrix *out = share->launch->out, *dy = &share->launch->in[0];
    multiply(share,
             (product){&out[0], dy, &share->launch->in[1], TRANSPOSED, AS_STORED, .keep = 1});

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
        [BS_OP_LINEAR] = {.run = linear},
        [BS_OP_LINEAR_BACKWARD_INPUT] = {.run = linear_backward_input},
        [BS_OP_LINEAR_BACKWARD_WEIGHT] = {.run = linear_backward_weight},
    };
    return kernels[kind].run ? &kernels[kind] : NULL;
}
