// Where heads lie in row tensors and paged caches, in forms small enough to pass to a kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/portable.hpp"
#include "samebits/attention.hpp"

namespace samebits {
class Argument;
class Checker;
}  // namespace samebits

namespace samebits::attention {

// Kernels move heads in pieces of this size.
inline constexpr int kChunkBytes = 16;

inline constexpr std::int64_t kMaxKeys = std::int64_t{1} << 24;  // For one row.

// 1 / sqrt(head_size), written out, so that the host's rounding mode plays no part.
inline float default_scale(int head_size) {
  return head_size == 128 ? 0x1.6a09e6p-4F : (head_size == 64 ? 0.125F : 0.0625F);
}

// [rows, heads, head_size].
struct Heads {
  explicit Heads(const TensorView& view)
      : data(view.as<std::byte>()),
        row_bytes(view.strides[0] * static_cast<std::int64_t>(size_of(view.dtype))),
        head_bytes(view.strides[1] * static_cast<std::int64_t>(size_of(view.dtype))) {}

  [[nodiscard]] SAMEBITS_HD std::byte* at(std::int64_t row, std::int64_t head) const {
    return data + row * row_bytes + head * head_bytes;
  }

  std::byte* data;
  std::int64_t row_bytes;
  std::int64_t head_bytes;
};

inline bool is_fp8(const TensorView& cache) { return cache.dtype == DType::u8; }
inline std::int64_t head_size_of(const TensorView& cache) {
  return cache.shape[3] - (is_fp8(cache) ? kFp8HeadTailBytes : 0);
}

// [pages, page_size, kv_heads, a head].
struct Pages {
  explicit Pages(const TensorView& view)
      : data(view.as<std::byte>()),
        page_bytes(view.strides[0] * (is_fp8(view) ? 1 : 2)),
        token_bytes(view.strides[1] * (is_fp8(view) ? 1 : 2)),
        head_bytes(view.strides[2] * (is_fp8(view) ? 1 : 2)) {}

  [[nodiscard]] SAMEBITS_HD std::byte* at(std::int64_t page, std::int64_t offset, std::int64_t head) const {
    return data + page * page_bytes + offset * token_bytes + head * head_bytes;
  }

  std::byte* data;
  std::int64_t page_bytes;
  std::int64_t token_bytes;
  std::int64_t head_bytes;
};

struct Cache {
  Cache(const TensorView& k_cache, const TensorView& v_cache)
      : k(k_cache),
        v(v_cache),
        pages(static_cast<int>(k_cache.shape[0])),
        page_size(static_cast<int>(k_cache.shape[1])),
        kv_heads(static_cast<int>(k_cache.shape[2])),
        head_size(static_cast<int>(head_size_of(k_cache))) {}

  [[nodiscard]] SAMEBITS_HD bool has_page(int page) const { return page >= 0 && page < pages; }
  [[nodiscard]] SAMEBITS_HD bool has_slot(int slot) const { return slot >= 0 && slot < pages * page_size; }

  Pages k;
  Pages v;
  int pages;
  int page_size;
  int kv_heads;
  int head_size;
};

// Checks that `view` has this rank, and that its last axis is contiguous and aligned.
Argument check_heads(Checker& check, std::string_view name, const TensorView& view, int rank,
                     int alignment = kChunkBytes);
// Checks that no two heads of a written view share memory.
void check_distinct_heads(const Checker& check, std::string_view name, const TensorView& view);
// Checks everything that Cache relies on.
void check_cache(Checker& check, const TensorView& k_cache, const TensorView& v_cache);
// Checks that `view` has a dtype that `cache` holds.
void check_cacheable(const Argument& view, const TensorView& cache);
// Checks that q is [rows, at least one head, head_size].
void check_query_heads(Checker& check, const TensorView& q, DType dtype, std::int64_t head_size);
void check_scale(const Checker& check, float scale);
void check_max_kv_length(const Checker& check, std::int64_t length, std::int64_t most);
// After check_cache().
void check_queries(Checker& check, const TensorView& q, const TensorView& k_cache,
                   std::optional<float> scale);

}  // namespace samebits::attention
