#pragma once

#include <optional>

#include "formats/dense.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

// e4m3 weights with a scale for each block of 128 x 128. Inputs are quantized as they arrive.
class Fp8Format final : public RowFormat {
 public:
  // With `ue8m0`, the scales that it computes are powers of two.
  Fp8Format(const DenseFormat& dense, bool rounds_vectors, bool ue8m0)
      : RowFormat(dense.dtype(), rounds_vectors), dense_(dense), ue8m0_(ue8m0) {}

  [[nodiscard]] std::string_view name() const override { return "fp8"; }
  [[nodiscard]] bool holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const override;
  StoredMatrix read(CheckpointReader& checkpoint, const MatrixSpec& spec) const override;
  std::vector<StoredMatrix> read_shards(CheckpointReader& checkpoint, const MatrixSpec& spec,
                                        std::int64_t shards) const override;
  [[nodiscard]] Tensor widened(const StoredMatrix& matrix) const override;
  [[nodiscard]] std::int64_t block() const override { return kFp8Block; }
  StoredMatrix read_update(Update& update, const std::string& name, const Dims& shape) const override;

 private:
  [[nodiscard]] Rows allocate(Storage& storage, const Dims& shape) const override;
  [[nodiscard]] std::vector<Write> writes(const StoredMatrix& source, const Rows& target) const override;
  [[nodiscard]] Product product(const Rows& rows, const std::optional<TensorView>& bias) const override;
  [[nodiscard]] ExpertProducts experts(const StackedWeights& gate, const StackedWeights& up,
                                       const StackedWeights& down) const override;

  const DenseFormat& dense_;
  bool ue8m0_;
};

// [..., ceil(N / 128), ceil(K / 128)] for a weight of [..., N, K].
Dims fp8_scale_shape(Dims weight_shape);

}  // namespace samebits
