// What the layers of a model are made of. Each part takes its weights and declares its memory as it is made.
// When it runs it only hands ops to the executor, since it is captured in graphs.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/forward.hpp"
#include "runtime/weight_loader.hpp"

namespace samebits {

// A module of the checkpoint, and the means to load it.
struct Scope {
  const WeightLoader& weights;
  const ModelSizes& sizes;
  std::string prefix;  // Empty, or the module's name and a dot.

  Scope operator/(std::string_view child) const { return {weights, sizes, name(child) + "."}; }
  [[nodiscard]] std::string name(std::string_view child) const { return prefix + std::string(child); }
  [[nodiscard]] Layout& layout() const { return weights.layout; }
};

// Runs on the host before a pass. `contexts` is i32 [rows, 3]: each row's token and the two before it, or -1.
// `looked_up` is the buffer kLookedUp, still on the CPU.
using LookUp = std::function<void(const TensorView& contexts, const TensorView& looked_up)>;

// Something that a layer does to the residual.
class Step {
 public:
  virtual ~Step() = default;

  // Its part on the host, if it has one. That stays valid when the step is gone.
  [[nodiscard]] virtual LookUp look_up() const { return {}; }
  virtual void run(Forward& pass) const = 0;
};

// Attention, a delta net, an MLP or experts.
class Sublayer {
 public:
  virtual ~Sublayer() = default;

  [[nodiscard]] virtual InputForms reads() const = 0;
  // Whether its Output may add.
  [[nodiscard]] virtual bool can_add() const { return false; }
  // `x` holds those forms, and `out` is f32.
  virtual void run(const Forward& pass, const Input& x, const Output& out) const = 0;
};

// How a sublayer, or the head, is joined to the residual.
class Connection {
 public:
  virtual ~Connection() = default;

  // Whether its sublayer's output is just added to the residual.
  [[nodiscard]] virtual bool is_plain_sum() const { return false; }
  // Adds pass.pending to the residual, and from that makes the next input.
  virtual void run(const Forward& pass, const Input& next) const = 0;
};

// The usual step: a sublayer whose output is added to the residual.
class Residual final : public Step {
 public:
  Residual(std::unique_ptr<Connection> connection, std::unique_ptr<Sublayer> sublayer)
      : connection_(std::move(connection)), sublayer_(std::move(sublayer)) {}

  void run(Forward& pass) const override {
    const Input x = pass.input(pass.normed, sublayer_->reads());
    connection_->run(pass, x);
    pass.joined();
    if (pass.fuses_passes() && connection_->is_plain_sum() && sublayer_->can_add())
      return sublayer_->run(pass, x, {pass.residual, true});
    sublayer_->run(pass, x, pass.delta);
    pass.pending = pass.delta;
  }

 private:
  std::unique_ptr<Connection> connection_;
  std::unique_ptr<Sublayer> sublayer_;
};

struct Layer {
  std::vector<std::unique_ptr<Step>> steps;

  void add(std::unique_ptr<Step> step) { steps.push_back(std::move(step)); }
  // Write it with braces, which load the two in order.
  void add(Residual residual) { add(std::make_unique<Residual>(std::move(residual))); }
};

}  // namespace samebits
