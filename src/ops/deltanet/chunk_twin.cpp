// The delta rule in chunks, on the model of the tensor cores.
#include <algorithm>
#include <array>
#include <vector>

#include "core/parallel.hpp"
#include "numerics/tensor_core.hpp"
#include "ops/deltanet/twin.hpp"

namespace samebits::deltanet {
namespace {

template <class T, std::size_t Rows, std::size_t Columns>
using Table = std::array<std::array<T, Columns>, Rows>;
template <class T>
using ByToken = Table<T, kChunk, kSize>;
template <class T>
using ByColumn = Table<T, kSize, kChunk>;
using Square = Table<float, kChunk, kChunk>;
using StateMatrix = Table<float, kSize, kSize>;  // By value column.

// Rows [first, end).
template <class T, std::size_t Rows, std::size_t Columns>
tensor_core::Rows<T> rows_of(const Table<T, Rows, Columns>& table, int first = 0, int end = Rows) {
  return {reinterpret_cast<const T*>(&table) + first * Columns, end - first, Columns};
}

template <class Half>
void narrow_head(const Head& head, std::array<Half, kSize>& target) {
  for (int i = 0; i < kSize; ++i) target[i] = narrow<Half>(head[i]);
}

// The tokens of a chunk that a request has. Only those from `first` on get results.
struct Tokens {
  int start;
  int first;
  int count;
};

struct SplitHeads {
  ByToken<Bf16> high{};
  ByToken<Bf16> low{};

  void put(int token, Head head) {
    narrow_head(head, high[token]);
    for (int i = 0; i < kSize; ++i) head[i] -= widen(high[token][i]);
    narrow_head(head, low[token]);
  }
};

// What a key head gives one chunk.
class Keys {
 public:
  Keys(const NetCall& call, const Request& request, const Tokens& tokens, int key_head)
      : count_(tokens.count) {
    ByToken<float> wide_queries{};
    ByToken<float> wide_keys{};
    for (int token = 0; token < tokens.count; ++token) {
      wide_keys[token] = token_head(call, request, tokens.start + token, call.key_heads + key_head);
      if (token >= tokens.first)
        wide_queries[token] = token_head(call, request, tokens.start + token, key_head);
    }
    ByToken<float> stored = wide_keys;
    if (call.by_channel())
      decay_channels(call, request, tokens.start, key_head, wide_queries, wide_keys, stored);
    for (int token = 0; token < tokens.count; ++token) {
      narrow_head(wide_queries[token], queries[token]);
      narrow_head(wide_keys[token], keys[token]);
      for (int i = 0; i < kSize; ++i) stored_keys[i][token] = narrow<F16>(stored[token][i]);
    }
    if (call.by_channel()) return;
    query_overlaps = overlaps_of(queries, keys);
    key_overlaps = overlaps_of(keys, keys);
  }

  ByToken<F16> queries{};
  ByToken<F16> keys{};
  ByColumn<F16> stored_keys{};  // Under which the changes enter the matrix.
  Square query_overlaps{};
  Square key_overlaps{};
  Head decays{};  // By channel, over the whole chunk.

 private:
  template <class Half>
  [[nodiscard]] Square overlaps_of(const ByToken<Half>& rows, const ByToken<Half>& columns) const {
    Square sums{};
    tensor_core::chains(rows_of(rows, 0, count_), rows_of(columns, 0, count_), kSize, sums[0].data(), kChunk);
    return sums;
  }

  [[nodiscard]] Square overlaps_of(const ByToken<float>& wide, const SplitHeads& columns) const {
    SplitHeads rows;
    for (int token = 0; token < count_; ++token) rows.put(token, wide[token]);
    Square sums = overlaps_of(rows.high, columns.high);
    const Square low_high = overlaps_of(rows.low, columns.high);
    const Square high_low = overlaps_of(rows.high, columns.low);
    for (int token = 0; token < count_; ++token) {
      for (int i = 0; i < count_; ++i) sums[token][i] += low_high[token][i] + high_low[token][i];
    }
    return sums;
  }

  // Moves the decays into the vectors.
  SAMEBITS_CPU_CLONES void decay_channels(const NetCall& call, const Request& request, int start, int head,
                                          ByToken<float>& wide_queries, ByToken<float>& wide_keys,
                                          ByToken<float>& stored) {
    const float rate = elementary::exp(load_float(call.a_log.data, call.a_log.dtype, head));
    const Head dt_bias = head_in(call.dt_bias.data, call.dt_bias.dtype, head);
    SplitHeads at_start;
    decays.fill(1);
    for (int token = 0; token < count_; ++token) {
      const Head a = head_in(call.a.at(request, start + token), call.a.rows.dtype, head);
      for (int i = 0; i < kSize; ++i) {
        decays[i] *= channel_decay(a[i], rate, dt_bias[i], call.least_log_decay);
        stored[token][i] /= decays[i];
        wide_queries[token][i] *= decays[i];
        wide_keys[token][i] *= decays[i];
      }
      at_start.put(token, stored[token]);
    }
    for (Head& key : stored) {
      for (int i = 0; i < kSize; ++i) key[i] *= decays[i];
    }
    query_overlaps = overlaps_of(wide_queries, at_start);
    key_overlaps = overlaps_of(wide_keys, at_start);
  }

