/* The grouped GEMMs on tensor cores. Both factors have the variant's type, all rows are aligned,
 * and K and N are multiples of 8. In a `quantized` variant the weight is decoded to that type on
 * its way into shared memory, and K is a multiple of 64.
 *
 * A block's four warps form a 2 × 2 square, and each keeps 64 × 64 sums in registers. The upper and
 * lower warps take bands of 16 rows in turn, so an expert's last, short tile costs only the bands
 * that it has. Each step takes 32 of the depth through shared memory, while the next step's loads
 * are in flight. */
#include "backends/cuda/kernels/fragments.cuh"
#include "backends/cuda/kernels/grouped.cuh"

constexpr int step_depth = 32, band_rows = 16, band_pair = 2 * band_rows;
using Sums = Accumulator<BS_TENSOR_WARP_TILE>;

/* The first row of this warp's band, among the rows of a pair of bands. */
BS_DEVICE_FUNCTION int row_in_pair() {
    return warp_in_block() / 2 * band_rows;
}

BS_DEVICE_FUNCTION int first_warp_column() {
    return warp_in_block() % 2 * BS_TENSOR_WARP_TILE;
}

/* One step of a factor, in the order in which it is stored. The padding puts eight rows in
 * different banks. */
template <bool transposed> struct alignas(16) Panel {
    static constexpr int rows = transposed ? step_depth : BS_GROUPED_TILE;
    static constexpr int columns = transposed ? BS_GROUPED_TILE : step_depth;
    unsigned short at[rows][columns + 8];

    /* Loads 16 of the factor's count from `first` on, and 16 of its depth from `depth` on. The
     * instruction wants the left factor's squares to run along the count first, and the right
     * factor's along the depth. */
    template <bool is_left>
    BS_DEVICE_FUNCTION void read(unsigned (&squares)[4], int first, int depth) const {
        const int lane = lane_in_warp(), inner = lane & 8, outer = lane / 16 * 8;
        first += is_left ? inner : outer;
        depth += is_left ? outer : inner;
        load_squares<transposed>(squares, transposed ? &at[depth + lane % 8][first]
                                                     : &at[first + lane % 8][depth]);
    }
};

/* This thread's part in moving a factor to shared memory. Before sm_80, the data waits in
 * registers. */
template <bool transposed> struct Loader {
    using Target = Panel<transposed>;
    static constexpr int row_groups = Target::columns / BS_WIDE_GROUP;
    static constexpr int rows_at_once = BS_TENSOR_BLOCK / row_groups;
    static constexpr int copies = Target::rows / rows_at_once;
    const short *next;
    long long stride;
    int rows, width; /* what is left of the factor, from `next` on */
    Words<4> held[copies];

    BS_DEVICE_FUNCTION Loader(const bs_rows &factor, int count, int depth)
        : next(address_of<short>(factor, Place<1>{row(), column()})), stride(factor.stride),
          rows((transposed ? depth : count) - row()),
          width((transposed ? count : depth) - column()), held{} {}

    static BS_DEVICE_FUNCTION int row() {
        return thread_in_block() / row_groups;
    }

    static BS_DEVICE_FUNCTION int column() {
        return thread_in_block() % row_groups * BS_WIDE_GROUP;
    }

    static BS_DEVICE_FUNCTION void *target(Target &panel, int copy) {
        return &panel.at[row() + copy * rows_at_once][column()];
    }

    /* Starts to load the next step, with zeros beyond the factor's edges. */
    BS_DEVICE_FUNCTION void request(Target &panel) {
        Place<copies>{}.each([&](int copy) {
            const int below = copy * rows_at_once;
            const bool present = below < rows && width > 0;
            if constexpr (copies_in_background) {
                start_copy<16>(target(panel, copy), next + below * stride, present);
            } else {
                held[copy] = {};
                if (present)
                    held[copy] = *reinterpret_cast<const Words<4> *>(next + below * stride);
            }
        });
        next += transposed ? step_depth * stride : step_depth;
        (transposed ? rows : width) -= step_depth;
    }

    BS_DEVICE_FUNCTION void deliver(Target &panel) const {
        if constexpr (copies_in_background) {
            finish_copies();
        } else {
            Place<copies>{}.each(
                [&](int copy) { *static_cast<Words<4> *>(target(panel, copy)) = held[copy]; });
        }
    }
};

