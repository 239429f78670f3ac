#include "arguments.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <bit>
#include <functional>

#include "core/float_environment.hpp"
#include "core/refuse.hpp"
#include "torch.hpp"

namespace samebits {

nb::handle Arguments::at(std::size_t index) const {
  if (!element_) return values_[index];
  return PySequence_Fast_GET_ITEM(values_[index], static_cast<Py_ssize_t>(*element_));
}

void Arguments::refuse_last(std::string_view expected) const {
  const nb::handle value = at(next_ - 1);
  const bool is_short = value.is_none() || PyLong_Check(value.ptr()) || PyUnicode_Check(value.ptr());
  const nb::str found = is_short ? nb::repr(value) : nb::inst_name(value);
  refuse("{} must be {}, not {:.40}", names_[next_ - 1], expected, found.c_str());
}

void Arguments::add_to_form(std::uint64_t value) {
  form_ = std::rotl((form_ ^ value) * 0x9E3779B97F4A7C15, 23);
}

template <class Number>
Number Arguments::take_number(std::string_view expected) {
  Number number{};
  if (!nb::try_cast(take(), number)) refuse_last(expected);
  if constexpr (std::is_integral_v<Number>) add_to_form(number);
  return number;
}

std::size_t Arguments::take_choice(std::span<const std::string_view> choices) {
  std::string_view text;
  const auto found = nb::try_cast(take(), text) ? std::ranges::find(choices, text) : choices.end();
  if (found == choices.end()) refuse_last(fmt::format("'{}'", fmt::join(choices, "' or '")));
  return found - choices.begin();
}

bool Arguments::skip_nones(std::size_t count) {
  for (std::size_t i = next_; i < next_ + count; ++i) {
    if (!at(i).is_none()) return false;
  }
  next_ += count;
  return true;
}

std::size_t Arguments::common_length(std::size_t count) const {
  for (std::size_t i = next_; i < next_ + count; ++i) {
    if (!PyList_Check(values_[i]) && !PyTuple_Check(values_[i])) refuse("{} must be a list", names_[i]);
    if (nb::len(values_[i]) != nb::len(values_[next_]))
      refuse("{} and {} must have the same length", names_[next_], names_[i]);
  }
  return nb::len(values_[next_]);
}

void Arguments::read(TensorView& field) {
  const std::string& name = names_[next_];
  const nb::handle value = take();
  const bool is_plain = torch::is_plain_tensor(value);
  if (!is_plain && !torch::is_tensor(value)) refuse_last("a torch.Tensor");
  const std::optional<TensorView> view =
      is_plain || takes_subclasses_ ? torch::borrow(value, name) : std::nullopt;
  if (view) {
    field = *view;
    device_ = view->device;
    add_to_form(next_ << 8 | static_cast<std::size_t>(view->dtype));
    add_to_form(device_.is_cuda() ? device_.index : -1);
    for (const std::int64_t size : view->shape) add_to_form(size);
    for (const std::int64_t stride : view->strides) add_to_form(stride);
  } else {
    unreadable_ = name;
  }
}

void Arguments::read(bool& field) { field = take_number<bool>("True or False"); }
void Arguments::read(int& field) { field = take_number<int>("a 32-bit integer"); }
void Arguments::read(std::int64_t& field) { field = take_number<std::int64_t>("a 64-bit integer"); }
void Arguments::read(float& field) { field = nearest_float(take_number<double>("a number")); }
void Arguments::read(double& field) { field = take_number<double>("a number"); }

void Arguments::read(std::string_view& field) {
  if (!nb::try_cast(take(), field)) refuse_last("a string");
  add_to_form(std::hash<std::string_view>{}(field));
}

void Arguments::read(DType& field) {
  const nb::str text(take());
  const std::string_view name = text.c_str();
  if (name != "torch.bfloat16" && name != "torch.float16")
    refuse("{} must be torch.bfloat16 or torch.float16, not {:.40}", names_[next_ - 1], name);
  field = name == "torch.float16" ? DType::f16 : DType::bf16;
}

}  // namespace samebits
