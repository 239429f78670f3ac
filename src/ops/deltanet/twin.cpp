// The CPU backend. Loops run along channels or value columns, so that they vectorise.
#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "core/parallel.hpp"
#include "ops/deltanet/op.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

extern template Plan run(const Fp8Quantize&, const Launch&);

namespace deltanet {
namespace {

using Head = std::array<float, kSize>;

// Values [first, first + count) of a row, or zeros if it is null.
void widen_into(float* target, const void* row, DType dtype, std::int64_t first, int count) {
  const auto from = [&]<class T>(const T* values) {
    for (int i = 0; i < count; ++i) target[i] = widen(values[first + i]);
  };
  if (row == nullptr) {
    std::fill_n(target, count, 0.0F);
  } else if (dtype == DType::f32) {
    from(static_cast<const float*>(row));
  } else if (dtype == DType::bf16) {
    from(static_cast<const Bf16*>(row));
  } else {
    from(static_cast<const F16*>(row));
  }
}

// Of a row that is not live.
float filler(Kind kind) { return kind == Kind::padding ? 0.0F : float_from_bits(kNanF32); }

// term(i) * factors[i], summed over a head, for `Width` lanes at once.
template <std::size_t Width, class Term>
std::array<float, Width> head_sum(const Term& term, const float* factors) {
  std::array<std::array<float, Width>, kChains> sums;
  for (int chain = 0; chain < kChains; ++chain) {
    const int first = chain * kChainTerms;
    for (std::size_t lane = 0; lane < Width; ++lane) {
      float sum = term(first)[lane] * factors[first];
#pragma GCC unroll 8
      for (int i = 1; i < kChainTerms; ++i) sum = std::fma(term(first + i)[lane], factors[first + i], sum);
      sums[chain][lane] = sum;
    }
  }
  for (int half = kChains / 2; half > 0; half /= 2) {
    for (int chain = 0; chain < half; ++chain) {
      for (std::size_t lane = 0; lane < Width; ++lane) sums[chain][lane] += sums[chain + half][lane];
    }
  }
  return sums[0];
}

float sum_of_products(const float* x, const float* y) {
  return head_sum<1>([x](int i) { return x + i; }, y)[0];
}

float sum_of_squares(const float* head) { return sum_of_products(head, head); }

// Up to a head's worth of channels, from `first` on.
SAMEBITS_CPU_CLONES void convolve(const Inputs& x, const Matrix& weight, const Request& request, int position,
                                  int dilation, int first, int count, float* result) {
  std::array<float, std::size_t{kSize} * kConvTaps> weights;
  widen_into(weights.data(), weight.data, weight.dtype, std::int64_t{first} * kConvTaps, count * kConvTaps);
  std::array<Head, kConvTaps> taps;
  for (int tap = 0; tap < kConvTaps; ++tap) {
    widen_into(taps[tap].data(), x.at(request, position - (kConvTaps - 1 - tap) * dilation), x.rows.dtype,
               first, count);
  }
  for (std::ptrdiff_t i = 0; i < count; ++i) {
    result[i] =
        elementary::silu(tap_sum(&weights[i * kConvTaps], taps[0][i], taps[1][i], taps[2][i], taps[3][i]));
  }
}

void remember(const Inputs& input, const Request& request) {
  for (int position = input.first_kept(request); position < request.end(); ++position) {
    std::memcpy(input.kept(request.slot, position), input.at(request, position),
                input.rows.columns * size_of(input.rows.dtype));
  }
}

void convolve_row(const ConvCall& call, int row) {
  const Request request = call.requests.owner_of(row);
  if (call.accumulate && request.kind == Kind::padding) return;
  const int channels = static_cast<int>(call.out.columns);
  for (int first = 0; first < channels; first += kSize) {
    const int count = std::min(kSize, channels - first);
    Head result;
    result.fill(filler(request.kind));
    if (request.is_live()) {
      convolve(call.x, call.weight, request, request.position_of(row), call.dilation, first, count,
               result.data());
    }
    for (int i = 0; i < count; ++i) {
      if (call.accumulate) result[i] += load_float(call.out.row(row), call.out.dtype, first + i);
      store_float(call.out.row(row), call.out.dtype, first + i, result[i]);
    }
  }
}

SAMEBITS_CPU_CLONES Head normed_head(const NormCall& call, std::int64_t row, int first) {
  Head x;
  Head z;
  Head weight;
  widen_into(x.data(), call.x.row(row), call.x.dtype, first, kSize);
  widen_into(z.data(), call.z.row(row), call.z.dtype, first, kSize);
  widen_into(weight.data(), call.weight.data, call.weight.dtype, 0, kSize);
  const float factor = norm_factor(sum_of_squares(x.data()), call.epsilon);
  for (int i = 0; i < kSize; ++i) {
    x[i] = x[i] * factor * weight[i] * elementary::gated(gate_numerator(call.gate, z[i]), z[i]);
  }
  return x;
}

// Without `requests`, every row is live.
void apply_norm(const NormCall& call, const GatedOutput& output, const Requests* requests) {
  const Tensor normed(output.q ? call.normed_dtype : DType::bf16,
                      {output.q ? call.z.rows : 0, call.z.columns});
  const Matrix normed_rows = output.q ? as_matrix(normed) : Matrix{};
  parallel_for(
      call.z.rows, rows_per_piece(call.z.columns), [&](std::int64_t first_row, std::int64_t end_row) {
        for (std::int64_t row = first_row; row < end_row; ++row) {
          const Kind kind = requests == nullptr ? Kind::live : requests->owner_of(static_cast<int>(row)).kind;
          for (int first = 0; first < call.z.columns; first += kSize) {
            Head result;
            result.fill(filler(kind));
            if (kind == Kind::live) result = normed_head(call, row, first);
            for (const Matrix& target : {call.out, normed_rows}) {
              if (target.data == nullptr) continue;
              for (int i = 0; i < kSize; ++i)
                store_float(target.row(row), target.dtype, first + i, result[i]);
            }
          }
        }
      });
  if (output.q && output.scale) run(Fp8Quantize{normed, *output.q, *output.scale, output.ue8m0});
}

// The delta rule of one request, from stored_before on.
class Recurrence {
 public:
  // Value columns that are taken through the tokens together. Their part of the matrix stays in L1.
  static constexpr int kColumns = 32;

