#pragma once

#include "checkpoint/checkpoint.hpp"
#include "models/storage.hpp"
#include "models/weight_slots.hpp"
#include "models/weight_writer.hpp"
#include "samebits/model.hpp"

namespace samebits {

// Brings a checkpoint's tensors to the model's device, in the dtype that the ops want.
class WeightPlacer {
 public:
  WeightPlacer(const Checkpoint& checkpoint, Storage& storage, WeightSlots& slots, const LoadOptions& options,
               bool ue8m0)
      : checkpoint_(checkpoint), storage_(storage), slots_(slots), options_(options), ue8m0_(ue8m0) {}

  [[nodiscard]] WeightSlots& slots() { return slots_; }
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
  // Gives back the memory behind each part of the checkpoint that it is told of.
  [[nodiscard]] OnRead evicting() const;
  void report_progress() const;

 private:
  const Checkpoint& checkpoint_;
  Storage& storage_;
  WeightSlots& slots_;
  const LoadOptions& options_;
  bool ue8m0_;
  WeightWriter writer_{device(), ue8m0_, evicting()};
};

}  // namespace samebits
