#include "ops/attention/window/op.hpp"

#include <array>
#include <cmath>
#include <limits>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/attention/cache_formats.hpp"
#include "ops/attention/heads/op.hpp"
#include "ops/attention/row_places.hpp"
#include "ops/attention/row_twin.hpp"

namespace samebits {
namespace window {
namespace {

TensorView no_pages(const WindowAttention& op) {
  return TensorView::packed(nullptr, op.q.dtype, {0, 0, 0, 0});
}

void check_paged(OverlapChecker& check, const WindowAttention& op, const PagedKeys& paged) {
  check.read("keys", paged.keys).rank(4);
  const Dims& shape = paged.keys.shape;
  attention::check_head_cache(check, "keys", paged.keys, op.q.dtype, shape[2], op.q.shape[2]);
  attention::check_head_cache(check, "values", paged.values, op.q.dtype, shape[2], op.out.shape[2]);
  check.read("values", paged.values).dtype(paged.keys.dtype).shape(with_last(shape, paged.values.shape[3]));
  check.require(op.q.shape[2] != kSharedSize || same_view(paged.keys, paged.values),
                "keys of {} must be their own values", kSharedSize);
  check.require(paged.ratio >= 1 && paged.ratio <= attention::kMaxKeys && paged.page_size >= 1 &&
                    paged.page_size <= kMaxExtent && shape[1] == ceil_div(paged.page_size, paged.ratio) &&
                    shape[0] <= std::numeric_limits<int>::max() / paged.page_size,
                "keys has {} pages of {} entries, which do not fit a page_size of {} and a ratio of {}",
                shape[0], shape[1], paged.page_size, paged.ratio);
  attention::check_places(check, paged.places, op.q.shape[0]);
  check.require(op.recent || op.window == 0 || (paged.ratio == 1 && !paged.chosen),
                "only single tokens in order can have a window");
  if (!paged.chosen) return;
  check.read("chosen", *paged.chosen)
      .dtype(DType::i32)
      .rank(2)
      .shape({op.q.shape[0], paged.chosen->shape[1]})
      .matrix();
  check.require(paged.chosen->shape[1] >= 1, "chosen must have a column");
}

// Adds of_run(the most places, the window) for each of the two runs.
template <class OfRun>
int over_runs(const Call& call, const OfRun& of_run) {
  const std::int64_t seen = call.positions != nullptr ? call.max_kv_length / call.entries.ratio.value : 0;
  return of_run(call.chosen.columns > 0 ? std::min(call.chosen.columns, seen) : seen, call.paged_window) +
         (call.recent.positions != nullptr ? of_run(call.max_kv_length, call.recent_window) : 0);
}

}  // namespace

Call::Call(const WindowAttention& op)
    : queries(op.q, op.out, kv_heads_of(op), op.scale),
      keys(op.paged ? op.paged->keys : no_pages(op)),
      values(op.paged ? op.paged->values : no_pages(op)),
      recent(op.recent ? attention::Recent(*op.recent) : attention::Recent()),
      value_offset(
          queries.key_size == kSharedSize ? 0 : static_cast<int>(kv_heads_of(op)) * queries.key_size * 2),
      paged_window(op.recent ? 0 : static_cast<int>(op.window)),
      recent_window(static_cast<int>(op.window)),
      max_kv_length(static_cast<int>(op.max_kv_length)),
      stretch(queries.key_size == kSharedSize ? attention::kLatentStretch : 1),
      gain(op.gain),
      sinks(op.sinks ? op.sinks->as<float>() : nullptr) {
  if (!op.paged) return;
  const auto& [cache, unused, places, page_size, ratio, lists] = *op.paged;
  entries = {page_size, ratio};
  lookup = sparse::PageLookup::of(
      {places.requests, places.kv_indptr, places.kv_indices, page_size, cache.shape[0]});
  positions = places.positions.as<int>();
  if (lists) chosen = as_matrix(*lists);
  is_fp8 = attention::is_fp8(cache);
}

int Call::most_segments() const {
  const auto of_run = [this](std::int64_t places, int most) {
    const int all = attention::stretched_count(static_cast<int>(places), stretch);
    return most == 0 ? all : std::min(all, ceil_div(most, stretch * attention::kShortestSegment) + 1);
  };
  return std::max(over_runs(*this, of_run), 1);
}

int Call::most_places() const {
  const auto of_run = [](std::int64_t places, int most) {
    const auto tiles = static_cast<int>(ceil_div(places, attention::kTileKeys));
    return most == 0 ? tiles : std::min(tiles, ceil_div(most, attention::kTileKeys) + 1);
  };
  return std::max(over_runs(*this, of_run), 1) * attention::kTileKeys;
}

}  // namespace window

template <>
struct OpTraits<WindowAttention> {
  static Device check(const WindowAttention& op) {
    OverlapChecker check(WindowAttention::kName);
    check.tensor("q", op.q).dtype(kHalfTypes).rank(3);
    const std::int64_t size = op.q.shape[2];
    check.require(size == 64 || size == 128 || size == 192 || size == window::kSharedSize,
                  "q's heads must have 64, 128, 192 or 512 values, not {}", size);
    attention::check_query_heads(check, op.q, op.q.dtype, size);
    attention::check_heads(check, "out", op.out, 3)
        .dtype(std::array{DType::f32, op.q.dtype})
        .shape(with_last(op.q.shape, size == 192 ? 128 : size));
    attention::check_distinct_heads(check, "out", op.out);
    check.written("out", op.out);
    if (!same_view(op.out, op.q)) check.read("q", op.q);
    check.require(op.window >= (op.recent ? 1 : 0) && op.window <= attention::kMaxKeys,
                  "window must be from {} to 2^24, not {}", op.recent ? 1 : 0, op.window);

    if (op.paged) window::check_paged(check, op, *op.paged);
    if (op.recent) attention::check_recent(check, *op.recent, op.window - 1);
    const std::int64_t kv_heads = window::kv_heads_of(op);
    check.require(kv_heads >= 1 && op.q.shape[1] % kv_heads == 0,
                  "q's {} heads must be a multiple of the keys' {}", op.q.shape[1], kv_heads);
    if (op.recent) {
      check.tensor("rows", op.recent->rows)
          .dtype(op.q.dtype)
          .shape({op.q.shape[0], kv_heads * window::token_size(op)});
      check.read("rings", op.recent->rings);
    }
    if (op.sinks) check.read("sinks", *op.sinks).dtype(DType::f32).shape({op.q.shape[1]}).packed();
    attention::check_max_kv_length(check, op.max_kv_length, attention::kMaxKeys);
    attention::check_scale(check, op.scale);
    check.require(std::isfinite(op.gain), "gain must be finite, not {}", op.gain);
    return check.finish();
  }

  static bool is_empty(const WindowAttention& op) { return op.q.shape[0] == 0; }

  static void twin(const WindowAttention& op, int numerics) {
    const window::Call call(op);
    const attention::RowQueries& queries = call.queries;
    const auto find = [&](const window::Call::List& list, int kv_head, int place, attention::KeyRoom& room) {
      const attention::KeyAndValue stored = call.find(list, kv_head, place);
      if (stored.key == nullptr || !call.is_fp8_at(list, place)) return stored;
      std::uint16_t* value = room.data() + queries.key_size;
      attention::decode_fp8_head(stored.key, queries.key_size, room.data(), queries.dtype);
      attention::decode_fp8_head(stored.value, queries.value_size, value, queries.dtype);
      return attention::KeyAndValue{reinterpret_cast<const std::byte*>(room.data()),
                                    reinterpret_cast<const std::byte*>(value)};
    };
    attention::attend_by_rows(call, numerics, find);
  }

  static auto kernels() { return window::kernels(); }
  static std::string_view choose(const WindowAttention& op) { return window::choose(op); }
};

SAMEBITS_DEFINE_OP(WindowAttention);

}  // namespace samebits
