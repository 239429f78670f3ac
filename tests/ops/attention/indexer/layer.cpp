#include "ops/attention/indexer/layer.hpp"

#include "core/portable.hpp"
#include "samebits/rope.hpp"

namespace samebits::testing {

IndexLayer::IndexLayer(Device where, const IndexGeometry& shape)
    : device(where),
      geometry(shape),
      pages(shape.requests * ceil_div(shape.max_tokens, shape.page_size)),
      cache(hold(poisoned(shape.dtype, {pages, shape.page_size / kIndexBlockTokens, kIndexHeadSize}))),
      raw_keys(hold(poisoned(shape.dtype, {shape.requests, shape.ring_size, kIndexHeadSize}))),
      q_weight(hold(random_tensor(shape.dtype, {kIndexHeadSize}, 1, 0.2F))),
      k_weight(hold(random_tensor(shape.dtype, {kIndexHeadSize}, 2, 0.2F))),
      rope_table(hold(make_rope_table({.positions = shape.max_tokens, .rotary_size = 64, .theta = 1e7}))) {}

TensorView IndexLayer::hold(const TensorView& view) {
  return memory.emplace_back(Tensor::copy_of(view, device));
}

int IndexLayer::page(int request, int token) const {
  return pages - 1 - (token / geometry.page_size * geometry.requests + request);
}

IndexTables IndexLayer::tables(const std::vector<IndexChunk>& chunks) const {
  IndexTables result;
  for (const auto& [request, first, end] : chunks) {
    for (int token = 0; token < end; token += geometry.page_size)
      result.kv_indices.push_back(page(request, token));
    result.qo_indptr.push_back(result.qo_indptr.back() + end - first);
    result.kv_indptr.push_back(static_cast<int>(result.kv_indices.size()));
    result.kv_last_page_len.push_back((end - 1) % geometry.page_size + 1);
    result.ring_ids.push_back(geometry.requests - 1 - request);
  }
  return result;
}

namespace {

TensorView key_row(const IndexLayer& layer, int request, int block) {
  return layer.cache.slice(0, layer.page(request, block * kIndexBlockTokens), 1)
      .slice(1, block % layer.cache.shape[1], 1)
      .reshape({1, kIndexHeadSize});
}

template <class Op>
Op with_tables(IndexLayer& layer, const IndexTables& tables, Op op) {
  op.index_cache = layer.cache;
  op.qo_indptr = layer.hold(from_integers(tables.qo_indptr));
  op.kv_indptr = layer.hold(from_integers(tables.kv_indptr));
  op.kv_indices = layer.hold(from_integers(tables.kv_indices));
  op.kv_last_page_len = layer.hold(from_integers(tables.kv_last_page_len));
  return op;
}

}  // namespace

Tensor IndexLayer::keys(int request, int count) const {
  Tensor result(cache.dtype, {count, kIndexHeadSize});
  for (int block = 0; block < count; ++block)
    copy(key_row(*this, request, block), result.view().slice(0, block, 1));
  return result;
}

void IndexLayer::set_keys(int request, const TensorView& keys) const {
  for (int block = 0; block < keys.shape[0]; ++block)
    copy(keys.slice(0, block, 1), key_row(*this, request, block));
}

IndexPrepare IndexLayer::prepare(const IndexTables& tables, const TensorView& projected) {
  const std::int64_t rows = projected.shape[0];
  const TensorView heads = hold(projected).reshape({rows, kIndexHeads + 1, kIndexHeadSize});
  return with_tables(
      *this, tables,
      IndexPrepare{.q = heads.slice(1, 0, kIndexHeads),
                   .k = heads.slice(1, kIndexHeads, 1).reshape({rows, kIndexHeadSize}),
                   .q_weight = q_weight,
                   .k_weight = k_weight,
                   .rope_table = rope_table,
                   .ring_ids = hold(from_integers(tables.ring_ids)),
                   .raw_keys = raw_keys,
                   .q_out = hold(poisoned(geometry.dtype, {rows, kIndexHeads, kIndexHeadSize}))});
}

IndexScores IndexLayer::scores(const IndexTables& tables, const TensorView& q) {
  const Dims shape{q.shape[0], geometry.max_tokens / kIndexBlockTokens};
  return with_tables(*this, tables,
                     IndexScores{.q = hold(q),
                                 .scores = hold(poisoned(DType::f32, shape)),
                                 .lengths = hold(from_integers(std::vector(q.shape[0], -7))),
                                 .max_kv_length = geometry.max_tokens});
}

IndexSelect IndexLayer::select(const IndexTables& tables, const TensorView& q, std::int64_t chosen) {
  const TensorView blocks =
      hold(from_integers(std::vector(q.shape[0] * chosen, -7))).reshape({q.shape[0], chosen});
  return with_tables(*this, tables,
                     IndexSelect{.q = hold(q), .blocks = blocks, .max_kv_length = geometry.max_tokens});
}

INSTANTIATE_TEST_SUITE_P(On, Indexer, ::testing::Bool(),
                         [](const auto& on_gpu) { return on_gpu.param ? "Gpu" : "Cpu"; });

}  // namespace samebits::testing
