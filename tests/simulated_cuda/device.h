/* Makes CUDA C compile as host C++. It has only the built-ins that the simulator models, so a
 * kernel that uses another does not compile. */
#ifndef SIMULATED_CUDA_DEVICE_H
#define SIMULATED_CUDA_DEVICE_H

#include <math.h>
#include <string.h>

#include <type_traits>
#include <utility>

#include "machine.h"

/* NOLINTBEGIN(bugprone-reserved-identifier): the names are CUDA's */
#define __CUDACC__ 1
#define __device__
#define __forceinline__ inline __attribute__((always_inline))

/* compile.py rewrites these three after preprocessing. The definitions serve other tools. */
#ifndef SIMULATED_CUDA_REWRITES
#define __global__
#define __launch_bounds__(...)
#define __shared__ static
#endif

#define threadIdx (simulated::machine->thread)
#define blockIdx (simulated::machine->block)
#define blockDim (simulated::machine->block_size)
#define gridDim (simulated::machine->grid_size)

namespace simulated {
static const Machine *machine;
}

struct alignas(16) float4 {
    float x, y, z, w;
};

static inline float __uint_as_float(unsigned bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline unsigned __float_as_uint(float value) {
    unsigned bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* A rounded multiplication. The volatile variable keeps the compiler from fusing it into an FMA. */
static inline float __fmul_rn(float a, float b) {
    const volatile float product = a * b;
    return product;
}

static inline void __syncthreads() {
    simulated::machine->barrier();
}

static inline void __syncwarp() {
    simulated::machine->exchange(~0U, {});
}

template <class T> T __shfl_sync(unsigned mask, T value, unsigned source) {
    simulated::Offer offer;
    static_assert(sizeof value <= sizeof offer.bits);
    memcpy(&offer.bits, &value, sizeof value);
    memcpy(&value, &simulated::machine->exchange(mask, offer)[source % 32].bits, sizeof value);
    return value;
}

template <class T> T __shfl_xor_sync(unsigned mask, T value, unsigned distance) {
    return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

template <class T> T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
    return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % 32 < distance ? 0 : distance));
}

static inline unsigned __ballot_sync(unsigned mask, int vote) {
    const simulated::Offer *votes = simulated::machine->exchange(mask, {vote != 0});
    unsigned ballot = 0;
    for (unsigned lane = 0; lane < 32; lane++) ballot |= votes[lane].bits << lane;
    return ballot;
}

/* Each nibble of the selector picks one of the eight bytes. */
static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = uint64_t{high} << 32 | low;
    const auto pick = [&](int i) { return (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

static inline int __ffs(int bits) {
    return __builtin_ffs(bits);
}

static inline int __popc(unsigned bits) {
    return __builtin_popcount(bits);
}

static inline int __clzll(long long bits) {
    return bits ? __builtin_clzll(bits) : 64;
}

/* Only for integers, whose results do not depend on the order. No fibre yields inside them. */
static inline unsigned atomicAdd(unsigned *address, unsigned value) {
    return std::exchange(*address, *address + value);
}

static inline unsigned atomicMax(unsigned *address, unsigned value) {
    return std::exchange(*address, *address < value ? value : *address);
}
/* NOLINTEND(bugprone-reserved-identifier) */

#include "instructions.h"

namespace simulated {

/* The driver checks and translates every pointer in a kernel's argument, so it must know where they
 * are. AnyScalar converts to any scalar but to no struct, so a flat list of AnyScalars initialises
 * the members of nested structs one by one. */
struct AnyScalar {
    template <class T, std::enable_if_t<std::is_scalar_v<T>, int> = 0> operator T() const {
        if constexpr (std::is_pointer_v<T>) {
            return reinterpret_cast<T>(pointer_mark); // NOLINT(performance-no-int-to-ptr)
        } else {
            return T{};
        }
    }
};

#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"

template <size_t> using Scalar = AnyScalar;

template <class T, class Indices, class = void> constexpr bool takes = false;
template <class T, size_t... i>
constexpr bool takes<T, std::index_sequence<i...>, std::void_t<decltype(T{Scalar<i>{}...})>> = true;

/* By bisection, since a struct may have hundreds. */
template <class T, size_t least = 0, size_t most = sizeof(T)> constexpr size_t count_scalars() {
    constexpr size_t middle = (least + most + 1) / 2;
    if constexpr (least == most) {
        return least;
    } else if constexpr (takes<T, std::make_index_sequence<middle>>) {
        return count_scalars<T, middle, most>();
    } else {
        return count_scalars<T, least, middle - 1>();
    }
}

template <class T, size_t... i> const T *map_pointers(std::index_sequence<i...>) {
    static const T map{Scalar<i>{}...};
    return &map;
}

#pragma GCC diagnostic pop

template <class Argument> Argument argument_of(void (*kernel)(Argument));

template <auto kernel> Kernel describe(unsigned most_threads) {
    using Argument = decltype(argument_of(kernel));
    const auto run = [](const Machine *running, const void *argument) {
        machine = running;
        kernel(*static_cast<const Argument *>(argument));
    };
    const auto scalars = std::make_index_sequence<count_scalars<Argument>()>();
    return {run, sizeof(Argument), map_pointers<Argument>(scalars), most_threads};
}

} // namespace simulated

#endif
