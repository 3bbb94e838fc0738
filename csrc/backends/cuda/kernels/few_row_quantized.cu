/* LINEAR, or in a `grouped` variant GROUPED_LINEAR, for a few rows and a quantized weight, which is
 * decoded in registers. x has the variant's type and aligned rows, and K is a multiple of 64.
 *
 * A block takes 16 rows of the weight, and its warps take steps along them in turn. In a step, lane
 * 4 r + c has chunk c of rows r and r + 8, so four lanes read 128 neighbouring bytes of a row. That
 * is already an operand for tensor cores: the order of a sum's terms is free, as long as x has the
 * same order. */
#include "backends/cuda/kernels/grouped.cuh"

constexpr bool on_tensor_cores = variant.type != BS_KERNEL_FLOAT32 &&
                                 architecture >= (variant.type == BS_KERNEL_BFLOAT16 ? 80 : 75);
/* Before sm_80, rounding to float16 takes an instruction of an eighth of the usual rate for each
 * weight, so one row is quicker without tensor cores. */
constexpr bool rounds_slowly = architecture < 80;
constexpr int tile_rows = on_tensor_cores ? int{BS_FEW_TENSOR_ROWS} : int{BS_FEW_ROWS};
constexpr int row_lanes = BS_QUANTIZED_STEP_BYTES / BS_BLOCK_BYTES, lane_columns = 2;
static_assert(BS_WARP / row_lanes * lane_columns == BS_FEW_ROW_COLUMNS, "a warp covers a tile");

/* One warp's partial sums. */
using Share = float[tile_rows][BS_FEW_ROW_COLUMNS];

struct Chunks {
    Chunk at[lane_columns];
};

/* The column of the tile, and so the row of the weight, of one of this lane's chunks. */
BS_DEVICE_FUNCTION int own_column(int index) {
    return lane_in_warp() / row_lanes + index * (BS_WARP / row_lanes);
}

BS_DEVICE_FUNCTION bs_rows x_of(const Work &work) {
    return {work.left.data, work.left.stride, variant.type};
}

/* The weights are rounded to x's type, as in a large GEMM. Lanes 4 r to 4 r + 3 load row r of x. */
template <bool int8, bool float16 = variant.type == BS_KERNEL_FLOAT16> struct TensorSums {
    static constexpr int groups = chunk_weights<int8> / BS_WIDE_GROUP;
    static constexpr bool loads_ahead = true;
    float at[4] = {};
    Words<4> x[groups] = {};

    BS_DEVICE_FUNCTION void start_step(const Work &work, int depth) {
        const Place<1> first = {own_column(0), depth};
        if (first.row >= work.rows) return;
        const auto *own = reinterpret_cast<const Words<4> *>(address_of<short>(x_of(work), first));
        Place<groups>{}.each([&](int group) { x[group] = own[group]; });
    }

    BS_DEVICE_FUNCTION void add_step(const Chunks &chunks, const Levels &levels) {
        Place<groups>{}.each([&](int group) {
            const Words<4> upper = chunks.at[0].pairs<int8>(levels, group);
            const Words<4> lower = chunks.at[1].pairs<int8>(levels, group);
            Place<2>{}.each([&](int half) {
                const int i = 2 * half;
                const unsigned a[4] = {upper.at[i], lower.at[i], upper.at[i + 1], lower.at[i + 1]};
                multiply_add<float16>(at, a, x[group].at[i], x[group].at[i + 1]);
            });
        });
    }

    BS_DEVICE_FUNCTION void finish(Share &share) const {
        Place<4>{}.each([&](int i) {
            share[lane_in_warp() % row_lanes * 2 + i % 2][own_column(i / 2)] = at[i];
        });
    }
};

/* Eight elements of the variant's type. Unlike load(), it has no test for an absent matrix. */
BS_DEVICE_FUNCTION Group<BS_WIDE_GROUP> load_group(const void *row, int group) {
    constexpr int count = variant.type == BS_KERNEL_FLOAT32 ? BS_WIDE_GROUP : BS_WIDE_GROUP / 2;
    const auto words = static_cast<const Words<count> *>(row)[group];
    Fetched<BS_WIDE_GROUP> fetched = {{}, variant.type};
    Place<count>{}.each([&](int i) { fetched.words.at[i] = words.at[i]; });
    return to_float32(fetched);
}

/* Float32 arithmetic, which scales a chunk's sum instead of its weights. Every lane loads each row
 * of x. If x has fewer than `rows`, its last is repeated. */
template <bool int8, int rows> struct PlainSums {
    static constexpr bool loads_ahead = rows == 1; /* more rows need the registers */
    float at[rows][lane_columns] = {};
    const void *x[rows] = {};

    BS_DEVICE_FUNCTION void start_step(const Work &work, int depth) {
        Place<rows>{}.each([&](int row) {
            x[row] = from_corner(x_of(work), lesser(row, work.rows - 1), depth).data;
        });
    }

    BS_DEVICE_FUNCTION void add_step(const Chunks &chunks, const Levels &levels) {
        float sums[rows][lane_columns] = {};
        Place<chunk_weights<int8> / BS_WIDE_GROUP>{}.each([&](int group) {
            const Group<BS_WIDE_GROUP> weights[] = {chunks.at[0].unscaled<int8>(levels, group),
                                                    chunks.at[1].unscaled<int8>(levels, group)};
            Place<rows>{}.each([&](int row) {
                const auto own = load_group(x[row], group);
                Place<BS_WIDE_GROUP * lane_columns>{}.each([&](int i) {
                    const int column = i % lane_columns, k = i / lane_columns;
                    sums[row][column] += own.at[k] * weights[column].at[k];
                });
            });
        });
        Place<rows * lane_columns>{}.each([&](int i) {
            const int row = i / lane_columns, column = i % lane_columns;
            at[row][column] += sums[row][column] * scaled<int8>(1, chunks.at[column].scale);
        });
    }

    BS_DEVICE_FUNCTION void finish(Share &share) const {
        Place<rows * lane_columns>{}.each([&](int i) {
            const int row = i / lane_columns, column = i % lane_columns;
            const float sum = reduce_lanes<row_lanes>(at[row][column], Add());
            if (lane_in_warp() % row_lanes == 0) share[row][own_column(column)] = sum;
        });
    }
};

