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
using Heads = Table<float, kChunk, kSize>;  // By token.
using Square = Table<float, kChunk, kChunk>;
using StateMatrix = Table<float, kSize, kSize>;  // By value column.

// An operand of the tensor cores. If it is split, a second term holds what narrowing took from the first.
template <class Half, std::size_t Rows, std::size_t Columns>
class Operand {
 public:
  explicit Operand(bool is_split) : terms_(is_split ? 2 : 1) {}

  [[nodiscard]] bool is_split() const { return terms_.size() == 2; }
  void put(int row, int column, float value) {
    terms_[0][row][column] = narrow<Half>(value);
    if (is_split()) terms_[1][row][column] = narrow<Half>(second_term(value, widen(terms_[0][row][column])));
  }
  void put(int row, const Head& head) {
    for (int i = 0; i < kSize; ++i) put(row, i, head[i]);
  }
  [[nodiscard]] tensor_core::Rows<Half> rows(int term, int first, int end, int column) const {
    return {reinterpret_cast<const Half*>(&terms_[term]) + first * Columns + column, end - first, Columns};
  }

 private:
  std::vector<Table<Half, Rows, Columns>> terms_;
};

template <class Half>
using ByToken = Operand<Half, kChunk, kSize>;
using ByColumn = Operand<F16, kSize, kChunk>;

// Of an operand in the order, which decides whose second term comes first.
enum class Side : std::uint8_t { left, right };

// Of a's rows [first, end) with all of b's. Sums have a row for each of the former.
template <class Half, std::size_t RowsOfA, std::size_t RowsOfB, std::size_t Columns>
class Product {
 public:
  Product(const Operand<Half, RowsOfA, Columns>& a, Side side_of_a, int first, int end,
          const Operand<Half, RowsOfB, Columns>& b)
      : a_(a), b_(b), side_of_a_(side_of_a), first_(first), end_(end) {}

  // Goes on from `sums`, over the first `depth` columns.
  void add_to(float* sums, int depth) const {
    add_chains(0, 0, 0, depth, sums);
    if (!a_.is_split()) return;
    const std::vector<float> cross = cross_sums(depth);
    for (std::size_t i = 0; i < cross.size(); ++i) sums[i] = joined(sums[i], cross[i]);
  }

  // Over a head. `sums` start as zeros.
  void sum_heads(float* sums) const {
    if (!a_.is_split()) return add_chains(0, 0, 0, kSize, sums);
    const std::vector<float> cross = cross_sums(kSize);
    std::vector<float> late(cross.size());
    add_chains(0, 0, 0, kSize / 2, sums);
    add_chains(0, 0, kSize / 2, kSize / 2, late.data());
    for (std::size_t i = 0; i < cross.size(); ++i) sums[i] = joined(sums[i], cross[i]) + late[i];
  }

  // Of split operands, over a chunk.
  [[nodiscard]] std::vector<float> update() const {
    std::vector<float> sums = cross_sums(kChunk);
    for (float& sum : sums) sum *= 1 / kSecondTermGain;
    add_chains(0, 0, 0, kChunk, sums.data());
    return sums;
  }

 private:
  void add_chains(int term_of_a, int term_of_b, int column, int count, float* sums) const {
    tensor_core::chains(a_.rows(term_of_a, first_, end_, column), b_.rows(term_of_b, 0, RowsOfB, column),
                        count, sums, RowsOfB);
  }

  [[nodiscard]] std::vector<float> cross_sums(int depth) const {
    constexpr int kStep = tensor_core::kRules<Half>.products;
    const int leading = side_of_a_ == Side::left ? 1 : 0;
    std::vector<float> sums((end_ - first_) * RowsOfB);
    for (int column = 0; column < depth; column += kStep) {
      const int count = std::min(kStep, depth - column);
      add_chains(leading, 1 - leading, column, count, sums.data());
      add_chains(1 - leading, leading, column, count, sums.data());
    }
    return sums;
  }

  const Operand<Half, RowsOfA, Columns>& a_;
  const Operand<Half, RowsOfB, Columns>& b_;
  Side side_of_a_;
  int first_;
  int end_;
};

// The tokens of a chunk that a request has. Only those from `first` on get results.
struct Tokens {
  int start;
  int first;
  int count;
};

// What a key head gives one chunk.
class Keys {
 public:
  Keys(const NetCall& call, const Request& request, const Tokens& tokens, int key_head)
      : is_split(call.form() == Form::split), count_(tokens.count) {
    Heads wide_queries{};
    Heads wide_keys{};
    for (int token = 0; token < tokens.count; ++token) {
      wide_keys[token] = token_head(call, request, tokens.start + token, call.key_heads + key_head);
      if (token >= tokens.first)
        wide_queries[token] = token_head(call, request, tokens.start + token, key_head);
    }
    Heads stored = wide_keys;
    if (call.by_channel())
      decay_channels(call, request, tokens.start, key_head, wide_queries, wide_keys, stored);
    for (int token = 0; token < tokens.count; ++token) {
      queries.put(token, wide_queries[token]);
      keys.put(token, wide_keys[token]);
      for (int i = 0; i < kSize; ++i) stored_keys.put(i, token, stored[token][i]);
    }
    if (call.by_channel()) return;
    query_overlaps = overlaps_of(queries, keys);
    key_overlaps = overlaps_of(keys, keys);
  }

  bool is_split;
  ByToken<F16> queries{is_split};
  ByToken<F16> keys{is_split};
  ByColumn stored_keys{is_split};  // Under which the changes enter the matrix.
  Square query_overlaps{};
  Square key_overlaps{};
  Head decays{};  // By channel, over the whole chunk.

