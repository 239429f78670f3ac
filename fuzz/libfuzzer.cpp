// libFuzzer's way in. SAMEBITS_FUZZ_TARGET names the target.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <string>

#include "core/parallel.hpp"
#include "targets.hpp"

// On one thread, so that an input always covers the same code.
void samebits::parallel_for(std::int64_t count, std::int64_t /*grain*/,
                            const std::function<void(std::int64_t first, std::int64_t end)>& body) {
  if (count > 0) body(0, count);
}

namespace samebits::fuzz {
namespace {

const Target& chosen_target() {
  const char* name = std::getenv("SAMEBITS_FUZZ_TARGET");
  const auto* target = std::ranges::find(kTargets, name == nullptr ? "" : name, &Target::name);
  if (target == kTargets.end()) throw std::invalid_argument("SAMEBITS_FUZZ_TARGET names no target");
  return *target;
}

// Changes of bytes rarely leave JSON valid. This puts an extreme value in the place of a number.
std::string with_extreme_value(std::string text, unsigned seed) {
  constexpr std::array kValues{"0",
                               "1",
                               "3",
                               "-1",
                               "0.5",
                               "1e-300",
                               "1e300",
                               "16777216",
                               "2147483648",
                               "4611686018427387904",
                               "18446744073709551615",
                               "null",
                               "true",
                               "[]",
                               "{}",
                               "[0,1]",
                               R"("\n")"};
  std::minstd_rand engine(seed);
  const std::size_t before = text.find_first_of(":[,=", engine() % (text.size() + 1));
  const std::size_t first = text.find_first_of("0123456789", before);
  if (first == std::string::npos) return text;
  const std::size_t end = text.find_first_not_of("0123456789.e-", first);
  return text.replace(first, end - first, kValues.at(engine() % kValues.size()));
}

}  // namespace
}  // namespace samebits::fuzz

// NOLINTBEGIN(readability-identifier-naming)
extern "C" std::size_t LLVMFuzzerMutate(char* data, std::size_t size, std::size_t capacity);

extern "C" std::size_t LLVMFuzzerCustomMutator(char* data, std::size_t size, std::size_t capacity,
                                               unsigned seed) {
  if (seed % 2 == 0) return LLVMFuzzerMutate(data, size, capacity);
  return samebits::fuzz::with_extreme_value({data, size}, seed).copy(data, capacity);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const samebits::fuzz::Target& target = samebits::fuzz::chosen_target();
  samebits::fuzz::accepts(target, {reinterpret_cast<const char*>(data), size});
  return 0;
}
// NOLINTEND(readability-identifier-naming)
