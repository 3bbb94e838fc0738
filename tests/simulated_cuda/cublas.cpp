/* The stand-in cuBLAS. */
#include <algorithm>

#include "allocations.h"
#include "rounding.h"
#include "streams.h"

using namespace simulated;

namespace {

enum : Result { status_invalid_value = 7, status_execution_failed = 13, status_not_supported = 15 };

constexpr unsigned float32_sums = BS_CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;

struct Context {
    Device *device = nullptr;
    bs_cu_stream stream = nullptr;
    bs_cu_pointer workspace = 0;
    size_t workspace_bytes = 0;
    unsigned mode = BS_CUBLAS_DEFAULT_MATH;
};

auto &contexts = immortal<Handles<bs_cublas_handle, Context>>();

Result find_context(std::shared_ptr<Context> &context, bs_cublas_handle handle) {
    context = contexts.find(handle);
    REQUIRE(context && context->device == current_device(), status_invalid_value,
            "that is not a live handle of the current device");
    return success;
}

/* A matrix stored by columns, as the product reads it. */
struct Operand {
    Span span;
    size_t row_step = 0, column_step = 0;
    unsigned type = BS_CUDA_R_32F;
    bool as_tf32 = false;

    template <class Element> Element &at(size_t row, size_t column) const {
        return reinterpret_cast<Element *>(span.data)[row * row_step + column * column_step];
    }

    float get(size_t row, size_t column) const {
        if (type == BS_CUDA_R_16F) return widen_float16(at<uint16_t>(row, column));
        if (type == BS_CUDA_R_16BF) return widen_bfloat16(at<uint16_t>(row, column));
        return as_tf32 ? round_to_tf32(at<float>(row, column)) : at<float>(row, column);
    }

    void set(size_t row, size_t column, float value) const {
        if (type == BS_CUDA_R_32F) {
            at<float>(row, column) = value;
        } else {
            at<uint16_t>(row, column) =
                type == BS_CUDA_R_16F ? round_to_float16(value) : round_to_bfloat16(value);
        }
    }
};

Result find_operand(Operand &operand, const void *data, unsigned type, unsigned operation, int rows,
                    int columns, int leading, const char *role) {
    REQUIRE(type == BS_CUDA_R_32F || type == BS_CUDA_R_16F || type == BS_CUDA_R_16BF,
            status_not_supported, "%s has type %u, which is not modelled", role, type);
    operand.type = type;
    const size_t element_bytes = type == BS_CUDA_R_32F ? 4 : 2;
    REQUIRE(operation <= BS_CUBLAS_OP_T, status_invalid_value, "%s has operation %u", role,
            operation);
    const bool transposed = operation == BS_CUBLAS_OP_T;
    REQUIRE(leading >= (transposed ? columns : rows), status_invalid_value,
            "the leading dimension of %s is too small", role);
    const auto address = reinterpret_cast<uintptr_t>(data);
    REQUIRE(address % element_bytes == 0, status_invalid_value, "%s is misaligned", role);
    operand.row_step = transposed ? leading : 1;
    operand.column_step = transposed ? 1 : leading;
    const size_t last = (rows - 1) * operand.row_step + (columns - 1) * operand.column_step;
    const size_t bytes = (last + 1) * element_bytes;
    const Result found = find_on_device(operand.span, address, bytes, current_device(), role);
    return found == success ? success : Result{status_invalid_value};
}

/* A strip of A's rows is gathered once, so that the innermost loop is over neighbours. */
void multiply(const Operand &c, const Operand &a, const Operand &b, size_t m, size_t n, size_t k,
              float alpha, float beta) {
    using Strip = float __attribute__((vector_size(16)));
    constexpr size_t lanes = 4, strips = 8, height = lanes * strips;
    std::vector<Strip> gathered(k * strips);
    std::vector<float> columns(n * k);
    for (size_t i = 0; i < n * k; i++) columns[i] = b.get(i % k, i / k);
    for (size_t first = 0; first < m; first += height) {
        const size_t rows = std::min(height, m - first);
        for (size_t i = 0; i < rows; i++) {
            for (size_t l = 0; l < k; l++) {
                gathered[l * strips + i / lanes][i % lanes] = a.get(first + i, l);
            }
        }
        for (size_t j = 0; j < n; j++) {
            Strip sums[strips] = {};
            for (size_t l = 0; l < k; l++) {
#pragma GCC unroll 8
                for (size_t s = 0; s < strips; s++)
                    sums[s] += gathered[l * strips + s] * columns[j * k + l];
            }
            for (size_t i = 0; i < rows; i++) {
                const float kept = beta == 0 ? 0 : beta * c.get(first + i, j);
                c.set(first + i, j, alpha * sums[i / lanes][i % lanes] + kept);
            }
        }
    }
}

} // namespace

