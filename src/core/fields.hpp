// The fields of a plain struct, so that a binding is written once for every op.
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

// Returns use(the fields, in order). They are const if `value` is. Far quicker to compile than a tuple.
template <class Struct, class Use>
constexpr auto apply_fields(Struct& value, const Use& use) {
  static_assert(std::is_aggregate_v<Struct>);
  static_assert(kFieldCount<Struct> >= 1 && kFieldCount<Struct> <= 20, "add a line below");
#define SAMEBITS_APPLY(count, ...)                \
  if constexpr (kFieldCount<Struct> == (count)) { \
    auto& [__VA_ARGS__] = value;                  \
    return use(__VA_ARGS__);                      \
  }
  SAMEBITS_APPLY(1, a)
  SAMEBITS_APPLY(2, a, b)
  SAMEBITS_APPLY(3, a, b, c)
  SAMEBITS_APPLY(4, a, b, c, d)
  SAMEBITS_APPLY(5, a, b, c, d, e)
  SAMEBITS_APPLY(6, a, b, c, d, e, f)
  SAMEBITS_APPLY(7, a, b, c, d, e, f, g)
  SAMEBITS_APPLY(8, a, b, c, d, e, f, g, h)
  SAMEBITS_APPLY(9, a, b, c, d, e, f, g, h, i)
  SAMEBITS_APPLY(10, a, b, c, d, e, f, g, h, i, j)
  SAMEBITS_APPLY(11, a, b, c, d, e, f, g, h, i, j, k)
  SAMEBITS_APPLY(12, a, b, c, d, e, f, g, h, i, j, k, l)
  SAMEBITS_APPLY(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  SAMEBITS_APPLY(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  SAMEBITS_APPLY(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  SAMEBITS_APPLY(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  SAMEBITS_APPLY(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  SAMEBITS_APPLY(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  SAMEBITS_APPLY(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  SAMEBITS_APPLY(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
#undef SAMEBITS_APPLY
}

// References to the fields.
template <class Struct>
constexpr auto tie_fields(Struct& value) {
  return apply_fields(value, [](auto&... fields) { return std::tie(fields...); });
}

// Calls visit(field) for each field, in order.
template <class Struct, class Visit>
constexpr void for_each_field(Struct& value, Visit&& visit) {
  apply_fields(value, [&](auto&... fields) { (visit(fields), ...); });
}

}  // namespace samebits
