#pragma once

#include <vector>

#include "formats/format.hpp"
#include "runtime/forward.hpp"

namespace samebits {

// Where a product goes.
struct Output : TensorView {
  Output(const TensorView& rows, bool is_added_to = false)  // NOLINT(google-explicit-constructor)
      : TensorView(rows), adds(is_added_to) {}

  bool adds;  // It is added to what is there.
};

// Projections of one input, in any formats, whose outputs lie side by side: query, key and value, say. The
// weights must not be written while any of its work is unfinished.
struct Linear {
  std::vector<Product> products;  // They give the columns that this rank holds.
  Shares columns;
  Shares inputs = Shares();  // If they are divided, each rank has made only its own columns of x.
  bool gathers = true;       // Otherwise it writes only the columns that this rank holds.

  [[nodiscard]] InputForms reads() const;
  [[nodiscard]] std::int64_t outputs() const { return columns.total(); }
  // The weight, if that is one whole 16-bit matrix.
  [[nodiscard]] const TensorView* plain_matrix() const;

  // Whether an Output may add.
  [[nodiscard]] bool can_add() const;

  // See Product.
  [[nodiscard]] bool activate(Executor& execute, const Input& input, const Activation& activation,
                              const TensorView& out) const;
  // From an input that holds the forms that it reads.
  void multiply(Executor& execute, const Input& input, const Output& out) const;
  // From x, [rows, K] in the model's 16 bits.
  void apply(const Forward& pass, const TensorView& x, const Output& out) const;

  // What produce() is to write for x, and the product once it has.
  [[nodiscard]] Input to_produce(const Forward& pass, const TensorView& x) const;
  void apply_produced(const Forward& pass, const TensorView& x, const Output& out) const;
  // From the result of `swiglu`, without storing it. False, with nothing done, if the format cannot or the
  // rows are few.
  [[nodiscard]] bool apply_activated(const Forward& pass, const SwiGlu& swiglu, const Output& out) const;
  // From what `op` would write to x.
  template <class Op>
  void apply_after(const Forward& pass, const Op& op, const TensorView& x, const Output& out) const {
    produce(pass.execute, op, to_produce(pass, x));
    apply_produced(pass, x, out);
  }
};

}  // namespace samebits
