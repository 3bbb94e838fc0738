/* Checks one of our GEMM functions against float64, with exactly the scratch it is promised. */
#ifndef BS_TESTS_GEMM_CASES_H
#define BS_TESTS_GEMM_CASES_H

#include "backends/cpu/packed_gemm.h"
#include "guarded.h"

static inline double factor_element(bs_matrix matrix, bool transposed, int64_t i, int64_t j,
                                    bool rounds) {
    float value = (float)element_of(matrix, transposed ? j : i, transposed ? i : j);
    uint16_t half_precision;
    if (rounds) bs_convert_to_16_bits(&half_precision, &value, BS_BFLOAT16, 1);
    if (rounds) bs_convert_to_float32(&value, &half_precision, BS_BFLOAT16, 1);
    return value;
}

/* Checks about 200 elements of c against float64, and the rest only for being finite. */
static inline void check_sums(const bs_gemm *p, bool rounds) {
    const int64_t count = p->c.rows * p->c.width;
    for (int64_t i = 0; i < count; i++) {
        const int64_t row = i / p->c.width, column = i % p->c.width;
        REQUIRE(isfinite(element_of(p->c, row, column)));
        if (i < count - 1 && bs_random_fold(0, i) % (uint64_t)count > 200) continue;
        double sum = 0;
        for (int64_t k = 0; k < bs_gemm_depth(p); k++)
            sum += factor_element(p->a, p->a_transposed, row, k, rounds) *
                   factor_element(p->b, p->b_transposed, k, column, rounds);
        REQUIRE(fabs(element_of(p->c, row, column) - (p->adds + p->scale * sum)) < 1e-4);
    }
}

/* `variant` chooses which operand is transposed, and whether c, which is then ones, is added to. */
static inline bs_gemm make_gemm(guarded_pool *pool, int64_t m, int64_t n, int64_t k, int variant,
                                bs_dtype b_type) {
    bs_gemm p = {.c = guarded_matrix(pool, m, n, BS_FLOAT32, BLANK),
                 .a_transposed = variant % 3 == 1,
                 .b_transposed = variant % 3 == 2,
                 .adds = variant % 2,
                 .scale = 0.5F};
    p.a = guarded_matrix(pool, p.a_transposed ? k : m, p.a_transposed ? m : k, BS_FLOAT32, RANDOM);
    p.b = guarded_weight(pool, p.b_transposed ? n : k, p.b_transposed ? k : n, b_type);
    for (int64_t i = 0; p.adds && i < m * n; i++) bs_row(&p.c, i / n)[i % n] = 1;
    return p;
}

/* With `rounds`, the reference rounds both factors to bfloat16. The sizes lie at and just past the
 * tile and block boundaries, where padding takes the most scratch. A thread's share of a GEMM may
 * be a single row or column. */
static inline void check_gemm_function(const char *name, bs_gemm_function *gemm_function,
                                       bool rounds) {
    static const int64_t sizes[][3] = {{1, 17, 17},    {17, 1, 33},   {17, 17, 17},  {53, 83, 205},
                                       {33, 65, 193},  {13, 64, 384}, {33, 40, 401}, {481, 17, 177},
                                       {528, 17, 192}, {535, 66, 33}, {512, 17, 384}};
    static const bs_dtype types[] = {BS_FLOAT32, BS_NF4, BS_FLOAT16, BS_SCALED_INT8, BS_BFLOAT16};
    for (int test = 0; test < 3 * BS_COUNT_OF(sizes); test++) {
        const int64_t m = sizes[test / 3][0], n = sizes[test / 3][1], k = sizes[test / 3][2];
        guarded_pool pool = {.seed = (uint64_t)test, .gap = test % 4};
        const bs_gemm p = make_gemm(&pool, m, n, k, test, types[(test + 4) % 5]);
        gemm_function(&p, guarded_scratch(&pool, bs_packed_floats(&p) * (int64_t)sizeof(float)));
        bs_set_message("%s, case %d", name, test);
        CHECK(guards_are_intact(&pool, &p.c, 1));
        check_sums(&p, rounds);
        guarded_release(&pool);
    }
}

/* The same for a multiply_skinny. Each side is short in turn, and the others end inside a tile, and
 * span several parts of b. */
static inline void check_skinny_function(bs_gemm_function *gemm_function) {
    static const int64_t sizes[][3] = {{1, 1, 1},     {29, 16, 530}, {53, 7, 1100}, {37, 64, 131},
                                       {31, 530, 16}, {9, 1099, 5},  {50, 131, 64}, {16, 96, 130},
                                       {3, 531, 70},  {45, 40, 40}};
    for (int test = 0; test < 6 * BS_COUNT_OF(sizes); test++) {
        const int64_t m = sizes[test / 6][0], n = sizes[test / 6][1], k = sizes[test / 6][2];
        guarded_pool pool = {.seed = (uint64_t)test, .gap = test % 4};
        const bs_gemm p = make_gemm(&pool, m, n, k, test, BS_FLOAT32);
        bs_set_message("skinny, case %d", test);
        gemm_function(
            &p, guarded_scratch(&pool, bs_max(bs_skinny_floats(&p), 1) * (int64_t)sizeof(float)));
        CHECK(guards_are_intact(&pool, &p.c, 1));
        check_sums(&p, false);
        guarded_release(&pool);
    }
}

/* The same for a multiply_in_quads, whose rows end at each place in a tile. */
static inline void check_quads_function(bs_gemm_function *gemm_function) {
    static const int64_t sizes[][3] = {{1, 8, 4},     {17, 8, 36},   {22, 24, 516},
                                       {27, 16, 512}, {36, 40, 100}, {BS_MOST_THIN_ROWS, 8, 1028},
                                       {30, 8, 1540}};
    for (int test = 0; test < 2 * BS_COUNT_OF(sizes); test++) {
        const int64_t m = sizes[test / 2][0], n = sizes[test / 2][1], k = sizes[test / 2][2];
        guarded_pool pool = {.seed = (uint64_t)test, .gap = test % 3};
        bs_gemm p = {.c = guarded_matrix(&pool, m, n, BS_FLOAT32, BLANK),
                     .b_transposed = true,
                     .adds = test % 2,
                     .scale = 0.5F};
        p.a = guarded_matrix(&pool, m, k, BS_FLOAT32, RANDOM);
        p.b = guarded_matrix(&pool, n, k, BS_FLOAT32, RANDOM);
        for (int64_t i = 0; p.adds && i < m * n; i++) bs_row(&p.c, i / n)[i % n] = 1;
        bs_set_message("quads, case %d", test);
        CHECK(bs_fits_quads(&p));
        gemm_function(&p, guarded_scratch(&pool, bs_quads_floats(&p) * (int64_t)sizeof(float)));
        CHECK(guards_are_intact(&pool, &p.c, 1));
        check_sums(&p, false);
        guarded_release(&pool);
    }
}

#endif
