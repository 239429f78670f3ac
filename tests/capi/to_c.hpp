// From a C++ op to its C struct, as a C caller would fill it in.
#pragma once

#include <any>
#include <deque>

#include "capi/convert.hpp"

namespace samebits::testing {

template <class CStruct>
CStruct initialised() {
  CStruct value;
  std::memset(&value, 0xA5, sizeof value);
  SAMEBITS_INIT(&value, capi::Facts<CStruct>::kKind);
  return value;
}

// Owns what the structs that it fills point to.
class CWriter {
 public:
  void write(samebits_tensor& to, const TensorView& from) {
    to = {from.data,
          {static_cast<samebits_device_kind>(from.device.kind), from.device.index},
          static_cast<samebits_dtype>(from.dtype),
          from.rank()};
    std::ranges::copy(from.shape, to.shape);
    std::ranges::copy(from.strides, to.strides);
  }

  void write(const samebits_exl3_experts*& to, const Exl3ExpertViews& from) {
    to = &experts_.emplace_back(samebits_exl3_experts{from});
  }

  template <class CValue, class Value>
  void write(CValue& to, const std::optional<Value>& from) {
    if (!from) return;
    if constexpr (std::is_pointer_v<CValue>) {
      auto& pointed = keep<std::remove_cvref_t<decltype(*to)>>();
      write(pointed, *from);
      to = &pointed;
    } else {
      write(to, *from);
    }
  }

  template <class CList, class Item>
  void write(CList& to, const std::vector<Item>& from) {
    auto& items = keep<std::vector<std::remove_cvref_t<decltype(*to.items)>>>();
    for (const Item& item : from) write(items.emplace_back(), item);
    to = {items.data(), items.size()};
  }

  template <class CValue, class Value>
  void write(CValue& to, const Value& from) {
    if constexpr (std::is_scalar_v<Value>) {
      to = static_cast<CValue>(from);
    } else {
      if constexpr (capi::HasHeader<CValue>) to = initialised<CValue>();
      capi::for_each_pair(
          to, from, [&](std::string_view, auto& c_field, const auto& field) { this->write(c_field, field); });
    }
  }

 private:
  template <class T>
  T& keep() {
    return kept_.emplace_back().emplace<T>();
  }

  std::deque<std::any> kept_;
  std::deque<samebits_exl3_experts> experts_;
};

}  // namespace samebits::testing
