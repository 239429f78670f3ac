// The n-gram table on the host.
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
constexpr std::array kTableTypes{DType::f32, DType::bf16, DType::f16, DType::e4m3};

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

NgramTable::Rows rows_in(std::vector<TensorView> shards) {
  Checker check(kSubject);
  check.require(!shards.empty(), "there are no shards");
  const TensorView first = as_if_aligned(shards.front());
  check.tensor("shard 0", first).dtype(kTableTypes).rank(2);
  check.require(!first.device.is_cuda(), "the shards must be on the CPU");
  std::vector<std::int64_t> ends;
  for (const TensorView& stored : shards) {
    const TensorView shard = as_if_aligned(stored);
    const std::string name = fmt::format("shard {}", ends.size());
    check.tensor(name, shard).dtype(first.dtype).shape({shard.shape[0], first.shape[1]}).matrix();
    ends.push_back((ends.empty() ? 0 : ends.back()) + shard.shape[0]);
  }
  std::ranges::for_each(shards, advise_random_access);
  return {first.dtype, ends.back(), first.shape[1],
          [all = std::move(shards), ends](std::int64_t row, std::byte* out) {
            const auto index = std::ranges::upper_bound(ends, row) - ends.begin();
            const TensorView own = all[index].slice(0, row - ends[index] + all[index].shape[0], 1);
            std::memcpy(out, own.data, own.span_bytes());
          }};
}

// Turns rows of the table into Out.
template <class Out>
class RowConverter {
 public:
  RowConverter(const NgramTable::Rows& rows, float scale) : dtype_(rows.dtype), width_(rows.width) {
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
    : NgramTable(std::move(scheme), rows_in(std::move(shards)), scale) {}

NgramTable::NgramTable(NgramScheme scheme, Rows rows, const std::optional<TensorView>& scale)
    : scheme_(std::move(scheme)), rows_(std::move(rows)) {
  Checker check(kSubject);
  check.require(std::ranges::count(kTableTypes, rows_.dtype) > 0, "the rows cannot be {}",
                to_string(rows_.dtype));
  check.require(rows_.width > 0, "the shards have no columns");
  check_scheme(check, scheme_, rows_.count);
  check.require(scale.has_value() == (rows_.dtype == DType::e4m3), "shards of {} {}", to_string(rows_.dtype),
                scale ? "take no scale" : "need a scale");
  if (scale) {
    check.tensor("scale", *scale).dtype(kFloatTypes).shape({1});
    check.require(!scale->device.is_cuda(), "the scale must be on the CPU");
    scale_ = load_float(scale->data, scale->dtype, 0);
  }
}

std::int64_t NgramTable::columns() const { return std::ssize(scheme_.sizes) * rows_.width; }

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
  parallel_for(target.rows, rows_per_piece(target.columns), [&](std::int64_t first, std::int64_t end) {
    std::vector<std::byte> stored(rows_.width * size_of(rows_.dtype));
    with_float_type(target.dtype, [&]<class Out>(Out) {
      const RowConverter<Out> convert(rows_, scale_);
      for (std::int64_t token = first; token < end; ++token) {
        for (int head = 0; head < heads; ++head) {
          const std::int32_t row = hasher.row_of(tokens.row<std::int32_t>(token), head);
          if (row >= 0) rows_.read(row, stored.data());
          convert(row >= 0 ? stored.data() : nullptr, target.row<Out>(token) + head * rows_.width);
        }
      }
    });
  });
}

}  // namespace samebits
