// How checkpoints store the matrices that are not EXL3.
#pragma once

#include <optional>
#include <string>

#include "checkpoint/checkpoint.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// One module's tensors, on the CPU.
struct StoredMatrix {
  TensorView weight;            // [N, K], in the mapped file, at any address
  std::optional<Tensor> scale;  // Exactly when the weight is e4m3.
  std::optional<TensorView> bias;
};

// What a model's other tensors and config say about its matrices.
struct MatrixLayout {
  DType dtype = DType::bf16;  // Of the embeddings.
  bool exl3 = false;

  // Whether the module is EXL3, which only an EXL3 checkpoint may have.
  [[nodiscard]] bool is_exl3(const Checkpoint& checkpoint, const std::string& module) const;
  // The weight has `dtype` or is e4m3. In an EXL3 checkpoint it has `dtype` or is f16.
  StoredMatrix take(Checkpoint& checkpoint, const std::string& module, const Dims& shape,
                    bool has_bias) const;
};

}  // namespace samebits