  int count_;
};

// What a value head's gates make of those.
struct Mixers {
  Mixers(const NetCall& call, const Request& request, const Tokens& tokens, int head, const Keys& keys) {
    Square columns{};  // Of `solve`.
    for (int token = 0; token < tokens.count; ++token) {
      const auto [alpha, beta] = token_gates(call, request, tokens.start + token, head);
      since_start[token] = (token == 0 ? 1.0F : since_start[token - 1]) * alpha;
      std::array<float, kChunk> overlaps{};
      for (int i = 0; i <= token; ++i) {
        until_end[i] = i == token ? 1.0F : until_end[i] * alpha;
        overlaps[i] = keys.key_overlaps[token][i] * until_end[i];
        read[token][i] = narrow<F16>(keys.query_overlaps[token][i] * until_end[i]);
      }
      for (int i = 0; i <= token; ++i) {
        columns[i][token] = substituted(token, i, overlaps.data(), beta, columns[i].data());
        solve[token][i] = narrow<F16>(columns[i][token]);
      }
    }
  }

  Table<F16, kChunk, kChunk> solve{};
  Table<F16, kChunk, kChunk> read{};
  std::array<float, kChunk> since_start{};
  std::array<float, kChunk> until_end{};
};

SAMEBITS_CPU_CLONES void take_chunk(const NetCall& call, const Request& request, const Tokens& tokens,
                                    int head, const Keys& keys, StateMatrix& matrix) {
  const Mixers mixers(call, request, tokens, head, keys);
  Table<F16, kSize, kSize> narrowed;
  for (int column = 0; column < kSize; ++column) narrow_head(matrix[column], narrowed[column]);
  ByToken<float> known{};
  ByToken<float> read{};
  tensor_core::chains(rows_of(keys.keys, 0, tokens.count), rows_of(narrowed), kSize, known[0].data(), kSize);
  if (tokens.first < tokens.count)
    tensor_core::chains(rows_of(keys.queries, tokens.first, tokens.count), rows_of(narrowed), kSize,
                        read[tokens.first].data(), kSize);

  ByColumn<F16> errors{};
  ByColumn<F16> changes{};
  ByColumn<F16> at_end{};
  for (int token = 0; token < tokens.count; ++token) {
    const float decay = mixers.since_start[token];
    const Head value = token_head(call, request, tokens.start + token, call.value_of(head));
    for (int i = 0; i < kSize; ++i)
      errors[i][token] = narrow<F16>(std::fma(-decay, known[token][i], widen(narrow<F16>(value[i]))));
    Head change{};
    tensor_core::chains(rows_of(mixers.solve, token, token + 1), rows_of(errors), token + 1, change.data(),
                        kSize);
    for (int i = 0; i < kSize; ++i) {
      changes[i][token] = narrow<F16>(change[i]);
      at_end[i][token] = narrow<F16>(change[i] * mixers.until_end[token]);
    }
    if (token < tokens.first) continue;
    float* mixed = call.mixed_head(request.row_of(tokens.start + token), head);
    for (int i = 0; i < kSize; ++i) mixed[i] = read[token][i] * decay;
    tensor_core::chains(rows_of(mixers.read, token, token + 1), rows_of(changes), token + 1, mixed, kSize);
  }
  if (tokens.count < kChunk) return;

  for (Head& column : matrix) {
    for (int i = 0; i < kSize; ++i)
      column[i] *= call.by_channel() ? keys.decays[i] : mixers.since_start.back();
  }
  tensor_core::chains(rows_of(at_end), rows_of(keys.stored_keys), kChunk, matrix[0].data(), kSize);
}

void take_key_head(const NetCall& call, const Request& request, int key_head) {
  const int first_head = key_head * call.group.value;
  std::vector<StateMatrix> matrices(call.group.value);
  const auto with_stored = [&](const auto& visit) {
    for (int column = 0; column < call.group.value * kSize; ++column) {
      float* stored = call.stored_column(request.slot, first_head, column);
      for (int row = 0; row < kSize; ++row)
        visit(matrices[column / kSize][column % kSize][row], stored[stored_place(row)]);
    }
  };
  if (request.stored_before > 0) with_stored([](float& own, float stored) { own = stored; });
  for (int start = request.stored_before; start < request.end(); start += kChunk) {
    const Tokens tokens{start, std::max(request.first - start, 0), std::min(request.end() - start, kChunk)};
    const Keys keys(call, request, tokens, key_head);
    for (int i = 0; i < call.group.value; ++i)
      take_chunk(call, request, tokens, first_head + i, keys, matrices[i]);
    if (start + kChunk == request.stored_after)
      with_stored([](float own, float& stored) { stored = narrow<float>(own); });
  }
}

}  // namespace

void recur_in_chunks(const NetCall& call, const Request& request) {
  parallel_for(call.key_heads, 1, [&](std::int64_t first, std::int64_t end) {
    for (auto head = static_cast<int>(first); head < end; ++head) take_key_head(call, request, head);
  });
}

}  // namespace samebits::deltanet
