#include "families/attention/fp8_cache.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "families/narrowing.hpp"
#include "reference/cache_formats.hpp"
#include "samebits/attention.hpp"

namespace samebits::contract {
namespace {

bool is_cache(std::string_view name) { return name == "k_cache" || name == "v_cache"; }

Fill quantized(const Operand& plain) {
  return [plain](const TensorView& cache, const Draw& draw) {
    const Tensor values(plain.dtype, plain.shape);
    plain.fill(values, draw);
    const Tensor slots(DType::i32, {plain.shape[0] * plain.shape[1]});
    std::iota(slots.as<std::int32_t>(), slots.as<std::int32_t>() + slots.view().elements(), 0);
    const TensorView rows = values.view().reshape({slots.view().elements(), plain.shape[2], plain.shape[3]});
    run(CacheWrite{rows, rows, slots, cache, Tensor(cache.dtype, cache.shape)});
  };
}

Case on_fp8_cache(const Case& plain) {
  Case result = plain;
  result.name += "_fp8_cache";
  const Operand cache = *std::ranges::find(plain.operands, "k_cache", &Operand::name);
  for (Operand& operand : result.operands) {
    if (!is_cache(operand.name)) continue;
    operand.fill = quantized(operand);
    operand.dtype = DType::u8;
    operand.shape[3] += kFp8HeadTailBytes;
  }
  if (!plain.reference) return result;

  result.reference = [reference = plain.reference, cache](Views views) {
    std::vector<Tensor> widened;
    for (auto& [name, view] : views.entries) {
      if (!is_cache(name)) continue;
      const std::vector<double> values = values_in_heads(view);
      view = widened.emplace_back(from_values(cache.dtype, cache.shape, {values.begin(), values.end()}));
    }
    std::vector<Expectation> all = reference(views);
    for (Expectation& expected : all) {
      if (!is_cache(expected.operand)) continue;
      expected.read = values_in_heads;
      expected.bound = bound_after_narrowing(expected, cache.dtype);
      for (std::size_t first = 0; first < expected.exact.size(); first += cache.shape[3])
        allow_for_fp8(expected, first, cache.shape[3]);
    }
    return all;
  };
  return result;
}

}  // namespace

std::vector<double> values_in_heads(const TensorView& cache) {
  if (cache.dtype != DType::u8) return values_of(cache);
  const Tensor bytes = Tensor::copy_of(cache, Device::cpu());
  std::vector<double> values;
  for (std::int64_t first = 0; first < cache.elements(); first += cache.shape[3]) {
    const std::vector<double> head =
        reference::fp8_head({bytes.as<std::uint8_t>() + first, static_cast<std::size_t>(cache.shape[3])});
    values.insert(values.end(), head.begin(), head.end());
  }
  return values;
}

double largest_of_group(Expectation& expected, std::size_t first, std::size_t count) {
  const std::span exact = std::span(expected.exact).subspan(first, count);
  if (!std::ranges::all_of(exact, [](double value) { return std::isfinite(value); }))
    std::ranges::fill(exact, kNan);
  double largest = 0;
  for (std::size_t i = 0; i < count; ++i)
    largest = std::max(largest, std::abs(exact[i]) + expected.bound[first + i]);
  return largest;
}

// Half a unit of e4m3, which is at least 2^-10 of the scale. That is under twice its least.
void allow_for_fp8(Expectation& expected, std::size_t first, std::size_t count) {
  const double scale = 2 * std::max(largest_of_group(expected, first, count) / 448, 1e-4);
  for (std::size_t i = first; i < first + count; ++i)
    expected.bound[i] += std::max((std::abs(expected.exact[i]) + expected.bound[i]) / 16, scale * 0x1p-10);
}

void add_fp8_cache_cases(Spec& spec, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    Case quantized_case =
        on_fp8_cache(spec.cases.at(std::ranges::find(spec.cases, name, &Case::name) - spec.cases.begin()));
    spec.cases.push_back(std::move(quantized_case));
  }
}

}  // namespace samebits::contract
