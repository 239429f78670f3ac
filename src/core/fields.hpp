// The fields of a plain struct as a tuple, so that a binding is written once for every op.
#pragma once

#include <cstddef>
#include <tuple>
#include <type_traits>

namespace samebits {
namespace detail {

struct AnyField {
  template <class T>
  operator T() const;  // NOLINT(google-explicit-constructor)
};

// The most initializers that the struct takes.
template <class Struct, class... Fields>
consteval std::size_t count_fields() {
  if constexpr (requires { Struct{Fields{}..., AnyField{}}; }) {
    return count_fields<Struct, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

}  // namespace detail

// For an aggregate without base classes or C arrays. Static members do not count.
template <class Struct>
inline constexpr std::size_t kFieldCount = detail::count_fields<std::remove_cv_t<Struct>>();

// References to the fields, in order. They are const if `value` is.
template <class Struct>
constexpr auto tie_fields(Struct& value) {
  static_assert(std::is_aggregate_v<Struct>);
  static_assert(kFieldCount<Struct> >= 1 && kFieldCount<Struct> <= 20, "add a line below");
#define SAMEBITS_TIE(count, ...)                  \
  if constexpr (kFieldCount<Struct> == (count)) { \
    auto& [__VA_ARGS__] = value;                  \
    return std::tie(__VA_ARGS__);                 \
  }
  SAMEBITS_TIE(1, a)
  SAMEBITS_TIE(2, a, b)
  SAMEBITS_TIE(3, a, b, c)
  SAMEBITS_TIE(4, a, b, c, d)
  SAMEBITS_TIE(5, a, b, c, d, e)
  SAMEBITS_TIE(6, a, b, c, d, e, f)
  SAMEBITS_TIE(7, a, b, c, d, e, f, g)
  SAMEBITS_TIE(8, a, b, c, d, e, f, g, h)
  SAMEBITS_TIE(9, a, b, c, d, e, f, g, h, i)
  SAMEBITS_TIE(10, a, b, c, d, e, f, g, h, i, j)
  SAMEBITS_TIE(11, a, b, c, d, e, f, g, h, i, j, k)
  SAMEBITS_TIE(12, a, b, c, d, e, f, g, h, i, j, k, l)
  SAMEBITS_TIE(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  SAMEBITS_TIE(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  SAMEBITS_TIE(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  SAMEBITS_TIE(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  SAMEBITS_TIE(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  SAMEBITS_TIE(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  SAMEBITS_TIE(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  SAMEBITS_TIE(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
#undef SAMEBITS_TIE
}

// Calls visit(field) for each field, in order.
template <class Struct, class Visit>
constexpr void for_each_field(Struct& value, Visit&& visit) {
  std::apply([&](auto&... fields) { (visit(fields), ...); }, tie_fields(value));
}

}  // namespace samebits