/* Takes the place of Loader for a quantized weight. A thread decodes 32 neighbours of one row,
 * whose codes wait in registers. */
template <bool transposed> struct Decoder {
    using Target = Panel<transposed>;
    static constexpr int weights = chunk_weights<true>, row_threads = Target::columns / weights;
    static_assert(Target::rows * row_threads == BS_TENSOR_BLOCK, "a block covers a step");
    const Levels &levels;
    QuantizedRow source;
    int place;       /* the next step's first column in `source` */
    int rows, width; /* what is left of the weight, from there on */
    Chunk held;

    BS_DEVICE_FUNCTION Decoder(const Work &work, const bs_row_layout &layout)
        : levels(share_levels(work.right.type)), source(work.right, layout, row()),
          place(column() + (transposed ? work.first_column : 0)),
          rows((transposed ? work.depth : work.columns) - row()),
          width((transposed ? work.columns : work.depth) - column()), held{} {}

    static BS_DEVICE_FUNCTION int row() {
        return thread_in_block() / row_threads;
    }

    static BS_DEVICE_FUNCTION int column() {
        return thread_in_block() % row_threads * weights;
    }

    /* Beyond the weight's edges, the scale is 0. */
    BS_DEVICE_FUNCTION void request(Target & /*panel*/) {
        held.scale = 0;
        if (rows > 0 && width > 0) held = source.fetch_chunk(place);
        if constexpr (transposed) {
            source.data += step_depth * source.layout.bytes;
            rows -= step_depth;
        } else {
            place += step_depth;
        }
    }

    template <bool int8> BS_DEVICE_FUNCTION void write(Target &panel, const Chunk &chunk) const {
        auto *groups = reinterpret_cast<Words<4> *>(&panel.at[row()][column()]);
        Place<weights / BS_WIDE_GROUP>{}.each(
            [&](int group) { groups[group] = chunk.pairs<int8>(levels, group); });
    }

    BS_DEVICE_FUNCTION void deliver(Target &panel) const {
        if (source.int8) {
            write<true>(panel, held);
        } else {
            write<false>(panel, held.from(transposed ? place : place - step_depth));
        }
    }
};

template <bool transposed>
BS_DEVICE_FUNCTION auto right_loader(const bs_grouped_arguments &a, const Work &work) {
    if constexpr (variant.quantized) {
        return Decoder<transposed>(work, a.layout);
    } else {
        return Loader<transposed>(work.right, work.columns, work.depth);
    }
}

template <Form form> struct Step {
    Panel<left_is_transposed<form>> left;
    Panel<right_is_transposed<form>> right;

    /* Only the first `used` of the warp's bands have rows. A band's operands are read one band
     * ahead, since the compiler moves no load across the test. */
    BS_DEVICE_FUNCTION void add_to(Sums &sums, int used) const {
        constexpr int halves = step_depth / 16, pairs = BS_TENSOR_WARP_TILE / 16;
        unsigned a[2][halves][4], b[halves][pairs][4];
        const auto read_band = [&](int band) {
            Place<halves>{}.each([&](int k) {
                left.template read<true>(a[band % 2][k], band * band_pair + row_in_pair(), 16 * k);
            });
        };
        read_band(0);
        Place<halves * pairs>{}.each([&](int i) {
            const int k = i / pairs, n = i % pairs;
            right.template read<false>(b[k][n], first_warp_column() + 16 * n, 16 * k);
        });
#pragma unroll
        for (int band = 0; band < bands; band++) {
            if (band + 1 < bands) read_band(band + 1);
            Place<halves * pairs>{}.each([&](int i) {
                const int k = i / pairs, n = i % pairs, square = 2 * n;
                multiply_add(sums.at[band][square], a[band % 2][k], b[k][n][0], b[k][n][1]);
                multiply_add(sums.at[band][square + 1], a[band % 2][k], b[k][n][2], b[k][n][3]);
            });
            if (band + 1 == used) break;
        }
    }
};

/* A lane has only two neighbours of a row, so the sums pass through shared memory, a pair of bands
 * at a time, and are stored as whole rows. */
