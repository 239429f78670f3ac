#include "ops/attention/cache/op.hpp"

#include <cstring>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "ops/attention/cache_formats.hpp"
#include "ops/attention/layout.hpp"
#include "samebits/attention.hpp"

namespace samebits {

void attention::check_cache_write(Checker& check, const CacheWrite& op) {
  check_cache(check, op.k_cache, op.v_cache);
  check_distinct_heads(check, "k_cache", op.k_cache);
  check_distinct_heads(check, "v_cache", op.v_cache);
  // The two may interleave along any axis, so only their first heads are compared.
  if (op.k_cache.elements() > 0) {
    const auto first_head = [](const TensorView& cache) {
      return TensorView::packed(cache.data, cache.dtype, {cache.shape[3]}, cache.device);
    };
    const TensorView first_key = first_head(op.k_cache);
    check.tensor("k_cache", first_key).apart_from("v_cache", first_head(op.v_cache));
  }
  const Argument slots = check.tensor("slots", op.slots).dtype(DType::i32).rank(1).packed();
  slots.apart_from("k_cache", op.k_cache).apart_from("v_cache", op.v_cache).matrix();
  const auto rows = [&](std::string_view name, const TensorView& view) {
    check_cacheable(check.tensor(name, view), op.k_cache);
    check_heads(check, name, view, 3)
        .dtype(op.k.dtype)
        .shape({op.slots.shape[0], op.k_cache.shape[2], head_size_of(op.k_cache)})
        .apart_from("k_cache", op.k_cache)
        .apart_from("v_cache", op.v_cache);
  };
  rows("k", op.k);
  rows("v", op.v);
}

template <>
struct OpTraits<CacheWrite> {
  static Device check(const CacheWrite& op) {
    Checker check(CacheWrite::kName);
    attention::check_cache_write(check, op);
    return check.device();
  }

  static bool is_empty(const CacheWrite& op) { return op.slots.shape[0] == 0; }

  static void twin(const CacheWrite& op) {
    const attention::Cache cache(op.k_cache, op.v_cache);
    const attention::Heads k(op.k);
    const attention::Heads v(op.v);
    const auto store = [&](std::byte* head, const std::byte* values) {
      if (attention::is_fp8(op.k_cache))
        return attention::encode_fp8_head(values, op.k.dtype, cache.head_size, head);
      std::memcpy(head, values, cache.head_size * size_of(op.k.dtype));
    };
    for (std::int64_t row = 0; row < op.slots.shape[0]; ++row) {
      const int slot = op.slots.as<int>()[row];
      if (!cache.has_slot(slot)) continue;
      for (int head = 0; head < cache.kv_heads; ++head) {
        store(cache.k.at(slot / cache.page_size, slot % cache.page_size, head), k.at(row, head));
        store(cache.v.at(slot / cache.page_size, slot % cache.page_size, head), v.at(row, head));
      }
    }
  }

  static std::span<const Variant<CacheWrite>> kernels() { return attention::cache_write_kernels(); }
};

SAMEBITS_DEFINE_OP(CacheWrite);

}  // namespace samebits
