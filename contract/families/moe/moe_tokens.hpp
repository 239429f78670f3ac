// What the cases of all mixture-of-experts ops share: everything but the experts' weights.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/has_cuda.hpp"
#include "harness/case.hpp"
#include "harness/session.hpp"
#include "samebits/moe.hpp"

namespace samebits::contract {

enum class Routes : std::uint8_t {
  uniform,  // Distinct experts for each token.
  skewed,   // Half of all routes go to one expert.
  awkward,  // With ids of -1 and E, repeats, and a token that has no route.
};

struct MoeShape {
  std::int64_t tokens, hidden, intermediate, experts, top;
  DType x = DType::bf16;
  DType out = DType::f32;
  Routes routes = Routes::uniform;
  Activation::Kind activation = Activation::Kind::swiglu;
  std::optional<DType> shared;
  bool shared_gate = false;
  bool adds = false;  // The output is also the shared expert's.
  bool captures = true;
  bool unaligned = false;   // Rows have gaps, and start on odd elements.
  bool non_finite = false;  // Token 1 has a NaN.
  std::int64_t capacity = 3072;
  int pieces = 1;

  // "t5_h256_i128_e4_top2".
  [[nodiscard]] std::string name() const;
};

std::vector<Operand> moe_operands(const MoeShape& shape);
MoeTokens bind_tokens(const MoeShape& shape, const Views& views);

struct ExpertReference {
  // Runs the op on the CPU.
  std::function<void(const MoeTokens&)> run_twin;
  // For projection 0 (gate), 1 (up) or 2 (down) of a piece of an expert, on packed rows: x in the call's
  // dtype, or the f32 activation. It may be narrower than the shape's intermediate size.
  std::function<Expectation(int expert, int projection, const TensorView& x)> linear;
};

// What `out` should be, given a row of `fc2` for each slot.
Expectation sum_of_routes(const MoeShape& shape, const MoeTokens& tokens, const std::vector<double>& fc2);

// Bounds that were carried through three layers would pass anything, so each stage is held to float64 of the
// twin's stage before it. Without captures, only the last is checked.
std::vector<Expectation> moe_expectations(const MoeShape& shape, const Views& views,
                                          const ExpertReference& experts);

// out = the routes of `fc2`, weighted and added as they arrive. For an f32 output on a GPU.
void add_by_atomics(const MoeTokens& tokens, const TensorView& fc2, Stream stream);

// A planted fault for the bits gate, which needs a GPU, and a case with captures, uniform routes and an f32
// output.
template <class Op>
void add_routes_by_atomics(Op op, Session& session) {
  session.run(op);
  if constexpr (kHasCuda) add_by_atomics(op.tokens, op.tokens.captures.fc2.value(), session.stream());
}

// A planted fault for the accuracy gate, on a case with a gated shared expert.
template <class Op>
void drop_shared_gate(Op op, Session& session) {
  op.tokens.shared_gate.reset();
  session.run(op);
}

// For an earlier numerics version, which its frozen hashes hold: a reference follows the newest twin's
// stages.
inline std::vector<Case> without_references(std::vector<Case> cases) {
  for (Case& one : cases) one.reference = nullptr;
  return cases;
}

}  // namespace samebits::contract
