#pragma once

#include "formats/row_format.hpp"

namespace samebits {

// Matrices in the model's 16 bits. Other floats are rounded to those.
class DenseFormat final : public RowFormat {
 public:
  // A converter may pad both sizes of a matrix to a multiple of `padding`.
  DenseFormat(DType dtype, bool rounds_vectors, std::int64_t padding)
      : RowFormat(dtype, rounds_vectors), padding_(padding) {}

  [[nodiscard]] std::string_view name() const override { return to_string(dtype()); }
  [[nodiscard]] bool holds(const CheckpointReader& /*checkpoint*/,
                           const MatrixSpec& /*spec*/) const override {
    return true;
  }
  StoredMatrix read(CheckpointReader& checkpoint, const MatrixSpec& spec) const override;
  [[nodiscard]] Tensor widened(const StoredMatrix& matrix) const override {
    return matrix.parts.at("weight").read_as(dtype());
  }
  [[nodiscard]] std::int64_t block() const override { return 1; }
  // A matrix of this format, from floats that have been checked.
  [[nodiscard]] StoredMatrix matrix_of(const StoredTensor& weight) const;
  StoredMatrix read_update(Update& update, const std::string& name, const Dims& shape) const override;

 private:
  [[nodiscard]] Rows allocate(Storage& storage, const Dims& shape) const override;
  [[nodiscard]] std::vector<Write> writes(const StoredMatrix& source, const Rows& target) const override;
  [[nodiscard]] Product product(const Rows& rows, const std::optional<TensorView>& bias) const override;
  [[nodiscard]] ExpertProducts experts(const StackedWeights& gate, const StackedWeights& up,
                                       const StackedWeights& down) const override;

  std::int64_t padding_;
};

}  // namespace samebits
