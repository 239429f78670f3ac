// The names of a struct's fields, read from the compiler's spelling of a pointer to each.
#pragma once

#include <array>
#include <string_view>
#include <utility>

#include "core/fields.hpp"

namespace samebits::capi {
namespace detail {

template <class Struct>
struct Specimen {
  static inline Struct value;
};

// Clang before 18 takes a pointer to a field as a template argument only inside a struct.
struct FieldAddress {
  const void* address;
};

constexpr bool is_in_name(char letter) {
  return (letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9') || letter == '_';
}

constexpr std::string_view last_identifier(const char* end) {
  while (!is_in_name(end[-1])) --end;
  const char* start = end;
  while (is_in_name(start[-1])) --start;
  return {start, static_cast<std::size_t>(end - start)};
}

// The signature ends like "...::value.samebits_rms_norm_args::epsilon))}]".
template <FieldAddress kField>
consteval auto name_of_field() {
  return last_identifier(__PRETTY_FUNCTION__ + sizeof __PRETTY_FUNCTION__ - 1);
}

struct Addresses {
  template <class... Fields>
  constexpr auto operator()(const Fields&... fields) const {
    return std::array<const void*, sizeof...(Fields)>{static_cast<const void*>(&fields)...};
  }
};

template <class Struct, std::size_t... kIndices>
consteval auto names_of_fields(std::index_sequence<kIndices...> /*indices*/) {
  constexpr auto kAddresses = apply_fields(Specimen<Struct>::value, Addresses{});
  return std::array<std::string_view, sizeof...(kIndices)>{
      name_of_field<FieldAddress{kAddresses[kIndices]}>()...};
}

}  // namespace detail

template <class Struct>
inline constexpr auto kFieldNames =
    detail::names_of_fields<Struct>(std::make_index_sequence<kFieldCount<Struct>>{});

}  // namespace samebits::capi
