#include <fmt/core.h>

#include <functional>

#include "ops/gemm/exl3/layer.hpp"
#include "reference/exl3.hpp"

namespace samebits::testing {
namespace {

using Check = std::function<void(const TensorView& trellis, Exl3Codebook, const TensorView& q)>;

// The recorded matrices have only 32 or 48 rows. Tiles are independent, so repeating both sides is as good.
Tensor repeated(const TensorView& view, std::int64_t times) {
  Dims shape = view.shape;
  shape[0] *= times;
  Tensor whole(view.dtype, shape);
  for (std::int64_t i = 0; i < times; ++i)
    copy(view, whole.view().slice(0, i * view.shape[0], view.shape[0]));
  return whole;
}

void for_each_recording(const Check& check) {
  const auto check_one = [&](const TensorFile& file, const std::string& width, const auto& codebook) {
    const std::string name = fmt::format("b{}.{}.q", width, codebook.first);
    SCOPED_TRACE(name);
    check(repeated(file.at("b" + width + ".trellis"), 8), codebook.second, repeated(file.at(name), 8));
  };
  const TensorFile whole(data_path("exl3/reconstruct.safetensors"));
  for (int bits = 1; bits <= 8; ++bits) {
    for (const auto& codebook : kExl3Codebooks) check_one(whole, std::to_string(bits), codebook);
  }
  const TensorFile half(data_path("exl3/halfbit.safetensors"));
  for (const char* width : {"1_5", "2_5", "3_5"}) check_one(half, width, kExl3Codebooks.back());
}

// At 8 bits, each 16-bit half of a record is the state of one odd weight, so 512 tiles hold every state.
void for_each_codebook(const Check& check) {
  const Tensor trellis(DType::i16, {16, 32, 128});
  for (int state = 0; state < 1 << 16; ++state) {
    trellis.as<std::uint16_t>()[state] = static_cast<std::uint16_t>(state);
  }
  for (const auto& [name, codebook] : kExl3Codebooks) {
    SCOPED_TRACE(name);
    const std::vector<double> q = reference::exl3_decode(trellis, codebook);
    check(trellis, codebook, from_values(DType::f16, {256, 512}, {q.begin(), q.end()}));
  }
}

Check decodes_on(Device device) {
  return [device](const TensorView& host_trellis, Exl3Codebook codebook, const TensorView& q) {
    const Tensor trellis = Tensor::copy_of(host_trellis, device);
    const Tensor out(DType::f16, q.shape, device);
    const Exl3Decode op{.trellis = trellis, .codebook = codebook, .out = out};
    EXPECT_FALSE(variants(op).empty());
    for (const std::string_view variant : variants(op)) {
      fill_bytes(out, 0xFF);
      run_now(op, {.variant = variant});
      EXPECT_TRUE(same_bits(out, q)) << variant;
    }
  };
}

void expect_views_decode(Device device) {
  const Exl3Layer layer = Exl3Layer::random(128, 384, 2.5, Exl3Codebook::mul1);
  const Tensor whole(DType::f16, {128, 384});
  run(Exl3Decode{.trellis = layer.trellis, .codebook = layer.codebook, .out = whole});
  const Tensor expected = poisoned(DType::f16, {128, 131});
  copy(whole.view().slice(1, 128, 128), expected.view().slice(1, 1, 128));

  const Tensor trellis = Tensor::copy_of(layer.trellis, device);
  const Tensor out = poisoned(DType::f16, {128, 131}, device);
  run_now(Exl3Decode{.trellis = trellis.view().slice(1, 8, 8),
                     .codebook = layer.codebook,
                     .out = out.view().slice(1, 1, 128)});
  EXPECT_TRUE(same_bits(out, expected));
}

TEST(Exl3Reference, HasTheRecordedCodebooks) {
  const TensorFile file(data_path("exl3/codebooks.safetensors"));
  for (const auto& [name, codebook] : kExl3Codebooks) {
    std::vector<double> values(1 << 16);
    for (std::uint32_t state = 0; state < values.size(); ++state) {
      values[state] = reference::exl3_value(codebook, state);
    }
    EXPECT_TRUE(values == values_of(file.at(name))) << name;
  }
}

TEST(Exl3Reference, GivesTheRecordedMatrices) {
  for_each_recording([](const TensorView& trellis, Exl3Codebook codebook, const TensorView& q) {
    EXPECT_TRUE(reference::exl3_decode(trellis.slice(0, 0, 3), codebook) == values_of(q.slice(0, 0, 48)));
  });
}

TEST(Exl3Decode, GivesTheRecordedMatrices) { for_each_recording(decodes_on(Device::cpu())); }
TEST(Exl3Decode, GivesEveryStateItsValue) { for_each_codebook(decodes_on(Device::cpu())); }
TEST(Exl3Decode, TakesColumnRanges) { expect_views_decode(Device::cpu()); }

TEST(Exl3DecodeGpu, GivesTheRecordedMatrices) {
  SKIP_WITHOUT_GPU();
  for_each_recording(decodes_on(Device::cuda()));
}

TEST(Exl3DecodeGpu, GivesEveryStateItsValue) {
  SKIP_WITHOUT_GPU();
  for_each_codebook(decodes_on(Device::cuda()));
}

TEST(Exl3DecodeGpu, TakesColumnRanges) {
  SKIP_WITHOUT_GPU();
  expect_views_decode(Device::cuda());
}

}  // namespace
}  // namespace samebits::testing
