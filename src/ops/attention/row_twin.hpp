// The twin of the ops of row_attention.hpp.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <cstdint>

#include "core/parallel.hpp"
#include "ops/attention/row_attention.hpp"
#include "ops/attention/tile_twin.hpp"

namespace samebits::attention {

// For a key and a value that have to be widened.
using KeyRoom = std::array<std::uint16_t, 1024>;

// Some of one row's heads, which share a KV head.
template <class Half, class Call>
class RowTwin {
 public:
  RowTwin(const Call& call, int row, int first_head, int heads, int numerics)
      : call_(call),
        row_(row),
        first_head_(first_head),
        heads_(heads),
        list_(call.list_of(row)),
        tile_(heads, {call.queries.key_size, call.queries.value_size}, call.queries.scale, numerics) {
    for (int head = 0; head < heads; ++head) tile_.set_query(head, call.queries.q.at(row, first_head + head));
  }

  template <class Find>
  void attend(const Find& find) {
    if constexpr (requires { call_.partials; }) {
      if (is_dealt(call_)) return leave_partials(find, call_.partials);
    }
    const RowQueries& queries = call_.queries;
    QuerySums part;
    QuerySums total;
    total.clear(heads_, queries.value_size);
    bool has_keys = false;
    for (int segment = 0; segment < list_.segments(); ++segment) {
      has_keys |= sum_segment(find, segment, part);
      for (int head = 0; head < heads_; ++head)
        total.merge_in(head, part.level[head], part.weight[head], part.values_of(head));
    }
    for (int head = 0; head < heads_; ++head) {
      const float factor =
          call_.output_factor(list_, first_head_ + head, {has_keys, total.level[head], total.weight[head]});
      std::byte* out = queries.out.at(row_, first_head_ + head);
      for (int i = 0; i < queries.value_size; ++i)
        store_float(out, queries.out_dtype, i, normalise(total.values_of(head)[i], factor));
    }
  }

 private:
  template <class Find>
  void leave_partials(const Find& find, const RowPartials& partials) {
    QuerySums part;
    for (int own = 0; own < partials.segments; ++own) {
      const bool has_keys = sum_segment(find, dealt_segment(call_, list_, own), part);
      for (int head = 0; head < heads_; ++head) {
        const std::int64_t index =
            (std::int64_t{row_} * call_.queries.heads + first_head_ + head) * partials.segments + own;
        const float level = part.level[head];
        float* pair = partials.levels_and_weights + index * partials.pair_pitch;
        pair[0] = has_keys ? level : -INFINITY;
        pair[1] = stored_sum(part.weight[head], level);
        std::transform(part.values_of(head), part.values_of(head + 1),
                       partials.values + index * partials.value_pitch,
                       [level](float sum) { return stored_sum(sum, level); });
      }
    }
  }

  // Returns whether it has a key.
  template <class Find>
  bool sum_segment(const Find& find, int segment, QuerySums& part) {
    part.clear(heads_, call_.queries.value_size);
    bool has_keys = false;
    for (int start = list_.start(segment); start < list_.start(segment + 1); start += kTileKeys)
      has_keys |= add_tile(find, start, part);
    return has_keys;
  }

  // Returns whether it has a key.
  template <class Find>
  bool add_tile(const Find& find, int start, QuerySums& sums) {
    std::bitset<kTileKeys> present;
    KeyRoom room;
    int keys = 0;
    for (int key = 0; key < kTileKeys; ++key) {
      const KeyAndValue found = find(list_, first_head_ / call_.queries.group, start + key, room);
      if (found.key == nullptr) continue;
      present[key] = true;
      keys = key + 1;
      tile_.set_key(key, found.key, found.value);
    }
    if (keys == 0) return false;
    tile_.score(keys);
    for (int key = 0; key < keys; ++key) {
      if (!present[key]) tile_.hide(key);
    }
    tile_.add_keys(0, heads_, keys, sums);
    return true;
  }

  const Call& call_;
  int row_;
  int first_head_;
  int heads_;
  typename Call::List list_;
  TileTwin<Half> tile_;
};

// find(list, kv_head, place, room) gives a KeyAndValue in 16 bits.
template <class Call, class Find>
void attend_by_rows(const Call& call, int numerics, const Find& find) {
  constexpr int kHeadsTogether = 32;  // They share the work of gathering each tile.
  const RowQueries& queries = call.queries;
  const int in_group = ceil_div(queries.group, kHeadsTogether);
  const int bundles = queries.heads / queries.group * in_group;
  parallel_for(std::int64_t{queries.rows} * bundles, 1, [&](std::int64_t first, std::int64_t end) {
    for (std::int64_t item = first; item < end; ++item) {
      const int row = queries.rows - 1 - static_cast<int>(item / bundles);  // Later rows take longer.
      const auto bundle = static_cast<int>(item % bundles);
      const int before = bundle % in_group * kHeadsTogether;
      const int first_head = bundle / in_group * queries.group + before;
      const int heads = std::min(kHeadsTogether, queries.group - before);
      if (queries.dtype == DType::bf16) {
        RowTwin<Bf16, Call>(call, row, first_head, heads, numerics).attend(find);
      } else {
        RowTwin<F16, Call>(call, row, first_head, heads, numerics).attend(find);
      }
    }
  });
}

}  // namespace samebits::attention
