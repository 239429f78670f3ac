#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "samebits/tensor.hpp"

namespace samebits {

// What decides which variant is fastest for a call: a few named sizes, which make its shape, and a row count.
// Tables store the names, so changing an op's key leaves its old entries unused.
struct TuningKey {
  struct Size {
    std::string_view name;
    std::int64_t value = 0;

    friend bool operator==(const Size&, const Size&) = default;
  };

  std::string_view op;
  std::int64_t rows = 0;
  std::array<Size, 6> sizes{};  // Those at the end that have no name are unused.

  [[nodiscard]] std::span<const Size> shape() const {
    std::size_t count = 0;
    while (count < sizes.size() && !sizes[count].name.empty()) ++count;
    return {sizes.data(), count};
  }
};

// For a checked op. Nothing if the op is not tuned. Defined by SAMEBITS_DEFINE_OP.
template <class Op>
std::optional<TuningKey> tuning_key(const Op& op);

// The product of all axes but the last.
inline std::int64_t leading_rows(const TensorView& view) {
  Dims leading = view.shape;
  leading[-1] = 1;
  return leading.product();
}

inline std::int64_t element_bits(const TensorView& view) {
  return 8 * static_cast<std::int64_t>(size_of(view.dtype));
}

}  // namespace samebits
