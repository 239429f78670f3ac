#include "ops/attention/batch.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "numerics/formats.hpp"

namespace samebits::testing {
namespace {

constexpr int kDistinctQueries = 67;

}  // namespace

std::string to_string(const Geometry& geometry) {
  return fmt::format("{}, {} x {} heads of {}", to_string(geometry.dtype), geometry.kv_heads, geometry.group,
                     geometry.head_size);
}

Sequence::Sequence(const Geometry& geometry, int tokens, std::uint64_t seed, float sharpness)
    : q(random_tensor(geometry.dtype, {kDistinctQueries, geometry.heads(), geometry.head_size}, seed * 3,
                      sharpness)),
      k(random_tensor(geometry.dtype, {tokens, geometry.kv_heads, geometry.head_size}, seed * 3 + 1)),
      v(random_tensor(geometry.dtype, {tokens, geometry.kv_heads, geometry.head_size}, seed * 3 + 2)) {}

void set_columns(const Tensor& heads, int token, int first, int count, float value) {
  const TensorView& view = heads.view();
  for (std::int64_t head = 0; head < view.shape[1]; ++head) {
    for (int column = first; column < first + count; ++column) {
      store_float(view.data, view.dtype, token * view.strides[0] + head * view.strides[1] + column, value);
    }
  }
}

Tensor int_tensor(const std::vector<int>& values, Device device) {
  return Tensor::copy_of(TensorView::packed(values.data(), DType::i32, {std::ssize(values)}), device);
}

Batch::Batch(const Geometry& shape, const std::vector<Chunk>& chunks, const Paging& pages)
    : geometry(shape), paging(pages), qo_indptr{pages.spare_rows} {
  for (const Chunk& chunk : chunks) {
    const int used = ceil_div(chunk.end, paging.page_size);
    qo_indptr.push_back(qo_indptr.back() + chunk.end - chunk.first);
    kv_indptr.push_back(kv_indptr.back() + used);
    kv_last_page_len.push_back(used == 0 ? 0 : chunk.end - (used - 1) * paging.page_size);
    max_kv_length = std::max(max_kv_length, chunk.end);
    page_count += used;
  }
  kv_indices.resize(kv_indptr.back());
  std::iota(kv_indices.begin(), kv_indices.end(), 1);  // Page 0 stays NaN.
  std::ranges::shuffle(kv_indices, std::mt19937_64(paging.seed));

  fused = poisoned(geometry.dtype, {qo_indptr.back() + paging.spare_rows,
                                    geometry.heads() + 2 * geometry.kv_heads, geometry.head_size});
  cache = poisoned(geometry.dtype,
                   {std::int64_t{2} * page_count * paging.page_size * geometry.kv_heads, geometry.head_size});
  for (std::size_t request = 0; request < chunks.size(); ++request) {
    const auto& [sequence, first, end] = chunks[request];
    for (int position = std::max(first, 0); position < end; ++position) {
      const TensorView query = sequence->query(position);
      std::memcpy(fused.view().slice(0, qo_indptr[request] + position - first, 1).data, query.data,
                  query.span_bytes());
    }
    std::vector<int> slots(end);
    for (int token = 0; token < end; ++token) {
      slots[token] = kv_indices[kv_indptr[request] + token / paging.page_size] * paging.page_size +
                     token % paging.page_size;
    }
    run(CacheWrite{.k = sequence->k.view().slice(0, 0, end),
                   .v = sequence->v.view().slice(0, 0, end),
                   .slots = int_tensor(slots),
                   .k_cache = cache_view(cache, 0),
                   .v_cache = cache_view(cache, 1)});
  }
}

TensorView Batch::cache_view(const TensorView& storage, int which) const {
  const std::int64_t head = geometry.head_size;
  const std::int64_t token = geometry.kv_heads * head;
  const std::int64_t page = paging.page_size * token;
  const auto view = [&](std::int64_t v_offset, const Dims& strides) {
    return TensorView{storage.as<std::uint16_t>() + which * v_offset,
                      storage.dtype,
                      storage.device,
                      {page_count, paging.page_size, geometry.kv_heads, head},
                      strides};
  };
  if (paging.layout == Layout::separate) return view(page_count * page, {page, token, head, 1});
  if (paging.layout == Layout::by_page) return view(page, {2 * page, token, head, 1});
  if (paging.layout == Layout::by_token) return view(head, {2 * page, 2 * token, 2 * head, 1});
  return view(head, {2 * page, 2 * head, 2 * head * paging.page_size, 1});
}

Tensor Batch::attend(Device device, const Launch& launch, DType out_dtype) const {
  const Tensor storage = Tensor::copy_of(cache, device);
  return attend_to(cache_view(storage, 0), cache_view(storage, 1), launch, out_dtype);
}

Tensor Batch::attend_to(const TensorView& k_cache, const TensorView& v_cache, const Launch& launch,
                        DType out_dtype) const {
  constexpr int kGap = 8;
  const Device device = k_cache.device;
  const std::int64_t rows = fused.view().shape[0];
  const Tensor rows_in = Tensor::copy_of(fused, device);
  const Tensor padded = poisoned(out_dtype, {rows, geometry.heads(), geometry.head_size + kGap}, device);
  const TensorView out = padded.view().slice(2, 0, geometry.head_size);
  run_now(PagedAttention{.q = rows_in.view().slice(1, 0, geometry.heads()),
                         .k_cache = k_cache,
                         .v_cache = v_cache,
                         .qo_indptr = int_tensor(qo_indptr, device),
                         .kv_indptr = int_tensor(kv_indptr, device),
                         .kv_indices = int_tensor(kv_indices, device),
                         .kv_last_page_len = int_tensor(kv_last_page_len, device),
                         .out = out,
                         .max_kv_length = max_kv_length,
                         .scale = scale},
          launch);
  EXPECT_TRUE(same_bits(padded.view().slice(2, geometry.head_size, kGap),
                        poisoned(out_dtype, {rows, geometry.heads(), kGap})));
  return Tensor::copy_of(out, Device::cpu());
}

}  // namespace samebits::testing
