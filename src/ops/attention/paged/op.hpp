// A checked PagedAttention as the twin and the kernels see it, and the rules for reading its index arrays.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "core/portable.hpp"
#include "core/variant.hpp"
#include "numerics/formats.hpp"
#include "ops/attention/layout.hpp"
#include "samebits/attention.hpp"

namespace samebits::attention {

// A row's length is the number of keys that it attends to, or one of these.
inline constexpr int kPaddingRow = 0;
inline constexpr int kInvalidRow = -1;

// What such a row's output is filled with.
SAMEBITS_HD float filler(int length) { return length == kPaddingRow ? 0.0F : float_from_bits(kNanF32); }

struct Request {
  int first_row;
  int rows;
  int first_page;  // Its place in kv_indices.
  // Held to at most rows + max_kv_length, which changes no row's length. Negative if the request is invalid.
  int tokens;
};

struct Call {
  explicit Call(const PagedAttention& op)
      : q(op.q),
        out(op.out),
        cache(op.k_cache, op.v_cache),
        qo_indptr(op.qo_indptr.as<int>()),
        kv_indptr(op.kv_indptr.as<int>()),
        kv_indices(op.kv_indices.as<int>()),
        kv_last_page_len(op.kv_last_page_len.as<int>()),
        requests(static_cast<int>(op.kv_last_page_len.shape[0])),
        listed_pages(static_cast<int>(op.kv_indices.shape[0])),
        rows(static_cast<int>(op.q.shape[0])),
        heads(static_cast<int>(op.q.shape[1])),
        group(heads / cache.kv_heads),
        max_kv_length(static_cast<int>(op.max_kv_length)),
        scale(op.scale.value_or(default_scale(cache.head_size))),
        out_dtype(op.out.dtype) {}

  // Whether entries `index` and `index + 1` of qo_indptr are in order. No row is computed unless all are.
  [[nodiscard]] SAMEBITS_HD bool rows_in_order(int index) const {
    const int first = qo_indptr[index];
    const int end = qo_indptr[index + 1];
    return 0 <= first && first <= end && end <= rows;
  }

  // Meaningful if rows_in_order(index).
  [[nodiscard]] SAMEBITS_HD Request request(int index) const {
    const std::int64_t first_row = qo_indptr[index];
    const std::int64_t row_count = qo_indptr[index + 1] - first_row;
    const std::int64_t first = kv_indptr[index];
    const std::int64_t end = kv_indptr[index + 1];
    const int last = kv_last_page_len[index];
    std::int64_t tokens = first == end ? 0 : (end - first - 1) * cache.page_size + last;
    if (tokens > row_count + max_kv_length) tokens = row_count + max_kv_length;
    if (first < 0 || first > end || end > listed_pages) tokens = -1;
    if (first != end && (last < 0 || last > cache.page_size)) tokens = -1;
    return {static_cast<int>(first_row), static_cast<int>(row_count), static_cast<int>(first),
            static_cast<int>(tokens)};
  }

  // For a row counted from the request's first.
  [[nodiscard]] SAMEBITS_HD int length(const Request& owner, int row) const {
    const int keys = owner.tokens - (owner.rows - 1 - row);
    if (owner.tokens < 0 || keys > max_kv_length) return kInvalidRow;
    return keys > 0 ? keys : kPaddingRow;
  }

  // How many keys the request's rows up to this one need between them.
  [[nodiscard]] SAMEBITS_HD int keys_up_to(const Request& owner, int row) const {
    const int keys = owner.tokens - (owner.rows - 1 - row);
    return keys < 0 ? 0 : (keys > max_kv_length ? max_kv_length : keys);
  }

  Heads q;
  Heads out;
  Cache cache;
  const int* qo_indptr;
  const int* kv_indptr;
  const int* kv_indices;
  const int* kv_last_page_len;
  int requests;
  int listed_pages;
  int rows;
  int heads;
  int group;  // Query heads for each KV head.
  int max_kv_length;
  float scale;
  DType out_dtype;
};

void paged_attention_twin(const PagedAttention& op, int numerics);
std::span<const Variant<PagedAttention>> paged_attention_kernels();
std::string_view choose_paged_attention(const PagedAttention& op);

}  // namespace samebits::attention

namespace samebits::attention::prefill {

// The variants of paged attention on wgmma.
bool supports(const PagedAttention& op);
void launch_freely(const PagedAttention& op, const Launch& launch);
// The two multiplying warpgroups take turns at the tensor cores, so that one weighs while the other
// multiplies.
void launch_in_turns(const PagedAttention& op, const Launch& launch);

}  // namespace samebits::attention::prefill
