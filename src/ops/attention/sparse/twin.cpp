#include <algorithm>
#include <bitset>

#include "core/parallel.hpp"
#include "ops/attention/sparse/op.hpp"
#include "ops/attention/tile_twin.hpp"

namespace samebits::sparse {
namespace {

using attention::kTileKeys;
using attention::QuerySums;

// One row's queries of one KV head.
template <class Half>
class ListTwin {
 public:
  ListTwin(const Queries& queries, const attention::KeyForm& form, int row, int kv_head, int numerics)
      : queries_(queries), row_(row), kv_head_(kv_head), tile_(queries.group, form, queries.scale, numerics) {
    for (int query = 0; query < queries.group; ++query)
      tile_.set_query(query, queries.q.at(row, kv_head * queries.group + query));
  }

  // Returns false, and leaves zeros, if it has only holes.
  bool sum_segment(int segment, QuerySums& sums) {
    const int head_size = queries_.cache.head_size;
    const int end = std::min(queries_.end_of(row_), attention::segment_start(segment + 1, head_size));
    sums.clear(queries_.group, head_size);
    bool has_keys = false;
    for (int start = attention::segment_start(segment, head_size); start < end; start += kTileKeys)
      has_keys |= add_tile(start, end, sums);
    return has_keys;
  }

 private:
  bool add_tile(int start, int end, QuerySums& sums) {
    const attention::Cache& cache = queries_.cache;
    std::bitset<kTileKeys> holes;
    for (int key = 0; key < kTileKeys; ++key) {
      const int slot = start + key < end ? queries_.slots.row<const int>(row_)[start + key] : -1;
      holes[key] = !cache.has_slot(slot);
      if (!holes[key])
        tile_.set_key(key, queries_.head_at(cache.k, slot, kv_head_),
                      queries_.head_at(cache.v, slot, kv_head_));
    }
    if (holes.all()) return false;
    tile_.score(kTileKeys);
    for (int key = 0; key < kTileKeys; ++key) {
      if (holes[key]) tile_.hide(key);
    }
    tile_.add_keys(0, queries_.group, kTileKeys, sums);
    return true;
  }

  const Queries& queries_;
  int row_;
  int kv_head_;
  attention::TileTwin<Half> tile_;
};

// Calls visit(twin, row, first_head) on several threads.
template <class Visit>
void for_each_list(const ListedQueries& op, int numerics, const Visit& visit) {
  const Queries queries(op);
  const auto form = attention::KeyForm::of(op.k_cache);
  const int kv_heads = queries.cache.kv_heads;
  parallel_for(std::int64_t{queries.rows()} * kv_heads, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t item = first; item < end; ++item) {
      const auto row = static_cast<int>(item / kv_heads);
      const auto kv_head = static_cast<int>(item % kv_heads);
      if (op.q.dtype == DType::bf16) {
        visit(ListTwin<Bf16>(queries, form, row, kv_head, numerics), row, kv_head * queries.group);
      } else {
        visit(ListTwin<F16>(queries, form, row, kv_head, numerics), row, kv_head * queries.group);
      }
    }
  });
}

void store(const Output& output, int row, int head, bool has_keys, const QuerySums& total,
           std::int64_t query) {
  const float factor = attention::normaliser(total.level[query], total.weight[query]);
  const float* sums = total.values_of(query);
  for (int column = 0; column < total.head_size; ++column) {
    output.store(row, head, column, {has_keys, sums[column], factor, output.load_gate(row, head, column)});
  }
}

}  // namespace

void attention_twin(const SparseAttention& op, int numerics) {
  const Queries queries(op.queries);
  const Output output(op.out, op.gate);
  for_each_list(op.queries, numerics, [&](auto twin, int row, int first_head) {
    QuerySums part;
    QuerySums total;
    total.clear(queries.group, queries.cache.head_size);
    bool has_keys = false;
    for (int segment = 0; segment < queries.segments(); ++segment) {
      if (!twin.sum_segment(segment, part)) continue;
      has_keys = true;
      for (int query = 0; query < queries.group; ++query)
        total.merge_in(query, part.level[query], part.weight[query], part.values_of(query));
    }
    for (int query = 0; query < queries.group; ++query)
      store(output, row, first_head + query, has_keys, total, query);
  });
}

void partials_twin(const SparsePartials& op, int numerics) {
  const Partials partials(op.sums, op.first_segment);
  for_each_list(op.queries, numerics, [&](auto twin, int row, int first_head) {
    QuerySums part;
    for (int segment = 0; segment < partials.segments; ++segment) {
      const bool has_keys = twin.sum_segment(partials.first_segment + segment, part);
      for (int query = 0; query < std::ssize(part.level); ++query) {
        const float level = has_keys ? part.level[query] : kNoKeys;
        float* pair = partials.weights.at(row, first_head + query, segment);
        pair[0] = level;
        pair[1] = stored_sum(part.weight[query], level);
        std::transform(part.values_of(query), part.values_of(query + 1),
                       partials.values.at(row, first_head + query, segment),
                       [level](float sum) { return stored_sum(sum, level); });
      }
    }
  });
}

void merge_twin(const MergePartials& op) {
  const Partials partials(op.sums);
  const Output output(op.out, op.gate);
  parallel_for(op.out.shape[0], 1, [&](std::int64_t first, std::int64_t end) {
    QuerySums total;
    for (auto row = static_cast<int>(first); row < end; ++row) {
      total.clear(static_cast<int>(op.out.shape[1]), op.out.shape[2]);
      for (int head = 0; head < op.out.shape[1]; ++head) {
        bool has_keys = false;
        for (int segment = 0; segment < partials.segments; ++segment) {
          const float* pair = partials.weights.at(row, head, segment);
          has_keys |= pair[0] != kNoKeys;
          total.merge_in(head, pair[0], pair[1], partials.values.at(row, head, segment));
        }
        store(output, row, head, has_keys, total, head);
      }
    }
  });
}

}  // namespace samebits::sparse
