// The C++ interface. Layouts, refusals and text are tested from Python.
#include "samebits/model.hpp"

#include <gtest/gtest.h>

#include "checkpoint/safetensors.hpp"
#include "support/tensors.hpp"

namespace samebits::testing {
namespace {

std::vector<Token> input_ids(const std::filesystem::path& folder) {
  const SafetensorsFile file(folder / "expected.safetensors");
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
  model.logits(tokens, keep, {.chunk = chunk});
  return logits;
}

TEST(Model, LogitsAreCloseToTransformers) {
  for (const auto& folder : {data_path("models/llama"), data_path("models/qwen3")}) {
    const SafetensorsFile expected(folder / "expected.safetensors");
    const Tensor logits = all_logits(Model(folder), input_ids(folder), 50);
    EXPECT_LT(relative_error(values_of(logits), values_of(expected.at("logits"))), 0.03) << folder;
  }
}

TEST(Model, RefusesCountsBelowOne) {
  const Model model(data_path("models/llama"));
  const std::vector<Token> tokens{1, 2};
  EXPECT_TRUE(refuses([&] { model.logits(tokens, {}, {.chunk = 0}); }, "chunk"));
  EXPECT_TRUE(refuses([&] { return model.generate(tokens, {.max_tokens = 0}); }, "max_tokens"));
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
      const Generation on_cpu = cpu.generate(tokens, {.max_tokens = 8});
      const Generation on_gpu = gpu.generate(tokens, {.max_tokens = 8});
      EXPECT_EQ(on_gpu.tokens, on_cpu.tokens);
      EXPECT_EQ(on_gpu.report.logits_sha256, on_cpu.report.logits_sha256);
    }
  }
}

}  // namespace
}  // namespace samebits::testing
