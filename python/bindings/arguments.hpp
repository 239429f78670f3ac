// Fills any op's struct from Python values, one for each field in order.
//
// A nested struct is spread out. An optional one is absent if all its values are None, and a vector of
// structs takes a list for each field. Enums are strings.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "bindings.hpp"
#include "core/fields.hpp"
#include "ops/all_ops.hpp"

namespace samebits {

template <class T>
concept SpreadOut = std::is_aggregate_v<T> && !std::is_same_v<T, TensorView>;

template <class T>
concept Choice = !kEnumerators<T>.empty();

// How many Python values a field takes.
template <class Field>
inline constexpr std::size_t kValueCount = 1;
template <class Field>
inline constexpr std::size_t kValueCount<std::optional<Field>> = kValueCount<Field>;
template <class Field>
inline constexpr std::size_t kValueCount<std::vector<Field>> = kValueCount<Field>;
template <class... Fields>
inline constexpr std::size_t kValueCount<std::tuple<Fields&...>> = (kValueCount<Fields> + ...);
template <SpreadOut Struct>
inline constexpr std::size_t kValueCount<Struct> = kValueCount<decltype(tie_fields(std::declval<Struct&>()))>;

class Arguments {
 public:
  // There is a name for each value.
  Arguments(std::span<const std::string> names, std::span<PyObject* const> values)
      : names_(names), values_(values) {}

  // The name of a tensor that is a subclass or has no strided memory. Its field is left empty.
  [[nodiscard]] std::string_view unreadable() const { return unreadable_; }
  // Of the last tensor read. Ops refuse a mixture.
  [[nodiscard]] Device device() const { return device_; }
  // A hash of the layouts and integers read, which are what usually decides the size of a workspace.
  [[nodiscard]] std::uint64_t form() const { return form_; }
  void take_subclasses() { takes_subclasses_ = true; }

  void read(TensorView& field);
  void read(bool& field);
  void read(int& field);
  void read(std::int64_t& field);
  void read(float& field);
  void read(double& field);
  void read(std::string_view& field);
  void read(DType& field);

  template <Choice Enum>
  void read(Enum& field) {
    field = static_cast<Enum>(take_choice(kEnumerators<Enum>));
  }

  template <SpreadOut Struct>
  void read(Struct& fields) {
    for_each_field(fields, [this](auto& field) { this->read(field); });
  }

  template <class Field>
  void read(std::optional<Field>& field) {
    if (!skip_nones(kValueCount<Field>)) read(field.emplace());
  }

  template <class Field>
  void read(std::vector<Field>& field) {
    field.resize(common_length(kValueCount<Field>));
    const std::size_t first = next_;
    for (std::size_t i = 0; i < field.size(); ++i) {
      next_ = first;
      element_ = i;
      read(field[i]);
    }
    element_.reset();
    next_ = first + kValueCount<Field>;
  }

 private:
  [[nodiscard]] nb::handle at(std::size_t index) const;
  nb::handle take() { return at(next_++); }
  [[noreturn]] void refuse_last(std::string_view expected) const;
  template <class Number>
  Number take_number(std::string_view expected);
  std::size_t take_choice(std::span<const std::string_view> choices);
  void add_to_form(std::uint64_t value);
  bool skip_nones(std::size_t count);
  [[nodiscard]] std::size_t common_length(std::size_t count) const;

  std::span<const std::string> names_;
  std::span<PyObject* const> values_;
  std::size_t next_ = 0;
  std::optional<std::size_t> element_;  // While reading lists.
  std::string_view unreadable_;
  Device device_;
  std::uint64_t form_ = 1;
  bool takes_subclasses_ = false;
};

}  // namespace samebits
