// The n-gram hash, for the twin, the kernel and the host's table alike. See docs/orders/ngram.md.
#pragma once

#include <cstdint>

#include "core/portable.hpp"
#include "samebits/ngram.hpp"

namespace samebits {

// Not included, since nvcc cannot compile every version of fmt.
class Checker;

// Checks that every row that `scheme` can give is below `table_rows`, and fits an i32.
void check_scheme(const Checker& check, const NgramScheme& scheme, std::int64_t table_rows);
void check_contexts(Checker& check, const TensorView& contexts, const NgramScheme& scheme);

// A checked scheme, small enough to pass to a kernel.
class NgramHasher {
 public:
  explicit NgramHasher(const NgramScheme& scheme);

  // -1 for padding.
  [[nodiscard]] SAMEBITS_HD std::int32_t row_of(const std::int32_t* context, int head) const {
    if (context[0] < 0) return -1;
    std::uint64_t mixed = static_cast<std::uint64_t>(context[0]) * multipliers_[0];
    bool has_ended = false;
    for (int i = 1; i < 2 + head / heads_per_length_; ++i) {
      has_ended = has_ended || context[i] < 0 || context[i] == eos_token_;
      mixed ^= static_cast<std::uint64_t>(has_ended ? eos_token_ : context[i]) * multipliers_[i];
    }
    const std::int64_t remainder = static_cast<std::int64_t>(mixed) % sizes_[head];
    return offsets_[head] + static_cast<std::int32_t>(remainder < 0 ? remainder + sizes_[head] : remainder);
  }

 private:
  std::uint64_t multipliers_[NgramScheme::kMaxTokens]{};
  std::int32_t offsets_[NgramScheme::kMaxHeads]{};
  std::int32_t sizes_[NgramScheme::kMaxHeads]{};
  int heads_per_length_;
  std::int32_t eos_token_;
};

}  // namespace samebits
