// From C structs to the C++ structs that they mirror. A pair compiles only if its fields have the same names,
// in the same order, and matching types.
#pragma once

#include <algorithm>
#include <cstring>
#include <optional>
#include <vector>

#include "capi/field_names.hpp"
#include "capi/values.hpp"

namespace samebits::capi {

template <class CStruct>
concept HasHeader = std::same_as<decltype(CStruct::header), samebits_header>;

template <class CValue, class Value>
concept ConvertsWhole = requires(const Place& place, const CValue& from, Value& to) {
  convert_value(place, from, to);
};

// Calls visit(name, the C field, the C++ field) for each field but a header.
template <class CStruct, class Mirror, class Visit>
void for_each_pair(CStruct& c_struct, Mirror& mirror, const Visit& visit) {
  constexpr std::size_t kFirst = HasHeader<CStruct> ? 1 : 0;
  constexpr auto& kNames = kFieldNames<std::remove_const_t<Mirror>>;
  constexpr auto& kCNames = kFieldNames<std::remove_const_t<CStruct>>;
  static_assert(std::equal(kNames.begin(), kNames.end(), kCNames.begin() + kFirst, kCNames.end()),
                "samebits.h and the C++ header must have the same fields in the same order: "
                "run scripts/generate_ops.py");
  const auto pair_up = [&](auto&... c_fields) {
    apply_fields(mirror, [&](auto&... fields) {
      const std::string_view* name = kNames.data();
      (visit(*name++, c_fields, fields), ...);
    });
  };
  if constexpr (HasHeader<CStruct>) {
    apply_fields(c_struct,
                 [&](const samebits_header& /*header*/, auto&... c_fields) { pair_up(c_fields...); });
  } else {
    apply_fields(c_struct, pair_up);
  }
}

// Copies what a C++ struct starts with that is not zero: numbers and enumerators, at any depth.
// A class and no lambda, so that it is instantiated once for each type of field, and not for each struct too.
struct StoreDefault {
  template <class CValue, class Value>
  void operator()(std::string_view /*name*/, CValue& to, const Value& from) const {
    if constexpr (std::is_scalar_v<Value>) {
      to = static_cast<CValue>(from);
    } else if constexpr (std::is_aggregate_v<Value> && !ConvertsWhole<CValue, Value>) {
      for_each_pair(to, from, *this);
    }
  }
};

template <HasHeader CStruct>
const CStruct& defaults() {
  static const CStruct kDefaults = [] {
    static CStruct filled;  // Static, so that its padding is zero too.
    using Mirror = typename Facts<CStruct>::Mirror;
    if constexpr (!std::is_void_v<Mirror>) StoreDefault{}({}, filled, Mirror{});
    return filled;
  }();
  return kDefaults;
}

template <HasHeader CStruct>
void check_header(const Place& place, const CStruct* given) {
  check_header(place, reinterpret_cast<const samebits_header*>(given),
               {Facts<CStruct>::kName, Facts<CStruct>::kKind, kFirstSize<CStruct>, sizeof(CStruct)});
}

// A caller's struct may be from an earlier release, and so shorter. The fields that it lacks get defaults.
template <HasHeader CStruct>
CStruct load(const Place& place, const CStruct* given) {
  check_header(place, given);
  CStruct whole = defaults<CStruct>();
  std::memcpy(&whole, given, given->header.size);
  return whole;
}

// Writes back what `load` gave, as far as the caller's struct reaches.
template <HasHeader CStruct>
void store(const CStruct& whole, CStruct* given) {
  std::memcpy(given, &whole, whole.header.size);
}

template <class CValue, class Value>
void convert(const Place& place, const CValue& from, Value& to);

struct ConvertField {
  template <class CValue, class Value>
  void operator()(std::string_view name, const CValue& from, Value& to) const {
    convert({name, parent}, from, to);
  }

  const Place* parent;
};

template <class CItem, class Item>
void convert_list(const Place& place, const CItem* items, std::size_t count, std::vector<Item>& to) {
  constexpr std::size_t kMaxItems = std::size_t{1} << 16;  // No op takes as many.
  if (count > kMaxItems) place.refuse("has too many items");
  if (items == nullptr && count > 0) Place{"items", &place}.refuse("is a null pointer");
  for (std::size_t index = 0; index < count; ++index) {
    const Place item{.parent = &place, .index = index};
    if constexpr (HasHeader<CItem>) {
      const CItem whole = load(item, items);
      convert(item, whole, to.emplace_back());
      items = reinterpret_cast<const CItem*>(reinterpret_cast<const std::byte*>(items) + whole.header.size);
    } else {
      convert(item, items[index], to.emplace_back());
    }
  }
}

template <class CValue, class Value>
void convert(const Place& place, const CValue& from, Value& to) {
  if constexpr (ConvertsWhole<CValue, Value>) {
    convert_value(place, from, to);
  } else if constexpr (std::is_pointer_v<CValue>) {
    if (from != nullptr) convert(place, *from, to.emplace());
  } else if constexpr (requires { from.items; }) {
    convert_list(place, from.items, from.count, to);
  } else {
    for_each_pair(from, to, ConvertField{&place});
  }
}

// Checks a caller's struct, and converts it.
template <HasHeader CStruct>
auto mirror_of(const CStruct* given) {
  const Place place{Facts<CStruct>::kName};
  typename Facts<CStruct>::Mirror mirror;
  convert(place, load(place, given), mirror);
  return mirror;
}

}  // namespace samebits::capi
