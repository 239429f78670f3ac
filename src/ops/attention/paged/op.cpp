#include "ops/attention/paged/op.hpp"

#include <array>

#include "core/check.hpp"
#include "core/dispatch.hpp"
#include "core/power_of_two.hpp"
#include "ops/attention/layout.hpp"
#include "samebits/attention.hpp"

namespace samebits {

template <>
struct OpTraits<PagedAttention> {
  static Device check(const PagedAttention& op) {
    Checker check(PagedAttention::kName);
    attention::check_cache(check, op.k_cache, op.v_cache);

    attention::check_queries(check, op.q, op.k_cache, op.scale);
    attention::check_heads(check, "out", op.out, 3)
        .dtype(std::array{DType::f32, op.q.dtype})
        .shape(op.q.shape)
        .apart_from("q", op.q)
        .apart_from("k_cache", op.k_cache)
        .apart_from("v_cache", op.v_cache);
    attention::check_distinct_heads(check, "out", op.out);

    const auto indices = [&](std::string_view name, const TensorView& view) {
      return check.tensor(name, view).dtype(DType::i32).rank(1).packed().matrix().apart_from("out", op.out);
    };
    indices("kv_last_page_len", op.kv_last_page_len);
    indices("qo_indptr", op.qo_indptr).shape({op.kv_last_page_len.shape[0] + 1});
    indices("kv_indptr", op.kv_indptr).shape(op.qo_indptr.shape);
    indices("kv_indices", op.kv_indices);

    attention::check_max_kv_length(check, op.max_kv_length, attention::kMaxKeys);
    return check.device();
  }

  static bool is_empty(const PagedAttention& op) { return op.q.shape[0] == 0; }
  static void twin(const PagedAttention& op, int numerics) { attention::paged_attention_twin(op, numerics); }
  static std::span<const Variant<PagedAttention>> kernels() { return attention::paged_attention_kernels(); }
  // Lengths and batches change at every step, so a shape stands for all those up to a power of two.
  static TuningKey key(const PagedAttention& op) {
    return {PagedAttention::kName,
            op.q.shape[0],
            {{{"heads", op.q.shape[1]},
              {"kv_heads", op.k_cache.shape[2]},
              {"head_size", op.k_cache.shape[3]},  // An FP8 cache needs more blocks, so it has its own.
              {"context", power_of_two(op.max_kv_length)},
              {"requests", power_of_two(op.kv_last_page_len.shape[0])}}}};
  }
  static std::string_view choose(const PagedAttention& op) { return attention::choose_paged_attention(op); }
};

SAMEBITS_DEFINE_OP(PagedAttention);

}  // namespace samebits
