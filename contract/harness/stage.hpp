#pragma once

#include <string>
#include <vector>

#include "harness/layout.hpp"
#include "harness/session.hpp"
#include "harness/truth.hpp"

namespace samebits::contract {

struct Finding {
  bool is_wrong_result;  // Otherwise memory was misused.
  std::string text;
};

// A case on a device: the tensors that trials work on, and beside them what each should hold before and
// after.
class Stage {
 public:
  // Without `has_twin`, the twin has other bits than this device, and its results are not used.
  Stage(const Case& shape, Session& session, bool has_twin = true);

  // Sets every byte, and selects the whole batch. Outside the twin's samples, the result of dispatch's choice
  // is what the other variants are held to.
  void load(const Truth& truth);
  void select(Window window);
  // The call on the selected rows.
  [[nodiscard]] Call call() const { return case_.bind(case_.narrowed(live_, draw_, window_)); }
  [[nodiscard]] const Views& views() const { return live_; }

  // Before a trial: puts back what a correct one writes.
  void reset() const { session_.restore(resets_); }
  // After a trial: compares every byte.
  std::vector<Finding> inspect();
  // After a bad trial: puts back everything.
  void repair() const;
  // The same parts of the written operands as in `like`.
  [[nodiscard]] std::vector<Piece> download(const std::vector<Piece>& like) const;

 private:
  enum class Part : std::uint8_t { result, input, other_rows, guard };
  struct Check {
    Part part;
    std::size_t operand;
    Region region;
  };

  [[nodiscard]] const TensorView& live(std::size_t operand) const { return live_.entries[operand].second; }
  [[nodiscard]] Region region(std::size_t operand, const TensorView& view, const TensorView& wanted) const;
  void adopt_result(std::span<const Piece> overrides);
  void add_guards(std::size_t operand);
  void add_written(std::size_t operand, const Sample& rows);
  [[nodiscard]] Finding describe(const Check& check, const Difference& difference) const;

  const Case& case_;
  Session& session_;
  bool has_twin_;
  Layout layout_;
  Tensor memory_;
  Views live_;
  std::vector<TensorView> before_;  // Packed, by operand. Null data stands for poison.
  std::vector<TensorView> after_;   // Only of the written ones.
  int draw_ = 0;
  Window window_;
  std::vector<Region> resets_;
  std::vector<Check> checks_;
};

}  // namespace samebits::contract
