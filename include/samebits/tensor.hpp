#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "samebits/device.hpp"

namespace samebits {

enum class DType : std::uint8_t { f32, bf16, f16, e4m3, e8m0, f64, u8, i16, i32, i64 };

std::size_t size_of(DType dtype);
std::string_view to_string(DType dtype);

// Up to kMaxRank sizes or strides, outermost first.
class Dims {
 public:
  static constexpr int kMaxRank = 6;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values) : Dims(std::span(values.begin(), values.size())) {}
  explicit Dims(std::span<const std::int64_t> values);

  [[nodiscard]] int rank() const { return rank_; }
  // A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return values_.at(axis < 0 ? axis + rank_ : axis); }
  std::int64_t& operator[](int axis) { return values_.at(axis < 0 ? axis + rank_ : axis); }
  [[nodiscard]] const std::int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return values_.data() + rank_; }
  [[nodiscard]] std::int64_t product() const;
  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int rank_ = 0;
};

// "[3, 128]".
std::string to_string(const Dims& dims);

// Memory that somebody else owns. Strides count elements.
struct TensorView {
  void* data = nullptr;
  DType dtype = DType::f32;
  Device device;
  Dims shape;
  Dims strides;

  // A view of row-major memory without gaps.
  static TensorView packed(const void* data, DType dtype, const Dims& shape, Device device = Device::cpu());

  template <class T>
  [[nodiscard]] T* as() const {
    return static_cast<T*>(data);
  }
  [[nodiscard]] int rank() const { return shape.rank(); }
  [[nodiscard]] std::int64_t elements() const { return shape.product(); }
  [[nodiscard]] bool is_packed() const;
  // From the first element to the end of the last, gaps included.
  [[nodiscard]] std::size_t span_bytes() const;

  // Indices [first, first + count) of `axis`.
  [[nodiscard]] TensorView slice(int axis, std::int64_t first, std::int64_t count) const;
  // The same elements under another shape. Throws where that would need a copy.
  [[nodiscard]] TensorView reshape(const Dims& new_shape) const;
};

// Uninitialised, packed, 256-byte aligned memory with an owner. Moving it keeps its views valid.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, const Dims& shape, Device device = Device::cpu());

  // A packed copy of `source` on `device`, complete on return.
  static Tensor copy_of(const TensorView& source, Device device);

  [[nodiscard]] const TensorView& view() const { return view_; }
  operator const TensorView&() const { return view_; }  // NOLINT(google-explicit-constructor)
  template <class T>
  [[nodiscard]] T* as() const {
    return view_.as<T>();
  }

 private:
  struct Release {
    Device device;
    void operator()(void* data) const;
  };

  TensorView view_;
  std::unique_ptr<void, Release> memory_{nullptr, Release{}};
};

// Copies between views of one shape and dtype on any devices, in the order of `stream`. Each view must be
// evenly spaced rows that are contiguous inside. A copy to or from the CPU is done with that memory on
// return.
void copy(const TensorView& source, const TensorView& target, Stream stream = nullptr);

// Sets every byte of a packed view, in the order of `stream`.
void fill_bytes(const TensorView& target, std::uint8_t value, Stream stream = nullptr);

}  // namespace samebits
