// cuBLASLt, timed in the same run as a control.
#pragma once

#include <cublasLt.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "samebits/tensor.hpp"

namespace samebits::bench {

// out[M][N] in bf16 from packed a[M][K] and b[N][K], in bf16 or in e4m3 with block scales.
class CublasLtGemm {
 public:
  // In FP8 it takes only multiples of four rows, so callers pad M to padded_rows().
  static std::int64_t padded_rows(DType input, std::int64_t m) {
    return input == DType::e4m3 ? (m + 3) / 4 * 4 : m;
  }
  static int version() { return static_cast<int>(cublasLtGetVersion()); }

  CublasLtGemm(DType input, std::int64_t m, std::int64_t n, std::int64_t k);

  // How many algorithms its heuristic offers, best first, up to four. Zero if it refuses the shape.
  [[nodiscard]] int algorithms() const { return static_cast<int>(algorithms_.size()); }
  void launch(int algorithm, const void* a, const void* b, void* out, Stream stream) const;

 private:
  template <class Handle>
  using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

  Owned<cublasLtMatmulDesc_t> operation_;
  Owned<cublasLtMatrixLayout_t> a_layout_;
  Owned<cublasLtMatrixLayout_t> b_layout_;
  Owned<cublasLtMatrixLayout_t> out_layout_;
  Tensor a_scale_;
  Tensor b_scale_;
  Tensor workspace_;
  std::vector<cublasLtMatmulHeuristicResult_t> algorithms_;
};

}  // namespace samebits::bench
