#pragma once

#include "formats/row_format.hpp"

namespace samebits {

// Experts in 4-bit floats, with a power of two for each 32 weights of a row. They stay packed on the device.
class Mxfp4Format final : public RowFormat {
 public:
  explicit Mxfp4Format(DType dtype) : RowFormat(dtype, false) {}

  [[nodiscard]] std::string_view name() const override { return "mxfp4"; }
  [[nodiscard]] bool holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const override;
  StoredMatrix read(CheckpointReader& checkpoint, const MatrixSpec& spec) const override;
  [[nodiscard]] std::int64_t block() const override { return 1; }
  StoredMatrix read_update(Update& update, const std::string& name, const Dims& shape) const override;

 private:
  [[nodiscard]] Rows allocate(Storage& storage, const Dims& shape) const override;
  [[nodiscard]] std::vector<Write> writes(const StoredMatrix& source, const Rows& target) const override;
  [[nodiscard]] Product product(const Rows& rows, const std::optional<TensorView>& bias) const override;
  [[nodiscard]] ExpertProducts experts(const StackedWeights& gate, const StackedWeights& up,
                                       const StackedWeights& down) const override;
};

}  // namespace samebits
