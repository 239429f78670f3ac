#include "formats/formats.hpp"

#include <algorithm>
#include <utility>

#include "core/check.hpp"
#include "formats/exl3.hpp"
#include "formats/fp8.hpp"
#include "formats/mxfp4.hpp"

namespace samebits {

ExpertSpec expert_spec(const std::string& module, const ExpertSizes& sizes, std::int64_t expert,
                       const ProjectionNames& projections) {
  const auto name = [&](std::size_t projection) {
    return fmt::format("{}.{}.{}", module, expert, projections.at(projection));
  };
  return {{{name(0), sizes.intermediate, sizes.hidden},
           {name(1), sizes.intermediate, sizes.hidden},
           {name(2), sizes.hidden, sizes.intermediate}}};
}

Formats::Formats(const Scheme& scheme, DType embeddings, bool quantizes)
    : dense_(std::make_unique<DenseFormat>(embeddings == DType::f32 ? DType::bf16 : embeddings,
                                           embeddings == DType::f32, scheme.exl3 ? Exl3Format::kBlock : 1)),
      of_dense_(dense_.get()) {
  quantized_.push_back(std::make_unique<Exl3Format>(scheme.exl3));
  if (scheme.mxfp4) quantized_.push_back(std::make_unique<Mxfp4Format>(dense_->dtype()));
  // Beside EXL3 alone, an e4m3 matrix would be left over from a scheme that was not read.
  if (scheme.exl3 && !scheme.fp8_beside_exl3 && !quantizes) return;
  auto fp8 = std::make_unique<Fp8Format>(*dense_, embeddings == DType::f32, scheme.ue8m0);
  most_updates_ = fp8.get();
  if (quantizes) of_dense_ = fp8.get();
  quantized_.push_back(std::move(fp8));
}

DType Formats::dtype_of_embeddings(const CheckpointReader& checkpoint, const std::string& module) {
  if (checkpoint.holds(module + ".trellis")) {
    refuse(
        "tensor {}.trellis is a quantized embedding table, which is not supported: convert with --embed_bits "
        "16",
        module);
  }
  const DType dtype = checkpoint.peek(module + ".weight").dtype();
  if (std::ranges::count(kFloatTypes, dtype) == 0)
    refuse("tensor {}.weight is {}, but must be f32 or bf16 or f16", module, to_string(dtype));
  return dtype;
}

const Format& Formats::format_of(const CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  for (const auto& format : quantized_) {
    if (format->holds(checkpoint, spec)) return *format;
  }
  return *dense_;
}

bool Formats::holds(const CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  return &format_of(checkpoint, spec) != dense_.get() || checkpoint.holds(spec.weight_name());
}

StoredMatrix Formats::read(CheckpointReader& checkpoint, const MatrixSpec& spec) const {
  return format_of(checkpoint, spec).read(checkpoint, spec);
}

Tensor Formats::read_widened(Update& update, const std::string& name, const Dims& shape) const {
  const StoredMatrix matrix = most_updates_->read_update(update, name, shape);
  return matrix.format->widened(matrix);
}

const Format& Formats::placed(const StoredMatrix& matrix) const {
  return matrix.format == dense_.get() ? *of_dense_ : *matrix.format;
}

StoredExperts Formats::read_experts(CheckpointReader& checkpoint, const std::string& module,
                                    const ExpertSizes& sizes, std::int64_t first, std::int64_t count,
                                    const ProjectionNames& projections) const {
  StoredExperts stored{.module = module};
  const auto require_shared_format = [&](const StoredMatrix& matrix, const StoredMatrix& earlier) {
    if (&placed(matrix) != &placed(earlier)) {
      refuse("{} is {}, but the experts before it are {}: a layer's experts must share a format",
             matrix.spec.module, matrix.format->name(), earlier.format->name());
    }
    if (matrix.codebook != earlier.codebook)
      refuse("{} has another codebook than the experts before it", matrix.spec.module);
  };

  const MatrixSpec gate_up{module + ".gate_up_proj", 2 * sizes.intermediate, sizes.hidden, false,
                           sizes.experts};
  const MatrixSpec down{module + ".down_proj", sizes.hidden, sizes.intermediate, false, sizes.experts};
  if (checkpoint.holds(gate_up.module) || checkpoint.holds(down.module)) {
    const std::array fused{read(checkpoint, gate_up), read(checkpoint, down)};
    for (std::int64_t expert = first; expert < first + count; ++expert) {
      const auto [gate, up] = halves_of(matrix_at(fused[0], expert), gate_up.module);
      StoredExpert& own = stored.pieces.emplace_back(StoredExpert{gate, up, matrix_at(fused[1], expert)});
      const ExpertSpec names = expert_spec(module, sizes, expert, projections);
      for (std::size_t i = 0; i < own.size(); ++i) own[i].spec = names[i];
    }
    require_shared_format(fused[1], fused[0]);
    return stored;
  }

  for (std::int64_t expert = first; expert < first + count; ++expert) {
    const ExpertSpec spec = expert_spec(module, sizes, expert, projections);
    std::vector<StoredExpert> pieces = format_of(checkpoint, spec[0]).read_pieces(checkpoint, spec);
    if (pieces.empty())
      pieces.push_back({read(checkpoint, spec[0]), read(checkpoint, spec[1]), read(checkpoint, spec[2])});
    if (expert == first) stored.pieces_per_expert = static_cast<int>(pieces.size());
    if (std::ssize(pieces) != stored.pieces_per_expert) {
      refuse("{0}.{1} and {0}.{2} must be stored in as many pieces, not {3} and {4}", module, expert, first,
             pieces.size(), stored.pieces_per_expert);
    }
    for (StoredExpert& piece : pieces) {
      for (const StoredMatrix& matrix : stored.pieces.emplace_back(std::move(piece)))
        require_shared_format(matrix, stored.pieces.front()[0]);
    }
  }
  return stored;
}

}  // namespace samebits
