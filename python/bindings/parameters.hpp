// The names and types of the values that Arguments takes for an op, read from its struct.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "arguments.hpp"
#include "capi/field_names.hpp"

namespace samebits {

// As PyTorch's schemas spell it. A 64-bit integer is a size, which a compiled graph may leave open.
template <class Value>
consteval std::string_view schema_type() {
  if (std::is_same_v<Value, TensorView>) return "Tensor";
  if (std::is_same_v<Value, DType>) return "ScalarType";
  if (std::is_same_v<Value, bool>) return "bool";
  if (std::is_same_v<Value, std::int64_t>) return "SymInt";
  if (std::is_integral_v<Value>) return "int";
  return std::is_floating_point_v<Value> ? "float" : "str";
}

class Parameters {
 public:
  struct Place {
    std::string_view parent;  // The field whose struct this one is in, if that is not the op.
    std::string_view name;
    bool is_optional = false;
    bool is_list = false;
  };

  template <class Value>
  void add(const Value& value, Place place) {
    if constexpr (SpreadOut<Value>) {
      place.parent = place.name;
      const std::string_view* name = capi::kFieldNames<Value>.data();
      apply_fields(value, [&](const auto&... fields) { ((place.name = *name++, add(fields, place)), ...); });
    } else {
      append(place, schema_type<Value>());
    }
  }

  template <class Value>
  void add(const std::optional<Value>& /*value*/, Place place) {
    place.is_optional = true;
    add(Value{}, place);
  }

  template <class Value>
  void add(const std::vector<Value>& /*value*/, Place place) {
    place.is_list = true;
    add(Value{}, place);
  }

  // Tuples of a path, such as "gate.scale", and a type, such as "Tensor?".
  [[nodiscard]] const nb::list& list() const { return list_; }

 private:
  void append(const Place& place, std::string_view type);

  nb::list list_;
};

}  // namespace samebits
