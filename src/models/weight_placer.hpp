#pragma once

#include <cstdint>
#include <optional>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/matrix_layout.hpp"
#include "models/storage.hpp"
#include "samebits/model.hpp"

namespace samebits {

// A matrix, or a stack of them, with the scales that it has if it is e4m3.
struct ScaledWeight {
  TensorView weight;
  std::optional<TensorView> scale;

  static ScaledWeight of(const StoredMatrix& stored);
  // Of each matrix. With scales, `first` must start a block.
  [[nodiscard]] ScaledWeight rows(std::int64_t first, std::int64_t count) const;
};

// Brings a checkpoint's tensors to the model's device, in the dtype that the ops want.
class WeightPlacer {
 public:
  WeightPlacer(const Checkpoint& checkpoint, Storage& storage, const LoadOptions& options, bool ue8m0)
      : checkpoint_(checkpoint), storage_(storage), options_(options), ue8m0_(ue8m0) {}

  [[nodiscard]] Device device() const { return storage_.device(); }
  [[nodiscard]] bool ue8m0() const { return ue8m0_; }
  [[nodiscard]] bool quantizes() const { return options_.quant == Quant::fp8; }
  // Whether ops that want `dtype` can read the tensor where the checkpoint has it.
  [[nodiscard]] bool stays_mapped(const TensorView& stored, DType dtype) const;

  // The checkpoint's tensor itself if it can stay mapped, or else a packed copy.
  TensorView place(const TensorView& stored);
  TensorView copy_of(const TensorView& source);
  TensorView allocate_packed(DType dtype, const Dims& shape) { return storage_.packed(dtype, shape); }
  // Room for [..., N, K], with aligned rows.
  ScaledWeight allocate(DType dtype, const Dims& shape);
  // Copies one matrix of the checkpoint. Where the target has another dtype, it quantizes or rounds.
  void write(const ScaledWeight& stored, const ScaledWeight& target);
  void report_progress() const;

 private:
  void quantize(const TensorView& weight, const TensorView& q, const TensorView& scale);
  TensorView stage(const TensorView& weight);

  const Checkpoint& checkpoint_;
  Storage& storage_;
  const LoadOptions& options_;
  bool ue8m0_;
  Tensor staging_;  // Serves every matrix in turn: a model may have tens of thousands.
};

}  // namespace samebits
