#include "ops/attention/layout.hpp"

#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "core/check.hpp"

namespace samebits::attention {

Argument check_heads(Checker& check, std::string_view name, const TensorView& view, int rank) {
  const Argument argument = check.tensor(name, view);
  argument.rank(rank);
  check.require(view.strides[-1] == 1 || view.elements() == 0,
                "{} must have a contiguous last axis, but has strides {}", name, to_string(view.strides));
  return argument.aligned(kChunkBytes);
}

void check_distinct_heads(const Checker& check, std::string_view name, const TensorView& view) {
  if (view.elements() == 0) return;
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (int axis = 0; axis < view.rank(); ++axis) {
    if (view.shape[axis] > 1) axes.emplace_back(view.strides[axis], view.shape[axis]);
  }
  std::ranges::sort(axes);
  std::int64_t span = 1;
  for (const auto& [stride, size] : axes) {
    check.require(stride >= span, "{} overlaps itself: shape {} has strides {}", name, to_string(view.shape),
                  to_string(view.strides));
    span += stride * (size - 1);
  }
}

void check_cache(Checker& check, const TensorView& k_cache, const TensorView& v_cache) {
  constexpr std::int64_t kMaxKvHeads = 1024;
  check_heads(check, "k_cache", k_cache, 4).dtype(kHalfTypes);
  check_heads(check, "v_cache", v_cache, 4).dtype(k_cache.dtype).shape(k_cache.shape);
  const Dims& shape = k_cache.shape;
  check.require(shape[1] > 0 && shape[1] % 16 == 0 && shape[1] <= kMaxExtent,
                "k_cache's page size must be a multiple of 16, up to 2^30, not {}", shape[1]);
  check.require(shape[0] <= std::numeric_limits<int>::max() / shape[1],
                "k_cache must have fewer than 2^31 slots, not {} pages of {}", shape[0], shape[1]);
  check.require(shape[2] > 0 && shape[2] <= kMaxKvHeads, "k_cache must have 1 to {} heads, not {}",
                kMaxKvHeads, shape[2]);
  check.require(shape[3] == 64 || shape[3] == 128 || shape[3] == 256,
                "k_cache's head size must be 64, 128 or 256, not {}", shape[3]);
}

void check_queries(Checker& check, const TensorView& q, const TensorView& k_cache,
                   std::optional<float> scale) {
  check_heads(check, "q", q, 3).dtype(k_cache.dtype).shape(with_last(q.shape, k_cache.shape[3]));
  const std::int64_t heads = q.shape[1];
  check.require(heads > 0 && heads % k_cache.shape[2] == 0,
                "q's {} heads must be a positive multiple of k_cache's {}", heads, k_cache.shape[2]);
  check.require(std::max<std::int64_t>(q.shape[0], 1) <= kMaxExtent / heads,
                "q has shape {}, past the limit of 2^30 rows x heads", to_string(q.shape));
  const float factor = scale.value_or(1.0F);
  check.require(factor >= 0x1p-64F && factor <= 0x1p64F, "scale must be from 2^-64 to 2^64, not {}", factor);
}

}  // namespace samebits::attention
