#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "families/attention/attention_batch.hpp"
#include "families/attention/fp8_cache.hpp"
#include "families/attention/recent_batch.hpp"
#include "families/attention/token_rows.hpp"
#include "families/families.hpp"
#include "ops/attention/heads/op.hpp"
#include "ops/attention/window/op.hpp"
#include "reference/windows.hpp"

namespace samebits::contract {
namespace {

using enum DType;
using Values = std::vector<double>;

constexpr float kScale = 0.11F;
constexpr int kMaxLength = 5000;

struct Shape {
  std::string name;
  DType dtype;
  std::int64_t heads, kv_heads, size;
  RecentBatch batch;
  int window = 0;
  int ratio = 0;  // Zero: it has no paged keys.
  bool has_recent = false;
  int chosen = 0;
  bool is_fp8 = false;
  bool has_sinks = false;
  float gain = 1;
  bool narrow = false;

  [[nodiscard]] bool shares() const { return size == 512; }
  [[nodiscard]] std::int64_t value_size() const { return size == 192 ? 128 : size; }
  [[nodiscard]] std::int64_t entries() const { return ceil_div(TokenPages::kPageSize, ratio); }
};

// Page 0 holds poison.
Operand cache(const char* name, const Shape& shape, std::int64_t size) {
  const std::int64_t slots = TokenPages::kPages * shape.entries();
  const Fill fill = [=](const TensorView& pages, const Draw& draw) {
    const Tensor numbers(i32, {slots});
    std::iota(numbers.as<int>(), numbers.as<int>() + slots, 0);
    run(HeadWrite{random_tensor(shape.dtype, {slots, shape.kv_heads, size}, draw.seed), numbers, pages});
    fill_bytes(pages.slice(0, 0, 1), kPoison);
  };
  return input(name, shape.is_fp8 ? u8 : shape.dtype,
               {TokenPages::kPages, shape.entries(), shape.kv_heads,
                size + (shape.is_fp8 ? kFp8HeadTailBytes : 0)},
               fill)
      .spaced(8);
}

// For each token that a row sees, its heads.
struct Seen {
  std::vector<Values> keys;
  std::vector<Values> values;
};

class WindowReference {
 public:
  WindowReference(const Shape& shape, const Views& v) : shape_(shape), v_(v) {
    if (shape.ratio == 0) return;
    const auto as_read = [&](const char* name) {
      const Values values = values_in_heads(v[name]);
      return values_of(from_values(shape.dtype, {std::ssize(values)}, {values.begin(), values.end()}));
    };
    keys_ = as_read("keys");
    values_ = as_read(shape.shares() ? "keys" : "values");
  }

  // The bound is that of docs/orders/attention.md.
  [[nodiscard]] Expectation output() const {
    const double weight_error = (shape_.dtype == bf16 ? 0x1p-8 : 0x1p-11) + 2e-4;
    Expectation out{"out"};
    for (std::int64_t row = 0; row < shape_.batch.rows(); ++row) {
      const int position = v_["positions"].as<int>()[row];
      const Seen seen = position < kMaxLength ? seen_by(row, position) : Seen{};
      const Values q = values_of(v_["q"].slice(0, row, 1));
      for (std::int64_t head = 0; head < shape_.heads; ++head) {
        const std::int64_t kv_head = head * shape_.kv_heads / shape_.heads;
        const double* own = &q[head * shape_.size];
        Values logits;
        for (const Values& key : seen.keys)
          logits.push_back(kScale *
                           std::inner_product(own, own + shape_.size, &key[kv_head * shape_.size], 0.0));
        logits.push_back(shape_.has_sinks ? v_["sinks"].as<float>()[head] : -kInfinity);
        const Values weights = reference::softmax(logits);
        for (std::int64_t i = 0; i < shape_.value_size(); ++i) {
          Values column;
          for (const Values& value : seen.values)
            column.push_back(shape_.gain * value[kv_head * shape_.value_size() + i]);
          const reference::Mean mean = reference::weighted_mean(weights, column);
          out.exact.push_back(position < kMaxLength ? mean.value : kNan);
          out.bound.push_back(weight_error * (mean.magnitude + std::abs(mean.value)) + 1e-7);
        }
      }
    }
    return out;
  }

