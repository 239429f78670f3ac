#include "runtime/linear.hpp"

#include <ranges>

namespace samebits {

InputForms Linear::reads() const {
  InputForms forms;
  for (const Product& product : products) forms = forms | product.reads;
  return forms;
}

std::int64_t Linear::outputs() const {
  std::int64_t total = 0;
  for (const Product& product : products) total += product.outputs;
  return total;
}

const TensorView* Linear::plain_matrix() const {
  const std::optional<TensorView>& matrix = products.front().plain_matrix;
  return products.size() == 1 && matrix ? &*matrix : nullptr;
}

void Linear::multiply(OpRunner& execute, const Input& input, const TensorView& out) const {
  // Narrow products come last in a layout, and run first: a wide one loads its weights meanwhile.
  std::int64_t column = outputs();
  for (const Product& product : std::views::reverse(products)) {
    column -= product.outputs;
    product.multiply(execute, input, out.slice(1, column, product.outputs));
  }
}

void Linear::apply(const Forward& pass, const TensorView& x, const TensorView& out) const {
  const Input input = pass.input(x, reads());
  complete(pass.execute, input);
  multiply(pass.execute, input, out);
}

}  // namespace samebits
