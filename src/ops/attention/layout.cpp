#include "ops/attention/layout.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "core/check.hpp"

namespace samebits::attention {

Argument check_heads(Checker& check, std::string_view name, const TensorView& view, int rank, int alignment) {
  const Argument argument = check.tensor(name, view);
  argument.rank(rank);
  check.require(view.strides[-1] == 1 || view.elements() == 0,
                "{} must have a contiguous last axis, but has strides {}", name, to_string(view.strides));
  return argument.aligned(alignment);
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
  const int alignment = is_fp8(k_cache) ? kFp8HeadTailBytes : kChunkBytes;
  check_heads(check, "k_cache", k_cache, 4, alignment).dtype(std::array{DType::bf16, DType::f16, DType::u8});
  check_heads(check, "v_cache", v_cache, 4, alignment).dtype(k_cache.dtype).shape(k_cache.shape);
  const Dims& shape = k_cache.shape;
  check.require(shape[1] > 0 && shape[1] % 16 == 0 && shape[1] <= kMaxExtent,
                "k_cache's page size must be a multiple of 16, up to 2^30, not {}", shape[1]);
  check.require(shape[0] <= std::numeric_limits<int>::max() / shape[1],
                "k_cache must have fewer than 2^31 slots, not {} pages of {}", shape[0], shape[1]);
  check.require(shape[2] > 0 && shape[2] <= kMaxKvHeads, "k_cache must have 1 to {} heads, not {}",
                kMaxKvHeads, shape[2]);
  const std::int64_t size = head_size_of(k_cache);
  check.require(size == 64 || size == 128 || size == 256,
                "k_cache's head size must be 64, 128 or 256{}, not {}",
                is_fp8(k_cache) ? ", and in FP8 its last axis 8 more" : "", size);
}

void check_cacheable(const Argument& view, const TensorView& cache) {
  is_fp8(cache) ? view.dtype(kHalfTypes) : view.dtype(cache.dtype);
}

void check_query_heads(Checker& check, const TensorView& q, DType dtype, std::int64_t head_size) {
  check_heads(check, "q", q, 3).dtype(dtype).shape(with_last(q.shape, head_size));
  check.require(q.shape[1] > 0, "q must have a head");
  check.require(std::max<std::int64_t>(q.shape[0], 1) <= kMaxExtent / q.shape[1],
                "q has shape {}, past the limit of 2^30 rows x heads", to_string(q.shape));
}

void check_scale(const Checker& check, float scale) {
  check.require(scale >= 0x1p-64F && scale <= 0x1p64F, "scale must be from 2^-64 to 2^64, not {}", scale);
}

void check_max_kv_length(const Checker& check, std::int64_t length, std::int64_t most) {
  check.require(length >= 1 && length <= most, "max_kv_length must be from 1 to {}, not {}", most, length);
}

void check_queries(Checker& check, const TensorView& q, const TensorView& k_cache,
                   std::optional<float> scale) {
  check_cacheable(check.tensor("q", q), k_cache);
  check_query_heads(check, q, q.dtype, head_size_of(k_cache));
  check.require(q.shape[1] % k_cache.shape[2] == 0,
                "q's {} heads must be a positive multiple of k_cache's {}", q.shape[1], k_cache.shape[2]);
  check_scale(check, scale.value_or(1.0F));
}

}  // namespace samebits::attention
