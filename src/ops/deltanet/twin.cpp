// The CPU backend. Loops run along channels or value columns, so that they vectorise.
#include "ops/deltanet/twin.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/parallel.hpp"
#include "samebits/fp8.hpp"

namespace samebits {

extern template Plan run(const Fp8Quantize&, const Launch&);

namespace deltanet {
namespace {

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

}  // namespace

Head head_in(const void* row, DType dtype, int head) {
  Head values;
  widen_into(values.data(), row, dtype, std::int64_t{head} * kSize, kSize);
  return values;
}

Head token_head(const NetCall& call, const Request& request, int position, int head) {
  Head values;
  convolve(call.qkv, call.conv_weight, request, position, 1, head * kSize, kSize, values.data());
  if (head >= call.value_of(0)) return values;
  const float factor =
      length_factor(sum_of_squares(values.data()), head < call.key_heads ? kQueryLength : kKeyLength);
  for (float& value : values) value *= factor;
  return values;
}

TokenGates token_gates(const NetCall& call, const Request& request, int position, int value_head) {
  const auto own = [=](const void* row, const Matrix& kind) {
    return load_float(row, kind.dtype, value_head);
  };
  return {call.by_channel() ? 1.0F
                            : decay(own(call.a.at(request, position), call.a.rows),
                                    own(call.a_log.data, call.a_log), own(call.dt_bias.data, call.dt_bias)),
          elementary::sigmoid(own(call.b.at(request, position), call.b.rows))};
}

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

void net_twin(const GatedDeltaNet& op, int numerics, float least_log_decay) {
  const Tensor mixed(DType::f32, {NetCall::mixed_count(op)});
  NetCall call(op, mixed.as<float>(), numerics);
  call.least_log_decay = least_log_decay;
  for (int index = 0; index < call.requests.count; ++index) {
    const Request request = call.requests.at(index);
    if (!request.is_live()) continue;
    (call.in_quads() ? recur_in_quads : recur_in_chunks)(call, request);
    for (const Inputs& input : {call.qkv, call.a, call.b}) remember(input, request);
  }
  apply_norm(call.norm, op.output, &call.requests);
}

}  // namespace deltanet
}  // namespace samebits