const char *cublasGetStatusName(Result result) {
    switch (result) {
    case BS_CUBLAS_STATUS_ALLOC_FAILED: return "CUBLAS_STATUS_ALLOC_FAILED";
    case status_invalid_value: return "CUBLAS_STATUS_INVALID_VALUE";
    case status_not_supported: return "CUBLAS_STATUS_NOT_SUPPORTED";
    default: return "CUBLAS_STATUS_EXECUTION_FAILED";
    }
}

Result cublasCreate_v2(bs_cublas_handle *handle) {
    ENTER(Needs::context, BS_CUBLAS_STATUS_ALLOC_FAILED);
    *handle = contexts.add(std::make_shared<Context>(Context{current_device()}));
    return success;
}

Result cublasDestroy_v2(bs_cublas_handle handle) {
    ENTER(Needs::context, status_execution_failed);
    std::shared_ptr<Context> context;
    TRY(find_context(context, handle));
    contexts.objects.erase(handle);
    return success;
}

Result cublasSetStream_v2(bs_cublas_handle handle, bs_cu_stream stream) {
    ENTER(Needs::context, status_execution_failed);
    std::shared_ptr<Context> context;
    TRY(find_context(context, handle));
    *context = {context->device, stream, 0, 0, context->mode}; /* which discards the workspace */
    return success;
}

Result cublasSetWorkspace_v2(bs_cublas_handle handle, void *workspace, size_t bytes) {
    ENTER(Needs::context, status_execution_failed);
    std::shared_ptr<Context> context;
    TRY(find_context(context, handle));
    const auto address = reinterpret_cast<uintptr_t>(workspace);
    REQUIRE(address % 256 == 0, status_invalid_value, "the workspace is not aligned to 256 bytes");
    context->workspace = address;
    context->workspace_bytes = bytes;
    return success;
}

Result cublasSetMathMode(bs_cublas_handle handle, unsigned mode) {
    ENTER(Needs::context, status_execution_failed);
    std::shared_ptr<Context> context;
    TRY(find_context(context, handle));
    REQUIRE(mode == BS_CUBLAS_DEFAULT_MATH || mode == float32_sums, status_invalid_value,
            "mode %u is not modelled", mode);
    context->mode = mode;
    return success;
}

Result cublasGemmEx(bs_cublas_handle handle, unsigned a_operation, unsigned b_operation, int m,
                    int n, int k, const void *alpha, const void *a_data, unsigned a_type,
                    int a_leading, const void *b_data, unsigned b_type, int b_leading,
                    const void *beta, void *c_data, unsigned c_type, int c_leading,
                    unsigned compute_type, int algorithm) {
    ENTER(Needs::context, status_execution_failed);
    std::shared_ptr<Context> context;
    TRY(find_context(context, handle));
    REQUIRE(m > 0 && n > 0 && k > 0, status_invalid_value, "empty products are not modelled");
    REQUIRE(context->workspace, status_invalid_value,
            "the handle has no workspace, so the real library might allocate");
    REQUIRE(a_type == b_type && (c_type == a_type || c_type == BS_CUDA_R_32F), status_not_supported,
            "types %u and %u cannot give type %u", a_type, b_type, c_type);
    const bool tf32 = compute_type == BS_CUBLAS_COMPUTE_32F_FAST_TF32;
    REQUIRE(tf32 ? a_type == BS_CUDA_R_32F : compute_type == BS_CUBLAS_COMPUTE_32F,
            status_not_supported, "type %u is not modelled with compute type %u", a_type,
            compute_type);
    REQUIRE(c_type == BS_CUDA_R_32F || context->mode == float32_sums, status_invalid_value,
            "in this mode the real library might add partial sums in 16 bits");
    REQUIRE(algorithm == BS_CUBLAS_GEMM_DEFAULT, status_not_supported,
            "algorithm %d is not modelled", algorithm);

    std::shared_ptr<Stream> stream;
    Span workspace;
    if (find_stream(stream, context->stream) != success ||
        find_on_device(workspace, context->workspace, context->workspace_bytes, current_device(),
                       "the workspace") != success) {
        return status_invalid_value;
    }
    Operand a, b, c;
    TRY(find_operand(a, a_data, a_type, a_operation, m, k, a_leading, "A"));
    TRY(find_operand(b, b_data, b_type, b_operation, k, n, b_leading, "B"));
    TRY(find_operand(c, c_data, c_type, BS_CUBLAS_OP_N, m, n, c_leading, "C"));
    REQUIRE(c.span.data != a.span.data && c.span.data != b.span.data, status_invalid_value,
            "C is also an input");
    a.as_tf32 = b.as_tf32 = tf32;
    const float scale = *static_cast<const float *>(alpha),
                keep = *static_cast<const float *>(beta);
    stream->add([=, held = workspace] { multiply(c, a, b, m, n, k, scale, keep); });
    return success;
}
