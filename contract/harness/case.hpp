// A case is one shape of an op: its tensors, how they are filled, and how they make a call.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "harness/call.hpp"
#include "harness/tensors.hpp"

namespace samebits::contract {

// Consecutive rows of a case's batch.
struct Window {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// One set of inputs. A graph is captured on draw 0 and replayed on draw 1.
struct Draw {
  int number = 0;
  std::uint64_t seed = 0;  // Different for each case, operand and draw.
};

// Fills a packed CPU tensor.
using Fill = std::function<void(const TensorView&, const Draw&)>;
Fill bell(float deviation = 1.0F, float mean = 0.0F);
Fill integers(std::function<std::int32_t(std::int64_t index, const Draw&)> value);

// Makes an i32 array that describes the batch, such as row offsets, for a call on some of its rows.
using Describe = std::function<std::vector<std::int32_t>(int draw, Window)>;

struct Operand {
  std::string name;
  DType dtype = DType::f32;
  Dims shape;
  Fill fill;
  Describe describe;
  bool written = false;
  std::optional<int> batch_axis;
  std::int64_t rows_per_index = 1;
  std::int64_t gap = 0;
  std::int64_t offset = 0;

  // Says that each index of `axis` belongs to `rows` rows of the batch.
  [[nodiscard]] Operand by_row(int axis = 0, std::int64_t rows = 1) const;
  // Leaves `elements` unused after each index of axis 0, and starts `shift` elements past an aligned address.
  [[nodiscard]] Operand spaced(std::int64_t elements, std::int64_t shift = 0) const;
  // Overwrites elements, by flat index, after the fill.
  [[nodiscard]] Operand with(std::vector<std::pair<std::int64_t, float>> values) const;

  [[nodiscard]] bool has_values() const { return fill || describe; }
};

Operand input(std::string name, DType dtype, const Dims& shape, Fill fill = bell());
// It starts poisoned.
Operand output(std::string name, DType dtype, const Dims& shape);
// Read and written.
Operand state(std::string name, DType dtype, const Dims& shape, Fill fill = bell());
// The op gets a view of as many entries as `describe` returns, at most `capacity`.
Operand description(std::string name, std::int64_t capacity, Describe describe);

// A case's tensors by name, in the order of its operands.
struct Views {
  std::vector<std::pair<std::string_view, TensorView>> entries;

  [[nodiscard]] std::optional<TensorView> find(std::string_view name) const;
  TensorView operator[](std::string_view name) const;
};

// What float64 gives for a written operand, and how far the twin may be from it before its last rounding.
// Where `exact` is NaN or infinite, the twin must give the same.
struct Expectation {
  std::string operand;
  std::vector<double> exact;
  std::vector<double> bound;       // Empty: zero.
  std::vector<double> in_16_bits;  // If given, what a sum kept in f16 gives. It must miss the bound widely.
  std::function<std::vector<double>(const TensorView&)> read;  // If its bytes stand for other values.
};

// Indices [first, first + count) of axis 0 or 1 of an operand.
struct Crop {
  std::string operand;
  int axis;
  std::int64_t first;
  std::int64_t count;
};
// The crops that make a smaller call, whose result is a part of the whole.
using Sample = std::vector<Crop>;

struct Case {
  std::string name;
  std::vector<Operand> operands;
  std::function<Call(const Views&)> bind;
  std::function<std::vector<Expectation>(const Views&)> reference;  // Gets the inputs, packed on the CPU.
  std::vector<Sample> samples;  // If there are any, the twin computes only these.
  bool small = false;           // Quick even under compute-sanitizer.

  // Zero if no operand has a batch axis.
  [[nodiscard]] std::int64_t rows() const;
  // A window starts on a multiple of this.
  [[nodiscard]] std::int64_t row_step() const;
  [[nodiscard]] Window whole() const { return {0, rows()}; }
  [[nodiscard]] Sample sample_of(Window window) const;
  // The views for a call on `window`, from those of the whole case.
  [[nodiscard]] Views narrowed(Views views, int draw, Window window) const;
};

TensorView cropped(TensorView view, std::string_view operand, const Sample& sample);

}  // namespace samebits::contract