struct alignas(16) Results {
    static constexpr int row_groups = BS_GROUPED_TILE / BS_WIDE_GROUP;
    static constexpr int rows_at_once = BS_TENSOR_BLOCK / row_groups;
    static constexpr int groups = band_pair / rows_at_once;
    float at[band_pair][BS_GROUPED_TILE + 8];

    /* The whole block calls it. */
    BS_DEVICE_FUNCTION void store_band(const bs_grouped_arguments &a, const Work &work, Sums &sums,
                                       int band) {
        const int row = thread_in_block() / row_groups;
        const int column = thread_in_block() % row_groups * BS_WIDE_GROUP;
        const auto place = [&](int i) {
            return Place<BS_WIDE_GROUP>{band * band_pair + row + i * rows_at_once, column};
        };
        const auto inside = [&](int i) {
            return place(i).row < work.rows && column < work.columns;
        };
        Fetched<BS_WIDE_GROUP> before[groups];
        Place<groups>{}.each(
            [&](int i) { before[i] = fetch(present_if(a.adds && inside(i), work.out), place(i)); });

        __syncthreads();
        Place<2 * BS_TENSOR_WARP_TILE / 8>{}.each([&](int i) {
            const int lower = i % 2, first = i / 2 * 8, own = 2 * band + lower;
            store(repeated(at[row_in_pair() + 8 * lower + row_in_square()]),
                  Place<2>{0, first_warp_column() + first + column_in_square()},
                  {{sums(own, first), sums(own, first + 1)}});
        });
        __syncthreads();
        Place<groups>{}.each([&](int i) {
            if (!inside(i)) return;
            const auto found = load(repeated(at[row + i * rows_at_once]), place(i).in_row(0));
            store_sums(work.out, place(i), a.scale, found, to_float32(before[i]));
        });
    }
};

template <Form form> union SharedMemory {
    Step<form> steps[2];
    Results results;
};

template <Form form> BS_DEVICE_FUNCTION void multiply(const bs_grouped_arguments &a) {
    __shared__ SharedMemory<form> shared;
    Work work = find_work<form, BS_GROUPED_TILE, BS_GROUPED_TILE>(a);
    if (work.rows == 0) return;
    /* Naming the output's possible types spares the code for the others. */
    const bool rounds = form != Form::weight_gradient && work.out.type != BS_KERNEL_FLOAT32;
    work.out.type = rounds ? variant.type : BS_KERNEL_FLOAT32;
    const int used_bands = first_warp_column() < work.columns
                               ? (work.rows - row_in_pair() + band_pair - 1) / band_pair
                               : 0;

    Loader<left_is_transposed<form>> left(work.left, work.rows, work.depth);
    auto right = right_loader<right_is_transposed<form>>(a, work);
    const auto request = [&](Step<form> &step) {
        left.request(step.left);
        right.request(step.right);
    };
    Sums sums = {};
    if (work.depth > 0) request(shared.steps[0]);
#pragma unroll 1
    for (int rest = work.depth, turn = 0; rest > 0; rest -= step_depth, turn ^= 1) {
        Step<form> &step = shared.steps[turn];
        right.deliver(step.right);
        left.deliver(step.left);
        __syncthreads();
        if (rest > step_depth) request(shared.steps[turn ^ 1]);
        if (used_bands > 0) step.add_to(sums, used_bands);
    }
    Place<bands>{}.each([&](int band) {
        if (band * band_pair < work.rows) shared.results.store_band(a, work, sums, band);
    });
}

BS_KERNEL(BS_TENSOR_BLOCK, 2) bs_tensor_grouped_linear(const bs_grouped_arguments a) {
    multiply<Form::forward>(a);
}

BS_KERNEL(BS_TENSOR_BLOCK, 2)
bs_tensor_grouped_linear_backward_input(const bs_grouped_arguments a) {
    multiply<Form::input_gradient>(a);
}

BS_KERNEL(BS_TENSOR_BLOCK, 2)
bs_tensor_grouped_linear_backward_weight(const bs_grouped_arguments a) {
    if constexpr (!variant.quantized) multiply<Form::weight_gradient>(a);
}
