#include "runtime/linear.hpp"

#include <ranges>

namespace samebits {

InputForms Linear::reads() const {
  InputForms forms;
  for (const Product& product : products) forms = forms | product.reads;
  return forms;
}

const TensorView* Linear::plain_matrix() const {
  const std::optional<TensorView>& matrix = products.front().plain_matrix;
  return products.size() == 1 && matrix && !columns.is_divided() ? &*matrix : nullptr;
}

void Linear::multiply(Executor& execute, const Input& input, const TensorView& out) const {
  // Narrow products come last in a layout, and run first: a wide one loads its weights meanwhile.
  std::int64_t column = columns.held().end();
  for (const Product& product : std::views::reverse(products)) {
    column -= product.outputs;
    product.multiply(execute, input, out.slice(1, column, product.outputs));
  }
  if (gathers) execute.gather(columns, out);
}

void Linear::apply(const Forward& pass, const TensorView& x, const TensorView& out) const {
  pass.execute.gather(inputs, x);
  const Input input = pass.input(x, reads());
  complete(pass.execute, input);
  multiply(pass.execute, input, out);
}

Input Linear::to_produce(const Forward& pass, const TensorView& x) const {
  return inputs.is_divided() ? Input{{.plain = true}, inputs.held().columns_of(x)} : pass.input(x, reads());
}

void Linear::apply_produced(const Forward& pass, const TensorView& x, const TensorView& out) const {
  inputs.is_divided() ? apply(pass, x, out) : multiply(pass.execute, pass.input(x, reads()), out);
}

}  // namespace samebits