  Recurrence(const NetCall& call, const Request& request)
      : call_(call),
        request_(request),
        heads_(DType::f32, {call.value_of(call.value_heads()), tokens(), kSize}),
        undecayed_(DType::f32, {by_channel() ? call.key_heads : 0, tokens(), 2 * kSize}),
        gates_(call.value_heads() * tokens()),
        overlaps_(call.value_of(0) * tokens()) {}

  void run() {
    const std::int64_t heads = heads_.view().shape[0];
    parallel_for(heads, rows_per_piece(tokens() * kSize), [this](std::int64_t first, std::int64_t end) {
      for (int head = static_cast<int>(first); head < end; ++head) prepare(head);
    });
    parallel_for(by_channel() ? call_.key_heads : 0, 1, [this](std::int64_t first, std::int64_t end) {
      for (int head = static_cast<int>(first); head < end; ++head) decay_channels(head);
    });
    parallel_for(call_.value_of(0), rows_per_piece(tokens() * kSize),
                 [this](std::int64_t first, std::int64_t end) {
                   for (int head = static_cast<int>(first); head < end; ++head) prepare_overlaps(head);
                 });
    constexpr int kParts = kSize / kColumns;
    parallel_for(std::int64_t{call_.value_heads()} * kParts, kParts,
                 [this](std::int64_t first, std::int64_t end) {
                   for (int part = static_cast<int>(first); part < end; ++part)
                     recur(part / kParts, part % kParts * kColumns);
                 });
  }

 private:
  using Row = std::array<float, kColumns>;
  using Four = std::array<float, kQuad>;

  struct Gates {
    float beta;
    float scale;  // The product of the quad's decays so far.
  };

