#include "ops/attention/paged/fused.hpp"

#include <cstring>
#include <vector>

#include "core/dispatch.hpp"
#include "core/overlap_checker.hpp"
#include "ops/attention/paged/op.hpp"
#include "ops/rowwise/norm/op.hpp"
#include "ops/rowwise/quantize/op.hpp"
#include "samebits/fp8.hpp"
#include "samebits/fused.hpp"
#include "samebits/output_gate.hpp"

namespace samebits {

extern template Plan plan(const PagedAttention&, const Launch&);
extern template Plan run(const PagedAttention&, const Launch&);
extern template std::optional<TuningKey> tuning_key(const PagedAttention&);
extern template Plan plan(const OutputGate&, const Launch&);
extern template Plan run(const OutputGate&, const Launch&);
extern template Plan run(const OutputGateQuantize&, const Launch&);
extern template Plan run(const Fp8Quantize&, const Launch&);
extern template Plan run(const RopeCacheWrite&, const Launch&);

namespace {

constexpr std::int64_t kRotaryUnit = 16;

void check_new_tokens(OverlapChecker& check, const PagedAttention& op, const NewTokens& tokens) {
  const Dims heads{op.q.shape[0], op.k_cache.shape[2], op.q.shape[2]};
  for (const auto& [name, view] : {std::pair{"k", &tokens.k}, {"v", &tokens.v}}) {
    attention::check_heads(check, name, *view, 3).dtype(op.q.dtype).shape(heads);
    check.read(name, *view);
  }
  check.read("table", tokens.table).dtype(DType::f32).rank(2).matrix().aligned(attention::kChunkBytes);
  const std::int64_t rotary_size = tokens.table.shape[1];
  check.require(rotary_size > 0 && rotary_size % kRotaryUnit == 0 && rotary_size <= heads[2],
                "table must be a multiple of {} wide, up to the head size, not {}", kRotaryUnit, rotary_size);
  for (const auto& [name, norm] : {std::pair{"q_norm", &tokens.q_norm}, {"k_norm", &tokens.k_norm}}) {
    if (*norm)
      check.read(name, **norm).dtype(kFloatTypes).shape({heads[2]}).packed().aligned(attention::kChunkBytes);
  }
  check_epsilon(check, tokens.epsilon);
  check.written("attention.k_cache", op.k_cache);
  check.written("attention.v_cache", op.v_cache);
}

// Returns the finished queries.
Tensor cache_new_tokens(const PagedAttention& op, const NewTokens& tokens) {
  const attention::Call call(op);
  std::vector<std::int32_t> positions(call.rows, -1);
  std::vector<std::int32_t> slots(call.rows, -1);
  bool in_order = true;
  for (int index = 0; index < call.requests; ++index) in_order = in_order && call.rows_in_order(index);
  for (int index = 0; index < call.requests && in_order; ++index) {
    const attention::Request request = call.request(index);
    for (int row = 0; row < request.rows; ++row) {
      const int position = call.length(request, row) - 1;
      if (position < 0) continue;
      const int size = call.cache.page_size;
      const int page = call.kv_indices[request.first_page + position / size];
      positions[request.first_row + row] = position;
      if (call.cache.has_page(page)) slots[request.first_row + row] = page * size + position % size;
    }
  }
  Tensor q(op.q.dtype, op.q.shape);
  for (int row = 0; row < call.rows; ++row) {
    for (int head = 0; head < call.heads; ++head)
      std::memcpy(attention::Heads(q).at(row, head), call.q.at(row, head),
                  call.cache.head_size * size_of(op.q.dtype));
  }
  run(RopeCacheWrite{q, tokens.k, tokens.v, TensorView::packed(positions.data(), DType::i32, {call.rows}),
                     tokens.table, TensorView::packed(slots.data(), DType::i32, {call.rows}), op.k_cache,
                     op.v_cache, tokens.q_norm, tokens.k_norm, tokens.epsilon});
  return q;
}

}  // namespace

// The mean request's queries must fit one narrow block.
bool takes_new_tokens(const PagedAttention& op, const TensorView& table) {
  constexpr std::int64_t kNarrowQueries = 16;
  return table.shape[1] % kRotaryUnit == 0 &&
         op.q.shape[0] * op.q.shape[1] <= op.kv_last_page_len.shape[0] * op.k_cache.shape[2] * kNarrowQueries;
}

void run_epilogue(const FusedAttention& op, const Launch& launch) {
  const Launch unforced{.stream = launch.stream, .max_sms = launch.max_sms, .numerics = launch.numerics};
  const TensorView& heads = op.attention.out;
  if (op.q && op.scale) {
    op.gate ? run(OutputGateQuantize{heads, *op.gate, *op.q, *op.scale, op.ue8m0}, unforced)
            : run(Fp8Quantize{heads.reshape(op.q->shape), *op.q, *op.scale, op.ue8m0}, unforced);
  } else if (op.gate) {
    run(OutputGate{heads, *op.gate, heads}, unforced);
  }
}

template <>
struct OpTraits<FusedAttention> {
  static Device check(const FusedAttention& op) {
    const PagedAttention& attention = op.attention;
    plan(attention);
    OverlapChecker check(FusedAttention::kName);
    const TensorView& heads = attention.out;
    check.read("attention.q", attention.q);
    check.written("attention.out", heads).dtype(attention.q.dtype);
    check.require(heads.strides[1] == heads.shape[2], "attention.out must have its heads side by side");
    if (op.gate) {
      plan(OutputGate{heads, *op.gate, heads});
      check.read("gate", *op.gate);
    }
    check.require(op.q.has_value() == op.scale.has_value(), "q and scale must be given together");
    if (op.q && op.scale) {
      check_quantized(check, *op.q, *op.scale, {heads.shape[0], heads.shape[1] * heads.shape[2]});
      check.tensor("q", *op.q).aligned(8);
    }
    if (op.new_tokens) check_new_tokens(check, attention, *op.new_tokens);
    return check.finish();
  }
  static bool is_empty(const FusedAttention& op) { return op.attention.q.shape[0] == 0; }
  static void twin(const FusedAttention& op, int numerics) {
    PagedAttention attention = op.attention;
    Tensor queries;
    if (op.new_tokens) attention.q = queries = cache_new_tokens(attention, *op.new_tokens);
    run(attention, {.numerics = numerics});
    run_epilogue(op, {});
  }
  static auto kernels() { return fused_attention_kernels(); }
  static std::optional<TuningKey> key(const FusedAttention& op) {
    std::optional<TuningKey> key = tuning_key(op.attention);
    if (key) key->op = FusedAttention::kName;
    return key;
  }
  // Where the sweep is silent, as for attention alone. Its other variants run in turn, unless there are new
  // tokens.
  static std::string_view choose(const FusedAttention& op) {
    const std::string_view chosen = plan(op.attention).variant;
    const std::string_view narrow = chosen.substr(0, chosen.find('_'));
    return op.new_tokens || chosen == narrow || chosen.ends_with("_alone") ? narrow : "in_turn";
  }
};

SAMEBITS_DEFINE_OP(FusedAttention);

}  // namespace samebits
