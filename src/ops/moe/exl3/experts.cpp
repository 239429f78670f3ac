// Gathering separate layers into Exl3ExpertViews.
#include <algorithm>
#include <array>
#include <limits>
#include <string>

#include "core/check.hpp"
#include "numerics/formats.hpp"
#include "ops/gemm/exl3/op.hpp"
#include "ops/moe/call.hpp"
#include "ops/moe/exl3/op.hpp"
#include "samebits/exl3_experts.hpp"

namespace samebits {
namespace {

using namespace exl3_moe;

constexpr std::string_view kName = "Exl3Experts";

const Exl3Layer& layer_of(const Exl3Expert& expert, int projection) {
  return *std::array{&expert.gate, &expert.up, &expert.down}.at(projection);
}

exl3::Sizes check_layer(Checker& check, const Exl3Layer& layer) {
  check.require(!layer.trellis.device.is_cuda(), "its tensors must be on the CPU");
  // It is only copied, so it may be at an odd address, where the converter leaves whole files.
  TensorView trellis = layer.trellis;
  trellis.data = trellis.as<std::byte>() - reinterpret_cast<std::uintptr_t>(trellis.data) % 2;
  const exl3::Sizes sizes = exl3::check_trellis(check, trellis, layer.codebook);
  exl3::check_scales(check, "suh", layer.suh, sizes.k);
  exl3::check_scales(check, "svh", layer.svh, sizes.n);
  if (layer.bias) check.tensor("bias", *layer.bias).dtype(kFloatTypes).shape({sizes.n}).packed();
  return sizes;
}

struct Survey {
  std::vector<TableEntry> table;
  std::int64_t hidden = 0;
  std::int64_t intermediate = 0;
  std::int64_t trellis_units = 0;
  bool has_bias = false;
};

Survey survey(std::span<const Exl3Expert> experts, int pieces, int headroom) {
  Survey found;
  for (std::int64_t index = 0; index < std::ssize(experts); ++index) {
    const std::string piece = pieces > 1 ? fmt::format(", piece {}", index % pieces) : "";
    std::int64_t intermediate = 0;
    for (int projection = 0; projection < kProjections; ++projection) {
      const std::string name = fmt::format("{}: expert {}{}, {}", kName, index / pieces, piece,
                                           std::array{"gate", "up", "down"}.at(projection));
      Checker check(name);
      const Exl3Layer& layer = layer_of(experts[index], projection);
      const auto [k, n] = check_layer(check, layer);
      if (found.hidden == 0) found.hidden = k;
      if (projection == kGate) intermediate = n;
      const auto [inputs, outputs] =
          projection == kDown ? std::pair{intermediate, found.hidden} : std::pair{found.hidden, intermediate};
      check.require(k == inputs && n == outputs, "it must map {} inputs to {} outputs, not {} to {}", inputs,
                    outputs, k, n);
      check.require(layer.codebook == experts[0].gate.codebook,
                    "its codebook differs from the first expert's");
      check.require(found.trellis_units <= std::numeric_limits<std::int32_t>::max(),
                    "the trellises before it take over 2 TiB");
      found.table.push_back({static_cast<std::int32_t>(found.trellis_units),
                             static_cast<std::int32_t>(layer.trellis.shape[2] / 8),
                             exl3_input_exponent(layer.suh) - (projection == kDown ? headroom : 0),
                             static_cast<std::int32_t>(intermediate)});
      found.trellis_units += layer.trellis.elements() * 2 / kTrellisUnitBytes;
      found.has_bias |= layer.bias.has_value();
    }
    found.intermediate = std::max(found.intermediate, intermediate);
  }
  return found;
}

Tensor gather_trellises(std::span<const Exl3Expert> experts, const Survey& found, Device device) {
  constexpr std::int64_t kUnit = kTrellisUnitBytes / 2;
  Tensor all(DType::i16, {found.trellis_units * kUnit}, device);
  for (std::size_t i = 0; i < found.table.size(); ++i) {
    const TensorView& trellis =
        layer_of(experts[i / kProjections], static_cast<int>(i % kProjections)).trellis;
    const Dims rows{trellis.shape[0], trellis.shape[1] * trellis.shape[2]};
    copy(trellis.reshape(rows),
         all.view().slice(0, found.table[i].start * kUnit, rows.product()).reshape(rows));
  }
  return all;
}

Tensor gather_scales(std::span<const Exl3Expert> experts, std::int64_t width, bool hidden_side) {
  Tensor all(DType::f16, {std::ssize(experts), kProjections, width});
  fill_bytes(all, 0);
  F16* row = all.as<F16>();
  for (const Exl3Expert& expert : experts) {
    for (int projection = 0; projection < kProjections; ++projection, row += width) {
      const Exl3Layer& layer = layer_of(expert, projection);
      const TensorView& scales = hidden_side == (projection == kDown) ? layer.svh : layer.suh;
      std::copy_n(scales.as<const F16>(), scales.elements(), row);
    }
  }
  return all;
}

Tensor gather_biases(std::span<const Exl3Expert> experts, const Survey& found) {
  const std::int64_t width = 2 * found.intermediate + found.hidden;
  Tensor all(DType::f32, {std::ssize(experts), width});
  std::fill_n(all.as<float>(), all.view().elements(), -0.0F);
  for (std::int64_t index = 0; index < std::ssize(experts); ++index) {
    for (int projection = 0; projection < kProjections; ++projection) {
      const std::optional<TensorView>& bias = layer_of(experts[index], projection).bias;
      if (!bias) continue;
      float* row = all.as<float>() + index * width + projection * found.intermediate;
      for (std::int64_t n = 0; n < bias->elements(); ++n) row[n] = load_float(bias->data, bias->dtype, n);
    }
  }
  return all;
}

}  // namespace

Exl3Experts::Exl3Experts(std::span<const Exl3Expert> experts, Device device, int pieces, int headroom) {
  const Checker check(kName);
  const std::int64_t count = std::ssize(experts);
  check.require(pieces >= 1 && pieces <= moe::kMaxPieces, "an expert must have 1 to {} pieces, not {}",
                moe::kMaxPieces, pieces);
  check.require(count % pieces == 0, "{} pieces do not make whole experts of {}", count, pieces);
  check.require(count >= 1 && count / pieces <= kMaxExperts, "there must be 1 to {} experts, not {}",
                kMaxExperts, count / pieces);
  check.require(headroom >= 0 && headroom <= 8, "headroom must be from 0 to 8, not {}", headroom);
  const Survey found = survey(experts, pieces, headroom);

  const auto keep = [&](const TensorView& host) {
    return tensors_.emplace_back(Tensor::copy_of(host, device)).view();
  };
  views_ = {.trellises = tensors_.emplace_back(gather_trellises(experts, found, device)).view(),
            .table = keep(TensorView::packed(found.table.data(), DType::i32, {count, kProjections, 4})),
            .hidden_scales = keep(gather_scales(experts, found.hidden, true)),
            .intermediate_scales = keep(gather_scales(experts, found.intermediate, false)),
            .codebook = experts[0].gate.codebook,
            .pieces = pieces,
            .max_half_bits = std::ranges::max(found.table, {}, &TableEntry::half_bits).half_bits};
  if (found.has_bias) views_.bias = keep(gather_biases(experts, found));
}

}  // namespace samebits