  [[nodiscard]] std::int64_t tokens() const { return request_.end() - request_.stored_before; }
  [[nodiscard]] std::int64_t index(int head, int position) const {
    return head * tokens() + position - request_.stored_before;
  }
  [[nodiscard]] float* head_at(int head, int position) const {
    return heads_.as<float>() + index(head, position) * kSize;
  }

  [[nodiscard]] bool by_channel() const { return call_.by_channel(); }
  // The key under which a token's change is stored. With decays by channel, their products follow it.
  [[nodiscard]] float* stored_key(int key_head, int position) const {
    return by_channel() ? undecayed_.as<float>() + index(key_head, position) * 2 * kSize
                        : head_at(call_.key_heads + key_head, position);
  }

  // Moves the quad's decay so far into the token's query and key.
  SAMEBITS_CPU_CLONES void decay_channels(int head) {
    const float rate = elementary::exp(load_float(call_.a_log.data, call_.a_log.dtype, head));
    Head dt_bias;
    widen_into(dt_bias.data(), call_.dt_bias.data, call_.dt_bias.dtype, std::int64_t{head} * kSize, kSize);
    Head scale;
    for (int position = request_.stored_before; position < request_.end(); ++position) {
      if (position % kQuad == 0) scale.fill(1);
      Head a;
      widen_into(a.data(), call_.a.at(request_, position), call_.a.rows.dtype, std::int64_t{head} * kSize,
                 kSize);
      float* query = head_at(head, position);
      float* key = head_at(call_.key_of(head), position);
      float* stored = stored_key(head, position);
      for (int i = 0; i < kSize; ++i) {
        scale[i] *= channel_decay(a[i], rate, dt_bias[i], call_.least_log_decay);
        stored[i] = key[i] / scale[i];
        stored[kSize + i] = scale[i];
        query[i] *= scale[i];
        key[i] *= scale[i];
      }
    }
  }

  // For a head of qkv.
  void prepare(int head) {
    const int value_head = head - call_.value_of(0);
    for (int position = request_.stored_before; position < request_.end(); ++position) {
      float* values = head_at(head, position);
      convolve(call_.qkv, call_.conv_weight, request_, position, 1, head * kSize, kSize, values);
      if (value_head >= 0) continue;
      const float factor =
          length_factor(sum_of_squares(values), head < call_.key_heads ? kQueryLength : kKeyLength);
      for (int i = 0; i < kSize; ++i) values[i] *= factor;
    }
    if (value_head >= 0) prepare_gates(value_head);
  }

  void prepare_gates(int head) {
    const float a_log = load_float(call_.a_log.data, call_.a_log.dtype, head);
    const float dt_bias = load_float(call_.dt_bias.data, call_.dt_bias.dtype, head);
    float scale = 1;
    for (int position = request_.stored_before; position < request_.end(); ++position) {
      const auto raw = [&](const Inputs& input) {
        float value = 0;
        widen_into(&value, input.at(request_, position), input.rows.dtype, head, 1);
        return value;
      };
      if (!by_channel()) scale *= decay(raw(call_.a), a_log, dt_bias);
      gates_[index(head, position)] = {elementary::sigmoid(raw(call_.b)), scale};
      if (ends_quad(position)) scale = 1;
    }
  }

  // For a head of queries or keys.
  SAMEBITS_CPU_CLONES void prepare_overlaps(int head) {
    for (int position = request_.stored_before; position < request_.end(); ++position) {
      for (int earlier = position / kQuad * kQuad; earlier <= position; ++earlier) {
        overlaps_[index(head, position)][earlier % kQuad] =
            sum_of_products(head_at(head, position), stored_key(head % call_.key_heads, earlier));
      }
    }
  }

