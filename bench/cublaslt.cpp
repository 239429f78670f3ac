#include "cublaslt.hpp"

#include <string>

#include "core/portable.hpp"
#include "gpu_data.hpp"
#include "samebits/error.hpp"
#include "samebits/fp8.hpp"

namespace samebits::bench {
namespace {

constexpr std::int64_t kWorkspaceBytes = 64 << 20;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw DeviceError(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
}

cublasLtHandle_t library() {
  static cublasLtHandle_t handle = [] {
    cublasLtHandle_t created = nullptr;
    check(cublasLtCreate(&created));
    return created;
  }();
  return handle;
}

// cuBLASLt is column-major, so it sees a row-major matrix transposed.
auto layout_of(cudaDataType type, std::int64_t rows, std::int64_t columns) {
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, type, columns, rows, columns));
  return std::shared_ptr<std::remove_pointer_t<cublasLtMatrixLayout_t>>(layout, cublasLtMatrixLayoutDestroy);
}

}  // namespace

CublasLtGemm::CublasLtGemm(DType input, std::int64_t m, std::int64_t n, std::int64_t k)
    : workspace_(DType::u8, {kWorkspaceBytes}, Device::cuda()) {
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, CUBLAS_COMPUTE_32F, CUDA_R_32F));
  operation_.reset(operation, cublasLtMatmulDescDestroy);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(cublasLtMatmulDescSetAttribute(operation, attribute, &value, sizeof(value)));
  };
  // The weights are its A.
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (input == DType::e4m3) {
    // Its scale layouts are not ours, and their values do not change the time.
    a_scale_ = random_on_gpu(DType::f32, {fp8_blocks(k), m}, 1, 1e-2F, 1e-3F);
    b_scale_ = random_on_gpu(DType::f32, {fp8_blocks(n), round_up(fp8_blocks(k), 4)}, 2, 1e-2F, 1e-3F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, b_scale_.view().data);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, a_scale_.view().data);
  }
  const cudaDataType type = input == DType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
  a_layout_ = layout_of(type, m, k);
  b_layout_ = layout_of(type, n, k);
  out_layout_ = layout_of(CUDA_R_16BF, m, n);

  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference));
  check(cublasLtMatmulPreferenceSetAttribute(&preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                             &kWorkspaceBytes, sizeof(kWorkspaceBytes)));
  algorithms_.resize(4);
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      library(), operation, b_layout_.get(), a_layout_.get(), out_layout_.get(), out_layout_.get(),
      &preference, algorithms(), algorithms_.data(), &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status);
  algorithms_.resize(found);
}

void CublasLtGemm::launch(int algorithm, const void* a, const void* b, void* out, Stream stream) const {
  const float one = 1;
  const float zero = 0;
  check(cublasLtMatmul(library(), operation_.get(), &one, b, b_layout_.get(), a, a_layout_.get(), &zero, out,
                       out_layout_.get(), out, out_layout_.get(), &algorithms_.at(algorithm).algo,
                       workspace_.view().data, kWorkspaceBytes, stream));
}

}  // namespace samebits::bench
