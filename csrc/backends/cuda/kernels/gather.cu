/* Weighted sums of chosen rows, and their gradient. */
#include "backends/cuda/kernels/groups.cuh"

/* A thread loads this many rows before it adds any. */
constexpr int rows_in_flight = 4;

BS_KERNEL(BS_BLOCK) bs_gather(const bs_gather_arguments a) {
    for_each_place<BS_WIDE_GROUP>(a.extent, [&](auto place) {
        constexpr int n = decltype(place)::size;
        Group<n> sum = {};
        for (int first = 0; first < a.count; first += rows_in_flight) {
            Fetched<n> terms[rows_in_flight];
            float gates[rows_in_flight];
            Place<rows_in_flight>{}.each([&](int i) {
                const int row = first + i < a.count ? row_of(a.rows, place.row)[first + i] : -1;
                terms[i] = fetch(present_if(row >= 0, a.x), place.in_row(row));
                gates[i] = row >= 0 && a.gates.data ? row_of(a.gates, place.row)[first + i] : 1.0F;
            });
            Place<rows_in_flight>{}.each([&](int i) {
                const Group<n> term = to_float32(terms[i]);
                place.each([&](int column) { sum.at[column] += gates[i] * term.at[column]; });
            });
        }
        store(a.tokens, place, sum);
    });
}

/* A warp takes one of a token's rows. */
BS_KERNEL(BS_BLOCK) bs_gather_backward(const bs_gather_arguments a) {
    for_each_by_warp(a.extent.rows * a.count, [&](long long pair) {
        const long long token = pair / a.count, index = pair % a.count;
        const int row = row_of(a.rows, token)[index];
        const float gate = row_of(a.gates, token)[index];
        float d_gate = 0;
        if (row >= 0) {
            whole_row(a.extent, token).by_warp<BS_WIDE_GROUP>([&](auto place) {
                const auto stored_x = fetch(a.x, place.in_row(row));
                const auto dy = load(a.tokens, place), x = to_float32(stored_x);
                place.each([&](int i) { d_gate += dy.at[i] * x.at[i]; });
                store(a.dx, place.in_row(row), place.make([&](int i) { return gate * dy.at[i]; }));
            });
        }
        d_gate = reduce_lanes(d_gate, Add());
        if (lane_in_warp() == 0) row_of(a.d_gates, token)[index] = d_gate;
    });
}
