// Checks and twin of the n-gram hash.
#include <algorithm>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "ops/ngram/hasher.hpp"
#include "ops/ngram/kernels.hpp"
#include "ops/rows/rows.hpp"

namespace samebits {
namespace {

constexpr std::int64_t kMaxTableRows = INT32_MAX;

std::vector<std::int64_t> read_integers(std::string_view name, const TensorView& view) {
  Checker check("n-gram table");
  check.tensor(name, view).dtype(DType::i64).rank(1).packed();
  check.require(!view.device.is_cuda(), "{} must be on the CPU", name);
  return {view.as<std::int64_t>(), view.as<std::int64_t>() + view.elements()};
}

}  // namespace

NgramScheme NgramScheme::read(const TensorView& multipliers, const TensorView& offsets,
                              const TensorView& sizes, std::int32_t eos_token) {
  return {read_integers("multipliers", multipliers), read_integers("offsets", offsets),
          read_integers("sizes", sizes), eos_token};
}

void check_scheme(const Checker& check, const NgramScheme& scheme, std::int64_t table_rows) {
  const std::int64_t tokens = std::ssize(scheme.multipliers);
  const std::int64_t heads = std::ssize(scheme.sizes);
  check.require(tokens >= 2 && tokens <= NgramScheme::kMaxTokens, "there must be 2 to {} multipliers, not {}",
                NgramScheme::kMaxTokens, tokens);
  check.require(std::ssize(scheme.offsets) == heads, "there are {} offsets for {} sizes",
                scheme.offsets.size(), heads);
  check.require(heads > 0 && heads <= NgramScheme::kMaxHeads && heads % (tokens - 1) == 0,
                "there must be 1 to {} heads, and equally many for each of the {} n-gram lengths, not {}",
                NgramScheme::kMaxHeads, tokens - 1, heads);
  check.require(scheme.eos_token >= 0, "eos_token must not be negative, but is {}", scheme.eos_token);
  const std::int64_t limit = std::min(table_rows, kMaxTableRows);
  for (std::int64_t head = 0; head < heads; ++head) {
    const std::int64_t offset = scheme.offsets[head];
    const std::int64_t size = scheme.sizes[head];
    check.require(size > 0, "head {} has size {}, which is not positive", head, size);
    check.require(offset >= 0 && size <= limit - offset,
                  "head {} has {} rows from row {} on, which do not lie within the first {}", head, size,
                  offset, limit);
  }
}

void check_contexts(Checker& check, const TensorView& contexts, const NgramScheme& scheme) {
  const Argument argument = check.tensor("contexts", contexts).dtype(DType::i32).rank(2);
  argument.shape({contexts.shape[0], std::ssize(scheme.multipliers)}).matrix();
}

NgramHasher::NgramHasher(const NgramScheme& scheme)
    : heads_per_length_(static_cast<int>(scheme.sizes.size() / (scheme.multipliers.size() - 1))),
      eos_token_(scheme.eos_token) {
  std::ranges::copy(scheme.multipliers, multipliers_);
  std::ranges::copy(scheme.offsets, offsets_);
  std::ranges::copy(scheme.sizes, sizes_);
}

template <>
struct OpTraits<NgramHash> {
  static Device check(const NgramHash& op) {
    Checker check(NgramHash::kName);
    check_scheme(check, op.scheme, kMaxTableRows);
    check_contexts(check, op.contexts, op.scheme);
    check.tensor("out", op.out)
        .dtype(DType::i32)
        .shape({op.contexts.shape[0], std::ssize(op.scheme.sizes)})
        .matrix()
        .apart_from("contexts", op.contexts);
    return check.device();
  }
  static bool is_empty(const NgramHash& op) { return op.out.elements() == 0; }
  static void twin(const NgramHash& op) {
    const NgramHasher hasher(op.scheme);
    const Matrix contexts = as_matrix(op.contexts);
    const Matrix out = as_matrix(op.out);
    parallel_for(out.rows, rows_per_piece(out.columns), [&](std::int64_t first, std::int64_t end) {
      for (std::int64_t row = first; row < end; ++row) {
        for (int head = 0; head < out.columns; ++head) {
          out.row<std::int32_t>(row)[head] = hasher.row_of(contexts.row<std::int32_t>(row), head);
        }
      }
    });
  }
  static auto kernels() { return ngram_hash_kernels(); }
};

SAMEBITS_DEFINE_OP(NgramHash);

}  // namespace samebits
