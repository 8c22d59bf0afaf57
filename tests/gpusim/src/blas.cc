// cuBLAS. Only small products of float16 matrices are computed; the others are no-ops, as most kernels are.
#pragma GCC optimize("O3")
#include <library_types.h>

#include "sim.h"

using namespace sim;

namespace {

struct Handle { cudaStream_t stream; };
constexpr long MOST_TERMS = 1L << 30;  // two matrices of 1024 x 1024

std::vector<float> widened(const _Float16* matrix, int rows, int columns, int stride) {
    std::vector<float> wide(size_t(rows) * columns);
    for (int column = 0; column < columns; ++column)
        for (int row = 0; row < rows; ++row) wide[size_t(column) * rows + row] = matrix[size_t(column) * stride + row];
    return wide;
}

}  // namespace

// torch gives up on a product for which cuBLASLt offers no algorithm.
API int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
    return *found = 1, 0;
}
API int cublasCreate_v2(Handle** handle) { return *handle = new Handle{}, 0; }
API int cublasLtCreate(void** handle) { return *handle = new char, 0; }
API int cublasSetStream_v2(Handle* handle, cudaStream_t stream) { return handle->stream = stream, 0; }

// C = A B, with the matrices stored by columns. The card GPUSIM_CORRUPT gets one element wrong.
API int cublasGemmEx(Handle* handle, int transposes_a, int transposes_b, int m, int n, int k, const float* alpha,
                     const _Float16* a, cudaDataType a_type, int a_stride, const _Float16* b, cudaDataType, int b_stride,
                     const float* beta, _Float16* c, cudaDataType c_type, int c_stride) {
    bool is_plain = !transposes_a && !transposes_b && a_type == CUDA_R_16F && c_type == CUDA_R_16F;
    if (!is_plain || long(m) * n * k > MOST_TERMS || *alpha != 1 || *beta != 0) return 0;
    enqueue(handle->stream, [=, is_corrupt = current_card() == setting("GPUSIM_CORRUPT", -1)] {
        auto left = widened(a, m, k, a_stride), right = widened(b, k, n, b_stride);
        for (int column = 0; column < n; ++column) {
            std::vector<float> sums(m);
            for (int term = 0; term < k; ++term) {
                float factor = right[size_t(column) * k + term], *sum = sums.data(), *other = &left[size_t(term) * m];
                for (int row = 0; row < m; ++row) sum[row] += other[row] * factor;
            }
            for (int row = 0; row < m; ++row) c[size_t(column) * c_stride + row] = sums[row];
        }
        if (is_corrupt) c[size_t(n / 2) * c_stride + m / 3] += 1;
    });
    return 0;
}
