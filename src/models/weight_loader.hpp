#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/quantization.hpp"
#include "models/linear.hpp"
#include "models/storage.hpp"
#include "samebits/model.hpp"

namespace samebits {

// Takes weights from a checkpoint and puts them where, and how, the ops want them. The views that it returns
// point into the checkpoint or the storage.
class WeightLoader {
 public:
  struct Module {
    std::string name;  // Without ".weight".
    std::int64_t outputs;
  };

  WeightLoader(Checkpoint& checkpoint, Storage& storage, const LoadOptions& options, Quantization scheme);

  // Comes first: its dtype is that of all activations and unquantized matrices.
  TensorView embedding(const std::string& module, std::int64_t vocabulary, std::int64_t hidden);
  TensorView norm(const std::string& module, std::int64_t size);
  // Modules that read the same input. Neighbours share a GEMM where that changes no bit.
  Linear linear(std::initializer_list<Module> modules, std::int64_t inputs, bool has_bias);
  // Never quantized on load. An EXL3 checkpoint may have its own though it is tied.
  Linear head(const std::string& module, bool tied);
  // Refuses tensors that nothing took, and waits until the weights are in place.
  void finish();

 private:
  struct Stored {
    TensorView weight;
    std::optional<Tensor> scale;
    std::optional<TensorView> bias;
    bool quantize = false;
    bool rounded = false;  // The weight is f16, and becomes bf16.

    [[nodiscard]] bool is_fp8() const { return quantize || scale; }
    [[nodiscard]] bool stacks_under(const Stored& above) const;
  };

  [[nodiscard]] bool is_exl3(const Module& module) const;
  Exl3Projection load_exl3(const Module& module, std::int64_t inputs, bool has_bias);
  Stored take(const Module& module, std::int64_t inputs, bool has_bias);
  Stored take_beside_exl3(const Module& module, std::int64_t inputs, bool has_bias);
  [[nodiscard]] bool stays_mapped(const Stored& stored) const {
    return !copies_ && !stored.quantize && !stored.rounded;
  }
  Projection place(std::span<const Stored> stack);
  Projection copy_stacked(std::span<const Stored> stack);
  void quantize(const TensorView& weight, const TensorView& q, const TensorView& scale) const;
  TensorView copy_of(const TensorView& source);
  void report_progress() const;

  Checkpoint& checkpoint_;
  Storage& storage_;
  const LoadOptions& options_;
  Quantization scheme_;
  bool copies_;
  TensorView stored_embedding_;
  TensorView embedding_;
};

}  // namespace samebits
