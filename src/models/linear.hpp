#pragma once

#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "models/executor.hpp"
#include "models/storage.hpp"
#include "samebits/exl3.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

// The operands that one GEMM takes from a checkpoint.
struct Projection {
  TensorView weight;                // [N, K] bf16, f16 or e4m3
  std::optional<TensorView> scale;  // Exactly when the weight is e4m3.
  std::optional<TensorView> bias;
};

struct Exl3Projection {
  Exl3Linear op;         // All but x and out.
  std::int64_t outputs;  // Without padding.
};

// Room for the quantized input of any linear layer, up to a size.
class Fp8Scratch {
 public:
  Fp8Scratch(Storage& storage, std::int64_t rows, std::int64_t columns);

  // For an input of x's shape.
  [[nodiscard]] TensorView values(const TensorView& x) const;
  [[nodiscard]] TensorView scales(const TensorView& x) const;
  void quantize(Executor& execute, const TensorView& x, bool ue8m0) const;

 private:
  TensorView values_;
  TensorView scales_;
};

// In which forms some layers read their common input.
struct InputForms {
  bool plain = false;
  bool fp8 = false;
  bool ue8m0 = false;

  friend InputForms operator|(InputForms a, InputForms b) {
    return {a.plain || b.plain, a.fp8 || b.fp8, a.ue8m0 || b.ue8m0};
  }
};

// Projections of one input, whose outputs lie side by side: query, key and value, say.
struct Linear {
  std::vector<std::variant<Projection, Exl3Projection>> projections;
  bool ue8m0 = false;

  [[nodiscard]] InputForms reads() const;
  [[nodiscard]] bool has_fp8() const { return fp8_columns() > 0; }
  // How wide its input is in an Fp8Scratch; zero if it reads none.
  [[nodiscard]] std::int64_t fp8_columns() const;
  // The weight, if that is one 16-bit matrix.
  [[nodiscard]] const TensorView* plain_matrix() const;
  // x is [rows, K]. The weights must not be written while any of the work is unfinished.
  void apply(Executor& execute, const TensorView& x, const TensorView& out, const Fp8Scratch& scratch) const;
  // The same where x and the scratch already hold whichever forms it reads.
  void multiply(Executor& execute, const TensorView& x, const TensorView& out,
                const Fp8Scratch& scratch) const;
};

}  // namespace samebits
