#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <variant>

#include "models/executor.hpp"
#include "samebits/exl3_experts.hpp"
#include "samebits/moe.hpp"

namespace samebits {

// The routed experts of one layer, in any format.
class Experts {
 public:
  // The ops have all but their tokens.
  explicit Experts(const DenseMoe& op) : op_(op) {}
  explicit Experts(const Fp8Moe& op) : op_(op) {}
  explicit Experts(Exl3Experts experts)
      : op_(Exl3Moe{.experts = experts.views()}), exl3_weights_(std::move(experts)) {}

  [[nodiscard]] bool has_fp8() const { return std::holds_alternative<Fp8Moe>(op_); }

  void apply(Executor& execute, const MoeTokens& tokens) const {
    std::visit(
        [&](auto op) {
          op.tokens = tokens;
          op.tokens.capacity = kManyTokens;
          if (tokens.x.shape[0] > kFewTokens && plan(op).workspace_bytes > kRoomyWorkspace)
            op.tokens.capacity = kFewTokens;
          execute(op);
        },
        op_);
  }

 private:
  // How many are taken at once. Each further part of a pass reads every expert again, while the workspace
  // grows with a part.
  static constexpr std::int64_t kManyTokens = 8192;
  static constexpr std::int64_t kFewTokens = 4096;
  static constexpr std::size_t kRoomyWorkspace = std::size_t{1} << 30;

  std::variant<DenseMoe, Fp8Moe, Exl3Moe> op_;
  std::optional<Exl3Experts> exl3_weights_;
};

}  // namespace samebits