 private:
  template <class Half>
  [[nodiscard]] Square overlaps_of(const ByToken<Half>& rows, const ByToken<Half>& columns) const {
    Square sums{};
    Product(rows, Side::left, 0, count_, columns).sum_heads(sums[0].data());
    return sums;
  }

  [[nodiscard]] Square overlaps_of(const Heads& wide, const ByToken<Bf16>& columns) const {
    ByToken<Bf16> rows(/*is_split=*/true);
    for (int token = 0; token < count_; ++token) rows.put(token, wide[token]);
    return overlaps_of(rows, columns);
  }

  // Moves the decays into the vectors.
  SAMEBITS_CPU_CLONES void decay_channels(const NetCall& call, const Request& request, int start, int head,
                                          Heads& wide_queries, Heads& wide_keys, Heads& stored) {
    const float rate = elementary::exp(load_float(call.a_log.data, call.a_log.dtype, head));
    const Head dt_bias = head_in(call.dt_bias.data, call.dt_bias.dtype, head);
    ByToken<Bf16> at_start(/*is_split=*/true);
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
  Mixers(const NetCall& call, const Request& request, const Tokens& tokens, int head, const Keys& keys)
      : solve(keys.is_split), read(keys.is_split) {
    Square columns{};  // Of `solve`.
    for (int token = 0; token < tokens.count; ++token) {
      const auto [alpha, beta] = token_gates(call, request, tokens.start + token, head);
      since_start[token] = (token == 0 ? 1.0F : since_start[token - 1]) * alpha;
      std::array<float, kChunk> overlaps{};
      for (int i = 0; i <= token; ++i) {
        until_end[i] = i == token ? 1.0F : until_end[i] * alpha;
        overlaps[i] = keys.key_overlaps[token][i] * until_end[i];
        read.put(token, i, keys.query_overlaps[token][i] * until_end[i]);
      }
      for (int i = 0; i <= token; ++i) {
        columns[i][token] = substituted(token, i, overlaps.data(), beta, columns[i].data());
        solve.put(token, i, columns[i][token]);
      }
      if (!keys.is_split) continue;
      own_solve[token] = beta;
      own_read[token] = keys.query_overlaps[token][token];
      solve.put(token, token, 0);
      read.put(token, token, 0);
    }
  }

  Operand<F16, kChunk, kChunk> solve;
  Operand<F16, kChunk, kChunk> read;
  // If they are split, these take the place of their diagonals.
  std::array<float, kChunk> own_solve{};
  std::array<float, kChunk> own_read{};
  std::array<float, kChunk> since_start{};
  std::array<float, kChunk> until_end{};
};

SAMEBITS_CPU_CLONES void take_chunk(const NetCall& call, const Request& request, const Tokens& tokens,
                                    int head, const Keys& keys, StateMatrix& matrix) {
  const Mixers mixers(call, request, tokens, head, keys);
  Operand<F16, kSize, kSize> narrowed(keys.is_split);
  for (int column = 0; column < kSize; ++column) narrowed.put(column, matrix[column]);
  Heads known{};
  Heads read{};
  Product(keys.keys, Side::right, 0, tokens.count, narrowed).sum_heads(known[0].data());
  if (tokens.first < tokens.count)
    Product(keys.queries, Side::right, tokens.first, tokens.count, narrowed)
        .sum_heads(read[tokens.first].data());

  ByColumn errors(keys.is_split);
  ByColumn changes(keys.is_split);
  ByColumn at_end(keys.is_split);
  for (int token = 0; token < tokens.count; ++token) {
    const float decay = mixers.since_start[token];
    Head error = token_head(call, request, tokens.start + token, call.value_of(head));
    for (int i = 0; i < kSize; ++i) {
      error[i] = std::fma(-decay, known[token][i], keys.is_split ? error[i] : widen(narrow<F16>(error[i])));
      errors.put(i, token, error[i]);
    }
    Head change{};
    Product(mixers.solve, Side::right, token, token + 1, errors).add_to(change.data(), token + 1);
    for (int i = 0; i < kSize; ++i) {
      if (keys.is_split) change[i] = std::fma(mixers.own_solve[token], error[i], change[i]);
      changes.put(i, token, change[i]);
      at_end.put(i, token, change[i] * mixers.until_end[token]);
    }
    if (token < tokens.first) continue;
    float* mixed = call.mixed_head(request.row_of(tokens.start + token), head);
    for (int i = 0; i < kSize; ++i) mixed[i] = read[token][i] * decay;
    Product(mixers.read, Side::right, token, token + 1, changes).add_to(mixed, token + 1);
    if (!keys.is_split) continue;
    for (int i = 0; i < kSize; ++i) mixed[i] = std::fma(mixers.own_read[token], change[i], mixed[i]);
  }
  if (tokens.count < kChunk) return;

  const Product product(at_end, Side::left, 0, kSize, keys.stored_keys);
  if (keys.is_split) {
    const std::vector<float> update = product.update();
    for (int column = 0; column < kSize; ++column) {
      for (int i = 0; i < kSize; ++i)
        matrix[column][i] =
            std::fma(matrix[column][i], mixers.since_start.back(), update[column * kSize + i]);
    }
    return;
  }
  for (Head& column : matrix) {
    for (int i = 0; i < kSize; ++i)
      column[i] *= call.by_channel() ? keys.decays[i] : mixers.since_start.back();
  }
  product.add_to(matrix[0].data(), kChunk);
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
