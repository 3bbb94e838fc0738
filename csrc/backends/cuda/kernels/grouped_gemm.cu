/* The grouped GEMMs in float32 arithmetic, for any types, sizes and alignment.
 *
 * A block's threads form a 16 × 16 square, and each keeps 8 × 8 sums in registers: two runs of 4
 * rows, half a tile apart, and likewise for columns. Each step takes 16 of the depth through shared
 * memory, while the next step's loads are in flight. */
#include "backends/cuda/kernels/grouped.cuh"

constexpr int step_depth = 16, side_threads = 16, thread_side = 2 * BS_GROUP;
static_assert(side_threads * thread_side == BS_GROUPED_TILE &&
                  side_threads * side_threads == BS_BLOCK,
              "a block covers a tile");
static_assert(step_depth * BS_GROUPED_TILE == BS_BLOCK * BS_WIDE_GROUP,
              "a thread loads one group of each factor for a step");

/* Where in the tile a thread's row or column `index` is. */
BS_DEVICE_FUNCTION int in_tile(int thread, int index) {
    return index / BS_GROUP * (BS_GROUPED_TILE / 2) + thread * BS_GROUP + index % BS_GROUP;
}

/* One step of a factor. */
struct alignas(16) Panel {
    float at[step_depth][BS_GROUPED_TILE + BS_GROUP];

    BS_DEVICE_FUNCTION Group<thread_side> read(int depth, int thread) const {
        const bs_rows row = repeated(at[depth]);
        const auto low = load(row, Place<BS_GROUP>{0, in_tile(thread, 0)});
        const auto high = load(row, Place<BS_GROUP>{0, in_tile(thread, BS_GROUP)});
        return Place<thread_side>{}.make(
            [&](int i) { return (i < BS_GROUP ? low : high).at[i % BS_GROUP]; });
    }
};

/* This thread's part in moving a factor to shared memory. */
template <bool transposed> struct Loader {
    static constexpr int row_groups = (transposed ? BS_GROUPED_TILE : step_depth) / BS_WIDE_GROUP;
    Fetched<BS_WIDE_GROUP> held;

    static BS_DEVICE_FUNCTION int row() {
        return thread_in_block() / row_groups;
    }

    static BS_DEVICE_FUNCTION int column() {
        return thread_in_block() % row_groups * BS_WIDE_GROUP;
    }

    /* Where this thread's group is in the step after `done` of the depth. */
    static BS_DEVICE_FUNCTION Place<BS_WIDE_GROUP> place_after(int done) {
        return {row() + (transposed ? done : 0), column() + (transposed ? 0 : done)};
    }

    /* How many elements the factor's row has from `place` on. */
    static BS_DEVICE_FUNCTION int count_present(Place<BS_WIDE_GROUP> place, int count, int depth) {
        const int rows = transposed ? depth : count, width = transposed ? count : depth;
        return place.row < rows ? width - static_cast<int>(place.column) : 0;
    }

    /* Fetches the step after `done` of the depth, with zeros beyond the factor's edges. */
    BS_DEVICE_FUNCTION void request(const bs_rows &factor, int count, int depth, int done,
                                    bool aligned) {
        const auto place = place_after(done);
        const int present = count_present(place, count, depth);
        if (present <= 0 || (aligned && present >= BS_WIDE_GROUP)) {
            held = fetch(present_if(present > 0, factor), place);
            return;
        }
        held.type = BS_KERNEL_FLOAT32;
        place.each([&](int i) {
            const float value =
                load_one(present_if(i < present, factor), place.row, place.column + i);
            held.words.at[i] = __float_as_uint(value);
        });
    }

    /* The same for a quantized weight. It waits for the codes, since there are no registers to hold
     * them, while the multiprocessor's other block computes. */
    BS_DEVICE_FUNCTION void decode(const Work &work, const bs_row_layout &layout,
                                   const Levels &levels, int done) {
        const auto place = place_after(done);
        const int present = count_present(place, work.columns, work.depth);
        held = {{}, BS_KERNEL_FLOAT32};
        if (present <= 0) return;
        const QuantizedRow own(work.right, layout, place.row);
        const int first = static_cast<int>(place.column) + (transposed ? work.first_column : 0);
        if (work.right.stride % BS_WIDE_GROUP == 0) {
            const auto weights = own.decode<BS_WIDE_GROUP>(levels, first);
            place.each([&](int i) { held.words.at[i] = __float_as_uint(weights.at[i]); });
            return;
        }
        place.each([&](int i) {
            if (i < present)
                held.words.at[i] = __float_as_uint(own.decode<1>(levels, first + i).at[0]);
        });
    }

    static BS_DEVICE_FUNCTION void deliver(Panel &panel, const Group<BS_WIDE_GROUP> &group) {
        if constexpr (transposed) {
            store(repeated(panel.at[row()]), Place<BS_WIDE_GROUP>{0, column()}, group);
        } else {
            Place<BS_WIDE_GROUP>{}.each(
                [&](int i) { panel.at[column() + i][row()] = group.at[i]; });
        }
    }
};