 private:
  [[nodiscard]] Seen seen_by(std::int64_t row, int position) const {
    const std::int64_t key_size = shape_.kv_heads * shape_.size;
    const std::int64_t value_size = shape_.kv_heads * shape_.value_size();
    const int oldest = shape_.window > 0 ? std::max(position + 1 - shape_.window, 0) : 0;
    const int blocks = shape_.ratio > 0 ? (position + 1) / shape_.ratio : 0;
    Seen seen;
    const auto add = [&](const double* key, const double* value) {
      seen.keys.emplace_back(key, key + key_size);
      seen.values.emplace_back(value, value + value_size);
    };
    for (int place = shape_.has_recent ? 0 : oldest;
         place < (shape_.chosen > 0 ? std::min(blocks, shape_.chosen) : blocks); ++place) {
      const int block = shape_.chosen > 0 ? v_["chosen"].as<int>()[row * shape_.chosen + place] : place;
      const std::int64_t slot = slot_of(v_, row, (block + 1) * shape_.ratio - 1);
      if (slot < 0) continue;
      const std::int64_t entry =
          slot / TokenPages::kPageSize * shape_.entries() + slot % TokenPages::kPageSize / shape_.ratio;
      add(&keys_[entry * key_size], &values_[entry * value_size]);
    }
    for (int token = oldest; token <= position && shape_.has_recent; ++token) {
      const Values both = shape_.batch.token(v_, row, token);
      add(both.data(), &both[both.size() - value_size]);
    }
    return seen;
  }

