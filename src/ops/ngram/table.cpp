// The n-gram table in host memory.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/check.hpp"
#include "core/matrix.hpp"
#include "core/parallel.hpp"
#include "numerics/formats.hpp"
#include "ops/ngram/op.hpp"
#include "ops/ngram/order.hpp"
#include "ops/rowwise/rows.hpp"

namespace samebits {
namespace {

constexpr std::string_view kSubject = "n-gram table";
constexpr std::size_t kCacheLine = 64;

// For checks only. A file may hold a shard at any address, and it is too large to move.
TensorView as_if_aligned(TensorView shard) {
  shard.data = shard.as<std::byte>() - reinterpret_cast<std::uintptr_t>(shard.data) % size_of(shard.dtype);
  return shard;
}

// Without this, each row that is not yet in memory would bring in megabytes of its neighbours. It is only
// advice, so a failure does not matter.
void advise_random_access(const TensorView& shard) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t lead = (page - reinterpret_cast<std::uintptr_t>(shard.data) % page) % page;
  if (shard.span_bytes() < lead + page) return;
  madvise(shard.as<std::byte>() + lead, (shard.span_bytes() - lead) / page * page, MADV_RANDOM);
}

void prefetch(const std::byte* row, std::size_t bytes) {
  for (std::size_t offset = 0; offset < bytes; offset += kCacheLine) __builtin_prefetch(row + offset);
  __builtin_prefetch(row + bytes - 1);
}

// Turns rows of the table into Out.
template <class Out>
class RowConverter {
 public:
  RowConverter(const TensorView& shard, float scale) : dtype_(shard.dtype), width_(shard.shape[1]) {
    for (std::size_t code = 0; code < of_code_.size() && dtype_ == DType::e4m3; ++code) {
      of_code_[code] = narrow<Out>(widen(E4m3{static_cast<std::uint8_t>(code)}) * scale);
    }
  }

  // Null gives zeros.
  void operator()(const std::byte* row, Out* out) const {
    if (row == nullptr) {
      std::fill_n(out, width_, Out{});
    } else if (dtype_ == DType::e4m3) {
      std::transform(row, row + width_, out,
                     [&](std::byte code) { return of_code_[std::to_integer<std::size_t>(code)]; });
    } else {
      with_float_type(dtype_, [&]<class In>(In) { convert<In>(row, out); });
    }
  }

 private:
  template <class In>
  void convert(const std::byte* row, Out* out) const {
    if constexpr (std::is_same_v<In, Out>) {
      std::memcpy(out, row, width_ * sizeof(Out));
    } else {
      for (std::int64_t i = 0; i < width_; ++i) {
        In value;
        std::memcpy(&value, row + i * sizeof(In), sizeof(In));
        out[i] = narrow<Out>(widen(value));
      }
    }
  }

  DType dtype_;
  std::int64_t width_;
  std::array<Out, 256> of_code_{};
};

}  // namespace

NgramTable::NgramTable(NgramScheme scheme, std::vector<TensorView> shards,
                       const std::optional<TensorView>& scale)
    : scheme_(std::move(scheme)), shards_(std::move(shards)) {
  Checker check(kSubject);
  check.require(!shards_.empty(), "there are no shards");
  const TensorView first = as_if_aligned(shards_.front());
  check.tensor("shard 0", first).dtype(std::array{DType::f32, DType::bf16, DType::f16, DType::e4m3}).rank(2);
  check.require(!first.device.is_cuda(), "the shards must be on the CPU");
  check.require(first.shape[1] > 0, "the shards have no columns");
  for (const TensorView& stored : shards_) {
    const TensorView shard = as_if_aligned(stored);
    const std::string name = fmt::format("shard {}", ends_.size());
    check.tensor(name, shard).dtype(first.dtype).shape({shard.shape[0], first.shape[1]}).matrix();
    ends_.push_back((ends_.empty() ? 0 : ends_.back()) + shard.shape[0]);
  }
  check_scheme(check, scheme_, ends_.back());
  check.require(scale.has_value() == (first.dtype == DType::e4m3), "shards of {} {}", to_string(first.dtype),
                scale ? "take no scale" : "need a scale");
  if (scale) {
    check.tensor("scale", *scale).dtype(kFloatTypes).shape({1});
    scale_ = load_float(scale->data, scale->dtype, 0);
  }
  std::ranges::for_each(shards_, advise_random_access);
}

std::int64_t NgramTable::columns() const { return std::ssize(scheme_.sizes) * shards_.front().shape[1]; }

const std::byte* NgramTable::address_of(std::int64_t row) const {
  const auto index = std::ranges::upper_bound(ends_, row) - ends_.begin();
  const TensorView& shard = shards_[index];
  return shard.as<std::byte>() +
         (row - ends_[index] + shard.shape[0]) * shard.strides[0] * size_of(shard.dtype);
}

void NgramTable::look_up(const TensorView& contexts, const TensorView& out) const {
  Checker check(kSubject);
  check_contexts(check, contexts, scheme_);
  check.tensor("out", out)
      .dtype(kFloatTypes)
      .shape({contexts.shape[0], columns()})
      .matrix()
      .apart_from("contexts", contexts);
  check.require(!out.device.is_cuda(), "contexts and out must be on the CPU");

  const NgramHasher hasher(scheme_);
  const Matrix tokens = as_matrix(contexts);
  const Matrix target = as_matrix(out);
  const int heads = static_cast<int>(scheme_.sizes.size());
  const std::int64_t width = shards_.front().shape[1];
  const std::size_t row_bytes = width * size_of(shards_.front().dtype);
  // Every row misses the cache, so a token's are all asked for while the token before it is converted.
  const auto start_loading = [&](std::int64_t token) {
    std::array<const std::byte*, NgramScheme::kMaxHeads> rows{};
    for (int head = 0; head < heads; ++head) {
      const std::int32_t row = hasher.row_of(tokens.row<std::int32_t>(token), head);
      if (row >= 0) prefetch(rows[head] = address_of(row), row_bytes);
    }
    return rows;
  };
  parallel_for(target.rows, rows_per_piece(target.columns), [&](std::int64_t first, std::int64_t end) {
    with_float_type(target.dtype, [&]<class Out>(Out) {
      auto next = start_loading(first);
      const RowConverter<Out> convert(shards_.front(), scale_);
      for (std::int64_t token = first; token < end; ++token) {
        const auto rows = next;
        if (token + 1 < end) next = start_loading(token + 1);
        for (int head = 0; head < heads; ++head) convert(rows[head], target.row<Out>(token) + head * width);
      }
    });
  });
}

}  // namespace samebits
