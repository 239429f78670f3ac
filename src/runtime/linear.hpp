#pragma once

#include <vector>

#include "formats/format.hpp"
#include "runtime/forward.hpp"

namespace samebits {

// Projections of one input, in any formats, whose outputs lie side by side: query, key and value, say. The
// weights must not be written while any of its work is unfinished.
struct Linear {
  std::vector<Product> products;

  [[nodiscard]] InputForms reads() const;
  [[nodiscard]] std::int64_t outputs() const;
  // The weight, if that is one 16-bit matrix.
  [[nodiscard]] const TensorView* plain_matrix() const;

  // From an input that holds the forms that it reads.
  void multiply(OpRunner& execute, const Input& input, const TensorView& out) const;
  // From x, [rows, K] in the model's 16 bits.
  void apply(const Forward& pass, const TensorView& x, const TensorView& out) const;
  // From what `op` would write to x: see produce().
  template <class Op>
  void apply_after(const Forward& pass, const Op& op, const TensorView& x, const TensorView& out) const {
    const Input input = pass.input(x, reads());
    produce(pass.execute, op, input);
    multiply(pass.execute, input, out);
  }
};

}  // namespace samebits
