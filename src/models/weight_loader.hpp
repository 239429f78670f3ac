#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/expert_layout.hpp"
#include "checkpoint/matrix_layout.hpp"
#include "checkpoint/quantization.hpp"
#include "models/experts.hpp"
#include "models/linear.hpp"
#include "models/storage.hpp"
#include "models/weight_placer.hpp"
#include "samebits/model.hpp"

namespace samebits {

// Takes a model's modules from a checkpoint, in whichever format each is stored. The views that it returns
// point into the checkpoint or the storage, and it notes them in `slots`.
class WeightLoader {
 public:
  struct Module {
    std::string name;  // Without ".weight".
    std::int64_t outputs;
    bool has_bias = false;
    bool as_stored = false;  // It is never quantized on load.
  };

  WeightLoader(Checkpoint& checkpoint, Storage& storage, WeightSlots& slots, const LoadOptions& options,
               Quantization scheme);

  // Comes first: its dtype is that of all activations and unquantized matrices.
  TensorView embedding(const std::string& module, std::int64_t vocabulary, std::int64_t hidden);
  // The whole factor of a norm, which is f32 if the checkpoint holds one less.
  TensorView norm(const std::string& module, std::int64_t size, bool adds_one);
  // An aligned copy of a small tensor of floats, as a vector.
  TensorView small(const std::string& name, const Dims& shape, bool adds_one = false);
  // Modules that read the same input. Neighbours share a GEMM where that changes no bit.
  Linear linear(const std::vector<Module>& modules, std::int64_t inputs);
  // One module as it is stored, with rows on 16-byte boundaries on every device.
  Linear aligned_linear(const std::string& module, std::int64_t outputs, std::int64_t inputs);
  // A tensor of an n-gram table. It stays in the file, at any address, whatever the device.
  TensorView fixed(const std::string& name, const Dims& shape, std::span<const DType> dtypes);
  // Never quantized on load. An EXL3 checkpoint may have its own though it is tied.
  Linear head(const std::string& module, bool tied);
  Experts experts(const std::string& module, const ExpertSizes& sizes);
  // A tensor that checkpoints may hold, though nothing needs it.
  void ignore(const std::string& name);
  void ignore_all_under(const std::string& prefix);
  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  // Refuses tensors that nothing took, and waits until the weights are in place.
  void finish();

 private:
  struct Pending {
    std::string module;
    StoredMatrix stored;
    DType dtype;  // That of the placed weight.

    [[nodiscard]] bool stacks_under(const Pending& above) const;
  };

  Pending take(const Module& module, std::int64_t inputs);
  Exl3Projection load_exl3(const Module& module, std::int64_t inputs);
  [[nodiscard]] bool stays_mapped(const Pending& pending) const {
    return placer_.stays_mapped(pending.stored.weight, pending.dtype);
  }
  Projection place(std::span<const Pending> stack);
  void note(const Pending& pending, const ScaledWeight& weight, const std::optional<TensorView>& bias,
            bool mapped);
  Projection copy_stacked(std::span<const Pending> stack);

  Checkpoint& checkpoint_;
  WeightPlacer placer_;
  MatrixLayout matrices_;
  std::string embedding_name_;
  TensorView stored_embedding_;
  TensorView embedding_;
};

}  // namespace samebits
