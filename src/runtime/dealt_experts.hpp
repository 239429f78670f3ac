#pragma once

#include <cstdint>
#include <optional>

#include "formats/format.hpp"
#include "runtime/forward.hpp"

namespace samebits {

// A layer's experts, of which each rank holds some whole. A route's row is computed where its expert is. Each
// rank then gets some columns of every row, and adds them in the order that one rank would.
class DealtExperts {
 public:
  struct Held {
    ExpertProducts products;
    std::int64_t pieces = 1;  // Of an expert.
  };

  DealtExperts() = default;
  DealtExperts(Held held, const Ranks& ranks, const ExpertSizes& sizes, std::int64_t routes,
               Layout::Scratch& scratch);

  void run(const Forward& pass, const Route& route, const MoeTokens& tokens) const;

 private:
  void combine(const Forward& pass, const TensorView& routes, const MoeTokens& tokens) const;

  ExpertProducts held_;
  const Ranks* ranks_ = nullptr;  // Null if this rank holds all.
  Shares columns_;
  ScratchHandle own_ids_;
  ScratchHandle rows_;
  ScratchHandle weights_;
  ScratchHandle routes_;
  std::optional<ScratchHandle> padded_;  // For the sums and the shared expert, if its columns need that.
};

}  // namespace samebits
