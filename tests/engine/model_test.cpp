// The C++ interface. Layouts, refusals and text are tested from Python.
#include "samebits/model.hpp"

#include <gtest/gtest.h>

#include "samebits/engine.hpp"
#include "support/tensor_file.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

std::vector<Token> input_ids(const std::filesystem::path& folder) {
  const TensorFile file(folder / "expected.safetensors");
  const TensorView& ids = file.at("input_ids");
  return {ids.as<Token>(), ids.as<Token>() + ids.elements()};
}

Tensor all_logits(const Model& model, const std::vector<Token>& tokens, std::int64_t chunk) {
  Tensor logits = poisoned(DType::f32, {std::ssize(tokens), model.info().vocabulary});
  std::int64_t row = 0;
  const auto keep = [&](const TensorView& rows) {
    copy(rows, logits.view().slice(0, row, rows.shape[0]));
    row += rows.shape[0];
  };
  Engine(model, {.chunk = chunk})
      .complete({{.prompt = {tokens[0]},
                  .forced = {tokens.begin() + 1, tokens.end()},
                  .max_tokens = std::ssize(tokens),
                  .on_logits = keep}});
  return logits;
}

TEST(Model, LogitsAreCloseToTransformers) {
  for (const auto& folder : {data_path("models/llama"), data_path("models/qwen3")}) {
    const TensorFile expected(folder / "expected.safetensors");
    const Tensor logits = all_logits(Model(folder), input_ids(folder), 50);
    EXPECT_LT(relative_error(values_of(logits), values_of(expected.at("logits"))), 0.03) << folder;
  }
}

TEST(ModelGpu, GivesTheCpusBits) {
  SKIP_WITHOUT_GPU();
  for (const auto& folder : {data_path("models/llama"), data_path("models/qwen3")}) {
    for (const Quant quant : {Quant::as_stored, Quant::fp8}) {
      SCOPED_TRACE(folder.string() + (quant == Quant::fp8 ? " in FP8" : ""));
      const std::vector<Token> tokens = input_ids(folder);
      const Model cpu(folder, {.quant = quant});
      const Model gpu(folder, {.device = Device::cuda(), .quant = quant});
      const Tensor expected = all_logits(cpu, tokens, 160);
      for (const int chunk : {1, 7, 160}) {
        EXPECT_TRUE(same_bits(all_logits(gpu, tokens, chunk), expected)) << "chunk " << chunk;
      }
    }
  }
}

}  // namespace
}  // namespace samebits::testing
