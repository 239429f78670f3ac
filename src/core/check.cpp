#include "core/check.hpp"

#include <algorithm>
#include <string>

#include "core/matrix.hpp"

namespace samebits {
namespace {

std::uintptr_t address(const TensorView& view) { return reinterpret_cast<std::uintptr_t>(view.data); }

// Whether two views whose spans overlap are different columns of the same rows.
bool interleave(const TensorView& low, const TensorView& high) {
  if (low.rank() < 2 || high.rank() < 2) return false;
  const auto pitch = [](const TensorView& view) {
    return is_matrix(view) && as_matrix(view).rows > 1 && !view.is_packed()
               ? static_cast<std::size_t>(as_matrix(view).row_bytes)
               : view.strides[0] * size_of(view.dtype);
  };
  const auto width = [&](const TensorView& view) {
    return is_matrix(view) && !view.is_packed() ? view.shape[-1] * size_of(view.dtype)
                                                : view.slice(0, 0, 1).span_bytes();
  };
  if (pitch(low) != pitch(high) || pitch(low) == 0) return false;
  const std::size_t offset = (address(high) - address(low)) % pitch(low);
  return offset >= width(low) && offset + width(high) <= pitch(low);
}

}  // namespace

void Argument::fail(std::string_view problem) const { refuse("{}: {} {}", op_, name_, problem); }

const Argument& Argument::dtype(std::span<const DType> allowed) const {
  if (std::ranges::find(allowed, view_.dtype) != allowed.end()) return *this;
  std::string names;
  for (const DType option : allowed)
    names += fmt::format("{}{}", names.empty() ? "" : " or ", to_string(option));
  fail(fmt::format("must be {}, not {}", names, to_string(view_.dtype)));
}

const Argument& Argument::rank(int expected) const {
  if (view_.rank() != expected) {
    fail(fmt::format("must have rank {}, not shape {}", expected, to_string(view_.shape)));
  }
  return *this;
}

const Argument& Argument::shape(const Dims& expected) const {
  if (view_.shape != expected) {
    fail(fmt::format("must have shape {}, not {}", to_string(expected), to_string(view_.shape)));
  }
  return *this;
}

const Argument& Argument::matrix() const {
  if (!is_matrix(view_)) {
    fail(fmt::format("must be evenly spaced, contiguous rows, but shape {} has strides {}",
                     to_string(view_.shape), to_string(view_.strides)));
  }
  const Matrix flat = as_matrix(view_);
  if (std::max(flat.rows, flat.columns) > kMaxExtent) {
    fail(fmt::format("has shape {}, past the limit of {} rows or columns", to_string(view_.shape),
                     kMaxExtent));
  }
  return *this;
}

const Argument& Argument::packed() const {
  if (!view_.is_packed()) {
    fail(fmt::format("must be contiguous, but shape {} has strides {}", to_string(view_.shape),
                     to_string(view_.strides)));
  }
  return *this;
}

const Argument& Argument::aligned(std::size_t bytes) const {
  bool holds = address(view_) % bytes == 0;
  for (int axis = 0; axis + 1 < view_.rank(); ++axis) {
    holds = holds && (view_.shape[axis] == 1 || view_.strides[axis] * size_of(view_.dtype) % bytes == 0);
  }
  if (!holds && view_.elements() > 0) fail(fmt::format("must have rows aligned to {} bytes", bytes));
  return *this;
}

const Argument& Argument::apart_from(std::string_view other_name, const TensorView& other) const {
  if (view_.elements() == 0 || other.elements() == 0) return *this;
  const bool is_low = address(view_) <= address(other);
  const TensorView& low = is_low ? view_ : other;
  const TensorView& high = is_low ? other : view_;
  if (address(low) + low.span_bytes() > address(high) && !interleave(low, high)) {
    fail(fmt::format("must not overlap {}", other_name));
  }
  return *this;
}

Argument Checker::tensor(std::string_view name, const TensorView& view) {
  const auto negative = [](std::int64_t value) { return value < 0; };
  require(view.rank() > 0, "{} is missing, or has rank 0", name);
  require(view.strides.rank() == view.rank(), "{} has {} strides for {} axes", name, view.strides.rank(),
          view.rank());
  require(std::ranges::none_of(view.shape, negative) && std::ranges::none_of(view.strides, negative),
          "{} has a negative size or stride", name);
  require(view.data != nullptr || view.elements() == 0, "{} has a null pointer", name);
  require(address(view) % size_of(view.dtype) == 0, "{} is not aligned to its element size", name);
  if (first_name_.empty()) {
    first_name_ = name;
    device_ = view.device;
  } else if (view.device != device_) {
    refuse("{}: {} is on {}, but {} is on {}", op_, name, to_string(view.device), first_name_,
           to_string(device_));
  }
  return {op_, name, view};
}

}  // namespace samebits