  const Shape& shape_;
  const Views& v_;
  Values keys_;
  Values values_;
};

WindowAttention bind(const Shape& shape, const Views& v) {
  WindowAttention op{.q = v["q"],
                     .out = v["out"],
                     .window = shape.window,
                     .max_kv_length = kMaxLength,
                     .scale = kScale,
                     .gain = shape.gain,
                     .sinks = v.find("sinks")};
  if (shape.ratio > 0)
    op.paged = PagedKeys{v["keys"],    v.find("values").value_or(v["keys"]),
                         places_in(v), TokenPages::kPageSize,
                         shape.ratio,  v.find("chosen")};
  if (shape.has_recent) op.recent = recent_in(v);
  return op;
}

Case case_of(const Shape& shape) {
  const std::int64_t rows = shape.batch.rows();
  Case result{
      .name = fmt::format("{}_d{}_{}{}", shape.name, shape.size, to_string(shape.dtype),
                          shape.is_fp8 ? "_fp8" : ""),
      .operands = shape.batch.places(),
      .bind = [shape](const Views& v) { return bind(shape, v); },
      .reference = [shape](const Views& v) { return std::vector{WindowReference(shape, v).output()}; },
      .small = shape.window > 0 && shape.window < 100 && shape.ratio < 128};
  std::vector<Operand>& operands = result.operands;
  // The tables describe whole requests.
  append(operands,
         {input("q", shape.dtype, {rows, shape.heads, shape.size}).by_row().spaced(8),
          output("out", shape.narrow ? shape.dtype : f32, {rows, shape.heads, shape.value_size()})
              .by_row()
              .spaced(8),
          input("whole_requests", f32, {std::ssize(shape.batch.firsts)}).by_row(0, shape.batch.rows_each)});
  if (shape.ratio > 0) {
    append(operands, shape.batch.page_tables());
    operands.push_back(cache("keys", shape, shape.size));
    if (!shape.shares()) operands.push_back(cache("values", shape, shape.value_size()));
  }
  if (shape.has_recent)
    append(operands,
           shape.batch.recent_rows(shape.dtype,
                                   shape.kv_heads * (shape.size + (shape.shares() ? 0 : shape.value_size())),
                                   shape.window + 2));
  const auto any_block = [](std::int64_t index, const Draw& draw) {
    return static_cast<int>(random_bits(draw.seed, index) % 60) - 1;
  };
  if (shape.chosen > 0)
    operands.push_back(input("chosen", i32, {rows, shape.chosen}, integers(any_block)).by_row().spaced(1, 1));
  if (shape.has_sinks)
    operands.push_back(input("sinks", f32, {shape.heads}, bell(2, 3)).with({{0, -kInfinity}, {1, 40.0F}}));
  return result;
}

void narrow_the_window(WindowAttention op, Session& session) {
  --op.window;
  session.run(op);
}

void drop_the_sinks(WindowAttention op, Session& session) {
  op.sinks.reset();
  session.run(op);
}

void see_every_entry(WindowAttention op, Session& session) {
  op.paged->chosen.reset();
  session.run(op);
}

void bake_recent_positions(WindowAttention op, Session& session) {
  op.recent->positions = session.snapshot(op.recent->positions);
  session.run(op);
}

}  // namespace

Spec window_attention_spec() {
  // Windows that start a sequence, and that cross a tile, a segment and a band of segments. The last is too
  // long.
  const RecentBatch edges{{0, 62, -1, 126, 300, 1023, 1100, kMaxLength - 2}, 3};
  const RecentBatch longer{{0, 126, 4600}, 2};
  const std::vector<Shape> shapes{
      {.name = "window",
       .dtype = bf16,
       .heads = 4,
       .kv_heads = 2,
       .size = 128,
       .batch = edges,
       .window = 70,
       .ratio = 1},
      {.name = "window",
       .dtype = f16,
       .heads = 2,
       .kv_heads = 2,
       .size = 128,
       .batch = edges,
       .window = 400,
       .ratio = 1,
       .is_fp8 = true,
       .narrow = true},
      {.name = "window",
       .dtype = f16,
       .heads = 18,
       .kv_heads = 1,
       .size = 64,
       .batch = edges,
       .window = 1,
       .ratio = 1},
      {.name = "ring",
       .dtype = bf16,
       .heads = 34,
       .kv_heads = 1,
       .size = 64,
       .batch = longer,
       .window = 200,
       .has_recent = true},
      {.name = "ring",
       .dtype = bf16,
       .heads = 6,
       .kv_heads = 2,
       .size = 192,
       .batch = edges,
       .window = 32,
       .has_recent = true,
       .has_sinks = true,
       .gain = 0.707F},
      {.name = "full",
       .dtype = f16,
       .heads = 2,
       .kv_heads = 2,
       .size = 192,
       .batch = longer,
       .ratio = 1,
       .is_fp8 = true,
       .gain = 0.707F},
      {.name = "chosen",
       .dtype = bf16,
       .heads = 3,
       .kv_heads = 1,
       .size = 512,
       .batch = edges,
       .window = 16,
       .ratio = 4,
       .has_recent = true,
       .chosen = 70,
       .has_sinks = true},
      {.name = "entries",
       .dtype = f16,
       .heads = 3,
       .kv_heads = 1,
       .size = 512,
       .batch = longer,
       .window = 128,
       .ratio = 128,
       .has_recent = true,
       .is_fp8 = true,
       .has_sinks = true,
       .narrow = true},
      {.name = "entries",
       .dtype = bf16,
       .heads = 2,
       .kv_heads = 1,
       .size = 512,
       .batch = longer,
       .window = 128,
       .ratio = 4,
       .has_recent = true},
      {.name = "chosen",
       .dtype = f16,
       .heads = 2,
       .kv_heads = 1,
       .size = 512,
       .batch = edges,
       .window = 16,
       .ratio = 4,
       .has_recent = true,
       .chosen = 9},
      {.name = "chosen",
       .dtype = bf16,
       .heads = 2,
       .kv_heads = 1,
       .size = 512,
       .batch = edges,
       .window = 16,
       .ratio = 4,
       .has_recent = true,
       .chosen = 70,
       .is_fp8 = true},
  };
  Spec spec{
      .op = WindowAttention::kName,
      .faults = {{"a window one token short", Gate::accuracy, "ring_d192_bf16", narrow_the_window},
                 {"the sinks dropped", Gate::accuracy, "ring_d192_bf16", drop_the_sinks},
                 {"the lists ignored", Gate::accuracy, "chosen_d512_bf16", see_every_entry},
                 {"positions baked into the graph", Gate::graphs, "ring_d192_bf16", bake_recent_positions}}};
  for (const Shape& shape : shapes) spec.cases.push_back(case_of(shape));
  return as_attention(spec);
}

}  // namespace samebits::contract
