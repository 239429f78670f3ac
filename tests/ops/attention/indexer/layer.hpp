// One layer's indexer as an engine would hold it, on either device.
#pragma once

#include <vector>

#include "samebits/indexer.hpp"
#include "support/on_device.hpp"
#include "support/row_ops.hpp"

namespace samebits::testing {

// Four query heads and then the key, as one projection writes them.
inline constexpr std::int64_t kProjectedWidth = std::int64_t{kIndexHeads + 1} * kIndexHeadSize;

// Positions [first, end) of a request. Negative positions are padding.
struct IndexChunk {
  int request;
  int first;
  int end;
};

// The index arrays of one call, open to changes.
struct IndexTables {
  std::vector<int> qo_indptr{0};
  std::vector<int> kv_indptr{0};
  std::vector<int> kv_indices;
  std::vector<int> kv_last_page_len;
  std::vector<int> ring_ids;
};

struct IndexGeometry {
  DType dtype = DType::bf16;
  int requests = 1;
  int max_tokens = 515;
  int page_size = 48;
  int ring_size = 3;
};

// Pages lie in reverse order and interleaved between requests, and all unused memory holds NaN.
struct IndexLayer {
  IndexLayer(Device where, const IndexGeometry& shape);

  [[nodiscard]] int page(int request, int token) const;
  [[nodiscard]] IndexTables tables(const std::vector<IndexChunk>& chunks) const;
  // A request's first rows of the cache, [count, 128], copied to the CPU or from it.
  [[nodiscard]] Tensor keys(int request, int count) const;
  void set_keys(int request, const TensorView& keys) const;

  // These copy their inputs to the device and poison their outputs. The views last as long as the layer.
  IndexPrepare prepare(const IndexTables& tables, const TensorView& projected);
  IndexScores scores(const IndexTables& tables, const TensorView& q);
  IndexSelect select(const IndexTables& tables, const TensorView& q, std::int64_t chosen);
  TensorView hold(const TensorView& view);

  Device device;
  IndexGeometry geometry;
  int pages;
  std::vector<Tensor> memory;
  TensorView cache;
  TensorView raw_keys;
  TensorView q_weight;
  TensorView k_weight;
  TensorView rope_table;
};

class Indexer : public OnDevice {};

}  // namespace samebits::testing
