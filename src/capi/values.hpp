// The C values that are converted whole, and not field by field.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "capi/boundary.hpp"
#include "capi/structs.hpp"

namespace samebits::capi {

// The C and C++ enumerators have the same numbers, from zero.
template <class Enum>
inline constexpr std::uint32_t kValueCount = kEnumerators<Enum>.size();
template <>
inline constexpr std::uint32_t kValueCount<bool> = 2;
template <>
inline constexpr std::uint32_t kValueCount<Device::Kind> = SAMEBITS_CUDA + 1;
template <>
inline constexpr std::uint32_t kValueCount<DType> = SAMEBITS_I64 + 1;

template <class T>
concept Enumerated = kValueCount<T> >
0;

void check_below(const Place& place, std::uint32_t value, std::uint32_t count);

// `from` is deduced, so that a field of another type does not compile.
template <std::same_as<std::uint32_t> Number, Enumerated Enum>
void convert_value(const Place& place, Number from, Enum& to) {
  check_below(place, from, kValueCount<Enum>);
  to = static_cast<Enum>(from);
}

template <class Number>
requires std::is_arithmetic_v<Number>
void convert_value(const Place& /*place*/, Number from, Number& to) { to = from; }

template <std::same_as<float> Number>
void convert_value(const Place& /*place*/, Number from, std::optional<float>& to) {
  if (from != 0) to = from;
}

void convert_value(const Place& place, const samebits_device& from, Device& to);
void convert_value(const Place& place, const samebits_tensor& from, TensorView& to);
void convert_value(const Place& place, const samebits_tensor& from, std::optional<TensorView>& to);
void convert_value(const Place& place, const samebits_exl3_experts* from, Exl3ExpertViews& to);

// `count` contiguous elements that a function got as a pointer.
TensorView vector_at(const Place& place, const void* data, DType dtype, std::size_t count,
                     Device device = Device::cpu());

}  // namespace samebits::capi
