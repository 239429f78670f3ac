#include "runtime/linear.hpp"

#include <algorithm>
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

bool Linear::can_add() const {
  return gathers && !columns.is_divided() &&
         std::ranges::all_of(products, [](const Product& product) { return product.add != nullptr; });
}

bool Linear::activate(Executor& execute, const Input& input, const Activation& activation,
                      const TensorView& out) const {
  return products.size() == 1 && products.front().activate &&
         products.front().activate(execute, input, activation, out);
}

void Linear::multiply(Executor& execute, const Input& input, const Output& out) const {
  // Narrow products come last in a layout, and run first: a wide one loads its weights meanwhile.
  std::int64_t column = columns.held().end();
  for (const Product& product : std::views::reverse(products)) {
    column -= product.outputs;
    (out.adds ? product.add : product.multiply)(execute, input, out.slice(1, column, product.outputs));
  }
  if (gathers) execute.gather(columns, out);
}

void Linear::apply(const Forward& pass, const TensorView& x, const Output& out) const {
  pass.execute.gather(inputs, x);
  const Input input = pass.input(x, reads());
  complete(pass.execute, input);
  multiply(pass.execute, input, out);
}

bool Linear::apply_activated(const Forward& pass, const SwiGlu& swiglu, const Output& out) const {
  const Product& product = products.front();
  if (!pass.fuses_passes() || products.size() > 1 || !product.multiply_activated || inputs.is_divided() ||
      columns.is_divided())
    return false;
  product.multiply_activated(pass.execute, swiglu, out, out.adds);
  return true;
}

Input Linear::to_produce(const Forward& pass, const TensorView& x) const {
  return inputs.is_divided() ? Input{{.plain = true}, inputs.held().columns_of(x)} : pass.input(x, reads());
}

void Linear::apply_produced(const Forward& pass, const TensorView& x, const Output& out) const {
  inputs.is_divided() ? apply(pass, x, out) : multiply(pass.execute, pass.input(x, reads()), out);
}

}  // namespace samebits