/* The whole block calls it. No load has a condition: a lane beyond the weight's last row repeats
 * that row, and a lane beyond the end of a row repeats the last chunk with a scale of 0. */
template <bool int8, class Sums>
BS_DEVICE_FUNCTION void sweep(Share &share, const Work &work, const bs_row_layout &layout) {
    constexpr int weights = chunk_weights<int8>;
    const bs_rows weight = {work.right.data, work.right.stride,
                            int8 ? BS_KERNEL_INT8 : BS_KERNEL_NF4};
    const QuantizedRow upper(weight, layout, lesser(own_column(0), work.columns - 1));
    const QuantizedRow lower(weight, layout, lesser(own_column(1), work.columns - 1));
    const auto own_depth = [&](int first) { return first + lane_in_warp() % row_lanes * weights; };
    const auto inside = [&](int first) { return lesser(own_depth(first), work.depth - weights); };
    const auto fetch_step = [&](int first) {
        return Chunks{{upper.fetch_chunk(inside(first)), lower.fetch_chunk(inside(first))}};
    };

    const int stride = static_cast<int>(blockDim.x / BS_WARP) * row_lanes * weights;
    int first = warp_in_block() * row_lanes * weights;
    Chunks next = fetch_step(first);
    const Levels &levels = share_levels(work.right.type);
    Sums sums;
#pragma unroll 1
    for (; first < work.depth; first += stride) {
        Chunks chunks = next;
        if (own_depth(first) >= work.depth) chunks.at[0].scale = chunks.at[1].scale = 0;
        /* The loads of x come first, so that they do not queue behind the next weights. */
        sums.start_step(work, inside(first));
        const bool continues = first + stride < work.depth;
        if (Sums::loads_ahead && continues) next = fetch_step(first + stride);
        __syncwarp(); /* or the compiler would delay the loads, to save registers */
        sums.add_step(chunks, levels);
        if (!Sums::loads_ahead && continues) next = fetch_step(first + stride);
    }
    sums.finish(share);
}

template <bool int8>
BS_DEVICE_FUNCTION void multiply(Share &share, const Work &work, const bs_row_layout &layout) {
    if constexpr (!on_tensor_cores || rounds_slowly) {
        if (work.rows == 1) return sweep<int8, PlainSums<int8, 1>>(share, work, layout);
    }
    if constexpr (on_tensor_cores) {
        sweep<int8, TensorSums<int8>>(share, work, layout);
    } else {
        sweep<int8, PlainSums<int8, tile_rows>>(share, work, layout);
    }
}

/* The tiles of rows that read the same weights are neighbours in the grid. */
BS_DEVICE_FUNCTION Work find_dense_work(const bs_grouped_arguments &a) {
    const int row = static_cast<int>(blockIdx.x % a.row_tiles) * tile_rows;
    const int column = static_cast<int>(blockIdx.x / a.row_tiles) * BS_FEW_ROW_COLUMNS;
    return {from_corner(a.out, row, column),
            from_corner(a.left, row, 0),
            weight_from_corner(a, column, 0),
            lesser(tile_rows, a.rows - row),
            lesser<int>(BS_FEW_ROW_COLUMNS, a.outer - column),
            a.inner,
            column};
}

BS_KERNEL(BS_BLOCK, 2) bs_few_row_quantized_linear(const bs_grouped_arguments a) {
    __shared__ Share shares[BS_BLOCK_WARPS];
    const Work work = variant.grouped ? find_work<Form::forward, tile_rows, BS_FEW_ROW_COLUMNS>(a)
                                      : find_dense_work(a);
    if (work.rows == 0) return;
    if (work.right.type == BS_KERNEL_INT8) {
        multiply<true>(shares[warp_in_block()], work, a.layout);
    } else {
        multiply<false>(shares[warp_in_block()], work, a.layout);
    }
    __syncthreads();

    const int threads = static_cast<int>(blockDim.x);
#pragma unroll 1
    for (int i = thread_in_block(); i < work.rows * BS_FEW_ROW_COLUMNS; i += threads) {
        const Place<1> place = {i / BS_FEW_ROW_COLUMNS, i % BS_FEW_ROW_COLUMNS};
        if (place.column >= work.columns) continue;
        const float before = a.bias ? a.bias[work.first_column + place.column]
                                    : load(present_if(a.adds, work.out), place).at[0];
        float sum = 0;
#pragma unroll 1
        for (int warp = 0; warp < threads / BS_WARP; warp++)
            sum += shares[warp][place.row][place.column];
        store_sums(work.out, place, a.scale, {{sum}}, {{before}});
    }
}
