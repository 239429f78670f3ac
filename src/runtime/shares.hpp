#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "core/portable.hpp"
#include "samebits/tensor.hpp"

namespace samebits {

struct Share {
  std::int64_t first = 0;
  std::int64_t count = 0;

  [[nodiscard]] std::int64_t end() const { return first + count; }
  [[nodiscard]] TensorView columns_of(const TensorView& rows) const { return rows.slice(1, first, count); }
};

// Consecutive columns, heads or experts for each rank, in whole units. The first ranks take one unit more.
class Shares {
 public:
  // Ranks divide a matrix's outputs at multiples of this, which no format's blocks straddle.
  static constexpr std::int64_t kBlock = 128;

  // A single unit is not divided: every rank computes it, and nothing is gathered.
  explicit Shares(std::int64_t total = 0, std::int64_t unit = 1, int ranks = 1, int rank = 0)
      : edges_(edges_of(total, unit, total > unit ? ranks : 1)),
        held_(rank < ceil_div(total, unit) ? rank : 0) {}

  // These two have a share for each rank in any case, and no held().
  static Shares for_each_rank(std::int64_t total, std::int64_t unit, int ranks) {
    return at(edges_of(total, unit, ranks));
  }
  static Shares at(std::vector<std::int64_t> edges) {
    Shares shares;
    shares.edges_ = std::move(edges);
    return shares;
  }

  [[nodiscard]] bool is_divided() const { return edges_.size() > 2; }
  [[nodiscard]] std::int64_t total() const { return edges_.back(); }
  // Where each starts, and then the total.
  [[nodiscard]] const std::vector<std::int64_t>& edges() const { return edges_; }
  [[nodiscard]] Share of(int rank) const { return {edges_[rank], edges_[rank + 1] - edges_[rank]}; }
  // What this rank computes. If its share is empty it repeats the first, so that no layer is without work.
  [[nodiscard]] Share held() const { return of(held_); }
  [[nodiscard]] std::int64_t widest() const {
    std::int64_t most = 0;
    for (int rank = 0; rank + 1 < std::ssize(edges_); ++rank) most = std::max(most, of(rank).count);
    return most;
  }

  // The same shares, counted in something else.
  template <class Start>
  [[nodiscard]] Shares mapped(const Start& start_of) const {
    Shares other = *this;
    std::ranges::transform(edges_, other.edges_.begin(), start_of);
    return other;
  }
  Shares operator*(std::int64_t each) const {
    return mapped([each](std::int64_t edge) { return edge * each; });
  }

 private:
  static std::vector<std::int64_t> edges_of(std::int64_t total, std::int64_t unit, int hands) {
    const std::int64_t units = ceil_div(total, unit);
    std::vector<std::int64_t> edges(hands + 1);
    for (int hand = 0; hand <= hands; ++hand)
      edges[hand] =
          std::min(total, unit * (units / hands * hand + std::min<std::int64_t>(hand, units % hands)));
    return edges;
  }

  std::vector<std::int64_t> edges_;
  int held_ = 0;
};

}  // namespace samebits