  SAMEBITS_CPU_CLONES void recur(int head, int first_column) const {
    std::array<Row, kSize> matrix{};
    const auto with_stored = [&](const auto& visit) {
      for (int column = 0; column < kColumns; ++column) {
        float* stored = call_.stored_column(request_.slot, head, first_column + column);
        for (int row = 0; row < kSize; ++row) visit(matrix[row][column], stored[stored_place(row)]);
      }
    };
    const auto matrix_row = [&](int row) { return matrix[row].data(); };
    if (request_.stored_before > 0) with_stored([](float& own, float stored) { own = stored; });

    std::array<Four, kColumns> changes{};
    for (int position = request_.stored_before; position < request_.end(); ++position) {
      const int token = position % kQuad;
      // With the matrix as it would be after the quad's first `count` tokens.
      const auto sums_with = [&](int vectors, int count) {
        Row sums = head_sum<kColumns>(matrix_row, head_at(vectors, position));
        const Four& overlaps = overlaps_[index(vectors, position)];
        for (int i = 0; i < kColumns; ++i)
          sums[i] = caught_up(sums[i], overlaps.data(), changes[i].data(), count);
        return sums;
      };
      const auto [beta, scale] = gates_[index(head, position)];
      const float* value = head_at(call_.value_of(head), position) + first_column;
      const float gain = beta / scale;
      const Row known = sums_with(call_.key_of(head), token);
      for (int i = 0; i < kColumns; ++i) changes[i][token] = std::fma(-beta, known[i], gain * value[i]);
      if (position >= request_.first) {
        const Row read = sums_with(call_.query_of(head), token + 1);
        float* mixed = call_.mixed_head(request_.row_of(position), head) + first_column;
        for (int i = 0; i < kColumns; ++i) mixed[i] = read[i] * scale;
      }
      if (!ends_quad(position)) continue;
      for (int j = 0; j < kQuad; ++j) {
        Row change;
        for (int i = 0; i < kColumns; ++i) change[i] = changes[i][j];
        // A product with 1 changes nothing.
        add_change(matrix, stored_key(call_.query_of(head), position - token + j), change,
                   ends_quad(j) ? scale : 1.0F);
      }
      for (int row = 0; row < kSize && by_channel(); ++row) {
        for (float& element : matrix[row]) element *= stored_key(head, position)[kSize + row];
      }
      if (position + 1 == request_.stored_after) {
        with_stored([](float own, float& stored) { stored = narrow<float>(own); });
      }
    }
  }

  static void add_change(std::array<Row, kSize>& matrix, const float* key, const Row& change, float scale) {
    for (int row = 0; row < kSize; ++row) {
      const float weight = key[row];
      for (int i = 0; i < kColumns; ++i) matrix[row][i] = std::fma(weight, change[i], matrix[row][i]) * scale;
    }
  }

  const NetCall& call_;
  Request request_;
  Tensor heads_;                // [heads of qkv, tokens, 128], convolved and normalised.
  Tensor undecayed_;            // See stored_key().
  std::vector<Gates> gates_;    // [value heads, tokens]
  std::vector<Four> overlaps_;  // [heads of queries and keys, tokens], with the quad's keys so far.
};

}  // namespace

void conv_twin(const CausalConv& op) {
  const ConvCall call(op);
  parallel_for(call.out.rows, rows_per_piece(call.out.columns), [&](std::int64_t first, std::int64_t end) {
    for (int row = static_cast<int>(first); row < end; ++row) convolve_row(call, row);
  });
  for (int index = 0; index < call.requests.count; ++index) {
    if (const Request request = call.requests.at(index); request.is_live()) remember(call.x, request);
  }
}

void norm_twin(const GatedNorm& op) { apply_norm(NormCall(op), op.output, nullptr); }

void net_twin(const GatedDeltaNet& op, float least_log_decay) {
  const Tensor mixed(DType::f32, {NetCall::mixed_count(op)});
  NetCall call(op, mixed.as<float>());
  call.least_log_decay = least_log_decay;
  for (int index = 0; index < call.requests.count; ++index) {
    const Request request = call.requests.at(index);
    if (!request.is_live()) continue;
    Recurrence(call, request).run();
    for (const Inputs& input : {call.qkv, call.a, call.b}) remember(input, request);
  }
  apply_norm(call.norm, op.output, &call.requests);
}

}  // namespace deltanet
}  // namespace samebits
