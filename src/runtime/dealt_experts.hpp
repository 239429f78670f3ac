#pragma once

#include <cstdint>

#include "formats/format.hpp"
#include "runtime/forward.hpp"

namespace samebits {

// A layer's experts, of which each rank holds some whole. See Deal.
class DealtExperts {
 public:
  struct Held {
    ExpertProducts products;
    std::int64_t pieces = 1;  // Of an expert.
  };

  DealtExperts() = default;
  DealtExperts(Held held, const Ranks& ranks, const ExpertSizes& sizes, std::int64_t routes,
               Layout::Scratch& scratch);

  [[nodiscard]] bool holds_all() const { return holds_all_; }
  void run(const Forward& pass, const Route& route, const MoeTokens& tokens) const;

 private:
  ExpertProducts held_;
  bool holds_all_ = true;
  ScratchHandle own_ids_;
  ScratchHandle rows_;
  ScratchHandle weights_;
  ScratchHandle routes_;
  ScratchHandle padded_;
};

}  // namespace samebits