struct Sums {
    Group<BS_GROUP> at[thread_side][2];

    static BS_DEVICE_FUNCTION int down() {
        return thread_in_block() / side_threads;
    }

    static BS_DEVICE_FUNCTION int across() {
        return thread_in_block() % side_threads;
    }

    BS_DEVICE_FUNCTION void add_step(const Panel &left, const Panel &right) {
#pragma unroll 2
        for (int depth = 0; depth < step_depth; depth++) {
            const auto rows = left.read(depth, down()), columns = right.read(depth, across());
            Place<thread_side * thread_side>{}.each([&](int i) {
                const int r = i / thread_side, c = i % thread_side;
                at[r][c / BS_GROUP].at[c % BS_GROUP] += rows.at[r] * columns.at[c];
            });
        }
    }

    /* Registers cannot be indexed, and an unrolled loop would repeat the branches on the type eight
     * times. So each turn stores the first row, and moves the others up. */
    BS_DEVICE_FUNCTION void store_all(const bs_grouped_arguments &a, const Work &work) {
#pragma unroll 1
        for (int r = 0; r < thread_side && in_tile(down(), r) < work.rows; r++) {
            Place<2>{}.each([&](int run) {
                const Place<BS_GROUP> place = {in_tile(down(), r),
                                               in_tile(across(), run * BS_GROUP)};
                if (a.aligned && place.column + BS_GROUP <= work.columns) {
                    store_sums(a, work, place, at[0][run]);
                } else {
                    place.each([&](int i) {
                        const Place<1> single = {place.row, place.column + i};
                        if (single.column < work.columns)
                            store_sums(a, work, single, {{at[0][run].at[i]}});
                    });
                }
                Place<thread_side - 1>{}.each([&](int i) { at[i][run] = at[i + 1][run]; });
            });
        }
    }
};

template <Form form> BS_DEVICE_FUNCTION void multiply(const bs_grouped_arguments &a) {
    __shared__ Panel left_panels[2];
    __shared__ Panel right_panels[2];
    const Work work = find_work<form, BS_GROUPED_TILE, BS_GROUPED_TILE>(a);
    if (work.rows == 0) return;
    const bool has_sums =
        in_tile(Sums::down(), 0) < work.rows && in_tile(Sums::across(), 0) < work.columns;
    Loader<left_is_transposed<form>> left;
    Loader<right_is_transposed<form>> right;
    const Levels *levels = variant.quantized ? &share_levels(work.right.type) : nullptr;
    Sums sums = {};

    /* A turn loads one step, and multiplies the step before. */
    for (int done = 0, turn = 0;; done += step_depth, turn ^= 1) {
        left.request(work.left, work.rows, work.depth, done, a.aligned);
        if constexpr (variant.quantized) {
            right.decode(work, a.layout, *levels, done);
        } else {
            right.request(work.right, work.columns, work.depth, done, a.aligned);
        }
        if (done > 0 && has_sums) sums.add_step(left_panels[turn ^ 1], right_panels[turn ^ 1]);
        if (done >= work.depth) break;
        const auto weights = to_float32(right.held);
        left.deliver(left_panels[turn], to_float32(left.held));
        right.deliver(right_panels[turn], a.rounds ? rounded_to(a.left.type, weights) : weights);
        __syncthreads();
    }
    sums.store_all(a, work);
}

BS_KERNEL(BS_BLOCK, 2) bs_grouped_linear(const bs_grouped_arguments a) {
    multiply<Form::forward>(a);
}

BS_KERNEL(BS_BLOCK, 2) bs_grouped_linear_backward_input(const bs_grouped_arguments a) {
    multiply<Form::input_gradient>(a);
}

BS_KERNEL(BS_BLOCK, 2) bs_grouped_linear_backward_weight(const bs_grouped_arguments a) {
    if constexpr (!variant.quantized) multiply<Form::weight_gradient>(a);
}
