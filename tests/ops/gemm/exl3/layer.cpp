#include "ops/gemm/exl3/layer.hpp"

#include <random>

#include "reference/exl3.hpp"

namespace samebits::testing {

Exl3Layer Exl3Layer::random(std::int64_t k, std::int64_t n, double bits, Exl3Codebook codebook,
                            float suh_deviation, std::uint64_t seed) {
  Exl3Layer layer{.trellis = Tensor(DType::i16, {k / 16, n / 16, static_cast<std::int64_t>(16 * bits)}),
                  .suh = random_tensor(DType::f16, {k}, 2 * seed + 1, suh_deviation),
                  .svh = random_tensor(DType::f16, {n}, 2 * seed + 2),
                  .codebook = codebook};
  std::mt19937_64 engine(k + n + seed);
  for (std::uint64_t& word :
       std::span(layer.trellis.as<std::uint64_t>(), layer.trellis.view().elements() / 4)) {
    word = engine();
  }
  layer.input_exponent = exl3_input_exponent(layer.suh);
  return layer;
}

Exl3Layer Exl3Layer::stored(const TensorFile& file, const std::string& prefix) {
  const auto read = [&](const std::string& name) {
    return Tensor::copy_of(file.at(prefix + name), Device::cpu());
  };
  const auto scales = [&](const std::string& name) {
    return file.contains(prefix + name) ? exl3_unpack_signs(read(name)) : read(name + "h");
  };
  Exl3Layer layer{.trellis = read(".trellis"), .suh = scales(".su"), .svh = scales(".sv")};
  if (!file.contains(prefix + ".mul1")) {
    layer.codebook = file.contains(prefix + ".mcg") ? Exl3Codebook::mcg : Exl3Codebook::three_inst;
  }
  if (file.contains(prefix + ".bias")) layer.bias = read(".bias");
  layer.input_exponent = exl3_input_exponent(layer.suh);
  return layer;
}

Exl3Layer Exl3Layer::on(Device device) const {
  return {.trellis = Tensor::copy_of(trellis, device),
          .suh = Tensor::copy_of(suh, device),
          .svh = Tensor::copy_of(svh, device),
          .codebook = codebook,
          .input_exponent = input_exponent,
          .bias = bias ? std::optional(Tensor::copy_of(*bias, device)) : std::nullopt};
}

Exl3Linear Exl3Layer::op(const TensorView& x, const TensorView& out) const {
  return {.x = x,
          .trellis = trellis,
          .suh = suh,
          .svh = svh,
          .codebook = codebook,
          .input_exponent = input_exponent,
          .out = out,
          .bias = bias ? std::optional(bias->view()) : std::nullopt};
}

Tensor Exl3Layer::apply(Device device, const TensorView& x, std::int64_t outputs, DType dtype) const {
  Tensor expected = poisoned(dtype, {x.shape[0], outputs});
  run(op(x, expected));
  if (!device.is_cuda()) return expected;
  const Exl3Layer there = on(device);
  const Tensor input = on_gpu(x);
  const Tensor out(dtype, expected.view().shape, device);
  EXPECT_FALSE(variants(there.op(input, out)).empty());
  for (const std::string_view variant : variants(there.op(input, out))) {
    fill_bytes(out, 0xFF);
    run_now(there.op(input, out), {.variant = variant});
    EXPECT_TRUE(same_bits(out, expected))
        << variant << ": x " << to_string(x.dtype) << to_string(x.shape) << ", trellis "
        << to_string(trellis.view().shape) << ", codebook " << static_cast<int>(codebook);
  }
  return expected;
}

std::vector<double> Exl3Layer::exact(const TensorView& x, std::int64_t outputs) const {
  return reference::exl3_linear(values_of(x), x.shape[1], outputs, reference::exl3_decode(trellis, codebook),
                                values_of(suh), values_of(svh),
                                bias ? values_of(*bias) : std::vector<double>{});
}

}  // namespace samebits::testing
