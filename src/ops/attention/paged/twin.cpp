#include <algorithm>
#include <vector>

#include "core/parallel.hpp"
#include "ops/attention/order.hpp"
#include "ops/attention/paged/op.hpp"
#include "ops/attention/tile_twin.hpp"

namespace samebits::attention {
namespace {

// Rows of one request that share the work of gathering each tile.
constexpr int kRowsInRun = 16;

struct Run {
  Request request;
  int first;  // Counted from the request's first row.
  int rows;
};

SAMEBITS_CPU_CLONES void normalise_sums(float* sums, float factor, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) sums[i] = normalise(sums[i], factor);
}

// One run against one KV head. A query is one head of one row. Unlike a kernel, the twin masks nothing: a
// query never meets a key past its length.
template <class Half>
class RunTwin {
 public:
  RunTwin(const Call& call, const KeyForm& form, const Run& run, int kv_head, int numerics)
      : call_(call),
        run_(run),
        kv_head_(kv_head),
        size_(call.cache.head_size),
        queries_(std::int64_t{run.rows} * call.group),
        tile_(queries_, form, call.scale, numerics) {
    for (std::int64_t query = 0; query < queries_; ++query) {
      tile_.set_query(query, head_of(call.q, query));
      lengths_.push_back(call.length(run.request, run.first + static_cast<int>(query / call.group)));
    }
  }

  void attend() {
    const int head_size = call_.cache.head_size;
    const int keys = std::ranges::max(lengths_);
    total_.clear(queries_, size_);
    for (int segment = 0; segment_start(segment, head_size) < keys; ++segment) {
      const int start = segment_start(segment, head_size);
      const int end = std::min(keys, segment_start(segment + 1, head_size));
      part_.clear(queries_, size_);
      for (int tile = start; tile < end; tile += kTileKeys) add_tile(tile, std::min(kTileKeys, end - tile));
      merge_segment(start);
    }
    store();
  }

 private:
  [[nodiscard]] std::byte* head_of(const Heads& heads, std::int64_t query) const {
    return heads.at(run_.request.first_row + run_.first + query / call_.group,
                    std::int64_t{kv_head_} * call_.group + query % call_.group);
  }

  void gather(int start, int keys) {
    const Cache& cache = call_.cache;
    for (int key = 0; key < keys; ++key) {
      const int position = start + key;
      const int page = call_.kv_indices[run_.request.first_page + position / cache.page_size];
      if (!cache.has_page(page)) {
        std::ranges::replace_if(
            lengths_, [&](int length) { return length > position; }, kInvalidRow);
        return;
      }
      const int offset = position % cache.page_size;
      tile_.set_key(key, cache.k.at(page, offset, kv_head_), cache.v.at(page, offset, kv_head_));
    }
  }

  void add_tile(int start, int keys) {
    gather(start, keys);
    tile_.score(keys);
    const auto seen = [&](std::int64_t query) { return std::clamp(lengths_[query] - start, 0, keys); };
    for (std::int64_t first = 0, end = 0; first < queries_; first = end) {
      while (end < queries_ && seen(end) == seen(first)) ++end;
      if (seen(first) > 0) tile_.add_keys(first, end - first, seen(first), part_);
    }
  }

  void merge_segment(int start) {
    for (std::int64_t query = 0; query < queries_; ++query) {
      if (lengths_[query] > start)
        total_.merge_in(query, part_.level[query], part_.weight[query], part_.values_of(query));
    }
  }

  void store() {
    for (std::int64_t query = 0; query < queries_; ++query) {
      float* values = total_.values_of(query);
      normalise_sums(values, normaliser(total_.level[query], total_.weight[query]), size_);
      if (lengths_[query] <= 0) std::fill_n(values, size_, filler(lengths_[query]));
      std::byte* out = head_of(call_.out, query);
      for (std::int64_t i = 0; i < size_; ++i) store_float(out, call_.out_dtype, i, values[i]);
    }
  }

  const Call& call_;
  const Run& run_;
  int kv_head_;
  std::int64_t size_;
  std::int64_t queries_;
  TileTwin<Half> tile_;
  std::vector<int> lengths_;
  QuerySums part_;
  QuerySums total_;
};

void fill_rows(const Call& call, int first, int end, int length) {
  for (int row = first; row < end; ++row) {
    for (int head = 0; head < call.heads; ++head) {
      for (int i = 0; i < call.cache.head_size; ++i) {
        store_float(call.out.at(row, head), call.out_dtype, i, filler(length));
      }
    }
  }
}

}  // namespace

void paged_attention_twin(const PagedAttention& op, int numerics) {
  const Call call(op);
  std::vector<Run> runs;
  for (int index = 0; index < call.requests; ++index) {
    if (!call.rows_in_order(index)) {
      fill_rows(call, 0, call.rows, kInvalidRow);
      return;
    }
    const Request request = call.request(index);
    for (int first = 0; first < request.rows; first += kRowsInRun) {
      runs.push_back({request, first, std::min(kRowsInRun, request.rows - first)});
    }
  }
  fill_rows(call, 0, call.requests == 0 ? 0 : call.qo_indptr[0], kPaddingRow);
  fill_rows(call, call.requests == 0 ? 0 : call.qo_indptr[call.requests], call.rows, kPaddingRow);

  const int kv_heads = call.cache.kv_heads;
  parallel_for(std::ssize(runs) * kv_heads, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t item = first; item < end; ++item) {
      const Run& run =
          runs[runs.size() - 1 - item / kv_heads];  // Later rows take longer, so they start first.
      const int kv_head = static_cast<int>(item % kv_heads);
      if (op.q.dtype == DType::bf16) {
        RunTwin<Bf16>(call, KeyForm::of(op.k_cache), run, kv_head, numerics).attend();
      } else {
        RunTwin<F16>(call, KeyForm::of(op.k_cache), run, kv_head, numerics).attend();
      }
    }
  });
}

}  // namespace samebits::attention
