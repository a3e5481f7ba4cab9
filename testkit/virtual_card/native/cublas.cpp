// cuBLAS and cuBLASLt check their arguments and compute nothing: values.py does the products.
#include <cublasLt.h>
#include <cublas_v2.h>

#include <algorithm>

#include "card.h"

struct cublasContext {
    cudaStream_t stream = nullptr;
    cublasMath_t math = CUBLAS_DEFAULT_MATH;
    cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
};

namespace {

constexpr cublasStatus_t SUCCESS = CUBLAS_STATUS_SUCCESS;

cublasStatus_t submit_product(cudaStream_t stream, const void* a, const void* b, const void* c) {
    if (!is_on_device(a, 1) || !is_on_device(b, 1) || !is_on_device(c, 1)) {
        refuse(cudaErrorInvalidValue, "cuBLAS was given memory that is not the card's");
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    if (is_planted("failing cuBLAS")) return CUBLAS_STATUS_INVALID_VALUE;
    return submit(stream, "a product of cuBLAS", [] {}) ? CUBLAS_STATUS_EXECUTION_FAILED : SUCCESS;
}

// C [m, n] = A [m, k] B [k, n], all by columns.
cublasStatus_t gemm(cublasHandle_t handle, bool a_is_transposed, bool b_is_transposed, int m, int n, int k,
                    const void* a, int a_pitch, const void* b, int b_pitch, const void* c, int c_pitch) {
    if (a_pitch < std::max(1, a_is_transposed ? k : m) || b_pitch < std::max(1, b_is_transposed ? n : k) ||
        c_pitch < std::max(1, m)) {
        refuse(cudaErrorInvalidValue, "a leading dimension for cuBLAS is too small");
        return CUBLAS_STATUS_INVALID_VALUE;
    }
    return submit_product(handle->stream, a, b, c);
}

template <class Handle> cublasStatus_t create(Handle* handle) {
    static char anything;
    *handle = reinterpret_cast<Handle>(&anything);
    return SUCCESS;
}

}  // namespace

extern "C" {

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    if (forbid_in_capture("starting cuBLAS")) return CUBLAS_STATUS_NOT_INITIALIZED;
    *handle = new cublasContext;
    return SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t) { return SUCCESS; }
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return SUCCESS; }

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    handle->stream = stream;
    return SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
    handle->math = math;
    return SUCCESS;
}

cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t* math) {
    *math = handle->math;
    return SUCCESS;
}

cublasStatus_t cublasSetPointerMode(cublasHandle_t handle, cublasPointerMode_t pointers) {
    handle->pointers = pointers;
    return SUCCESS;
}

cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t* pointers) {
    *pointers = handle->pointers;
    return SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_order, cublasOperation_t b_order, int m, int n,
                            int k, const void*, const void* a, cudaDataType, int a_pitch, const void* b, cudaDataType,
                            int b_pitch, const void*, void* c, cudaDataType, int c_pitch, cublasComputeType_t,
                            cublasGemmAlgo_t) {
    return gemm(handle, a_order, b_order, m, n, k, a, a_pitch, b, b_pitch, c, c_pitch);
}

cublasStatus_t cublasSgemm(cublasHandle_t handle, cublasOperation_t a_order, cublasOperation_t b_order, int m, int n,
                           int k, const float*, const float* a, int a_pitch, const float* b, int b_pitch, const float*,
                           float* c, int c_pitch) {
    return gemm(handle, a_order, b_order, m, n, k, a, a_pitch, b, b_pitch, c, c_pitch);
}

// torch takes cuBLASLt for a product with a bias. Its descriptors hold nothing here.

cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }
cublasStatus_t cublasLtDestroy(cublasLtHandle_t) { return SUCCESS; }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* product, cublasComputeType_t, cudaDataType_t) {
    return create(product);
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t) { return SUCCESS; }
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, const void*,
                                              size_t) {
    return SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType, uint64_t, uint64_t, int64_t) {
    return create(layout);
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t) { return SUCCESS; }

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* preference) { return create(preference); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t) { return SUCCESS; }
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t,
                                                    const void*, size_t) {
    return SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t* found,
                                              int* count) {
    *found = {};
    *count = 1;
    return SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void* a,
                              cublasLtMatrixLayout_t, const void* b, cublasLtMatrixLayout_t, const void*, const void*,
                              cublasLtMatrixLayout_t, void* result, cublasLtMatrixLayout_t, const cublasLtMatmulAlgo_t*,
                              void*, size_t, cudaStream_t stream) {
    return submit_product(stream, a, b, result);
}

}
