// A wrong draft head changes no output, so it is held to recorded logits, and its guesses to its own logits.
#include "engine/drafter.hpp"

#include <gtest/gtest.h>

#include <numeric>

#include "engine/pass_runner.hpp"
#include "models/architecture.hpp"
#include "support/on_device.hpp"
#include "support/tensor_file.hpp"
#include "support/vectors.hpp"

namespace samebits::testing {
namespace {

using Tokens = std::vector<Token>;
constexpr std::int64_t kMostRows = 256;
constexpr std::int64_t kGuesses = 3;
constexpr CacheShape kCache{.pages = 32, .page_size = 16, .states = 2, .max_drafts = kGuesses};

// A model and its head, without a scheduler. There are two sequences, in a half of the pages each.
class Rig {
 public:
  Rig(const std::filesystem::path& folder, Device device)
      : model_(read_model_config_in(folder), open_checkpoint(folder), {.device = device, .draft_head = true}),
        runner_(model_, settings(), false),
        head_(model_.decoder(), Drafter::Kind::head, settings(), kGuesses, runner_.stream()) {
    runner_.layers().grow_cache(kCache);
    head_.layers().grow_cache(kCache);
  }

  // Runs all but the last token of each through both. The head's rows stay in its activations.
  std::vector<Turn> prefill(const std::vector<Tokens>& texts) {
    sequences_.clear();
    std::vector<Turn> turns;
    Pass pass;
    for (const Tokens& text : texts) {
      const auto index = static_cast<Page>(turns.size());
      Sequence& sequence = sequences_.emplace_back(index, Request{.prompt = text}, kMostRows);
      Residence& residence =
          sequence.residence = {.pages = std::vector<Page>(kCache.pages / 2), .state = index};
      std::iota(residence.pages.begin(), residence.pages.end(), index * static_cast<Page>(kCache.pages / 2));
      pass.pieces.push_back(sequence.piece(std::ssize(text) - 1, {}));
      residence.model.cached = std::ssize(text) - 1;
      residence.last_row = {0, pass.rows() - 1};
      turns.push_back({&sequence, 1, kGuesses});
    }
    runner_.wait(runner_.launch(pass));
    head_.follow(0, turns, pass, runner_.layers().activations().last_state(model_.decoder().draft_layout()),
                 {}, true);
    runner_.drain();
    return turns;
  }

  std::vector<Tokens> guesses(std::vector<Turn> turns) {
    head_.guess(turns);
    head_.await_guesses(turns);
    std::vector<Tokens> all(turns.size());
    std::ranges::transform(turns, all.begin(), &Turn::drafts);
    return all;
  }

  // Of the head's first rows.
  std::vector<double> logits(std::int64_t rows, VocabularyParts parts = {}) {
    const Decoder& decoder = model_.decoder();
    const Tensor out(DType::f32, {rows, decoder.sizes().vocabulary}, decoder.device());
    fill_bytes(out, 0, runner_.stream());
    const Batch batch{.ids = out.view()};
    const Activations& activations = head_.layers().activations();
    decoder.logits(
        Forward(head_.layers().execute(), batch, ModelCache(Layout(), decoder.device(), {}), activations),
        activations.normed().slice(0, 0, rows), out, parts);
    runner_.drain();
    return values_of(out);
  }

  // As a step of the head alone: its next row, from the state in `row` and this token.
  void go_on(const Turn& turn, std::int64_t row, std::int64_t position, Token token) {
    const Activations& activations = head_.layers().activations();
    const Tensor state = Tensor::copy_of(
        activations.last_state(model_.decoder().draft_layout()).slice(0, row, 1), model_.decoder().device());
    Sequence text(0, {.prompt = Tokens(position + 2, token)}, kMostRows);
    const Residence& residence = turn.sequence->residence;
    const Pass pass{
        .pieces = {
            {.tokens = {0}, .position = position, .pages = residence.pages, .state = residence.state}}};
    head_.follow(1, std::vector<Turn>{{&text, 1, 0}}, pass, state, {}, true);
    runner_.drain();
  }

 private:
  [[nodiscard]] LayerRunner::Settings settings() const {
    return {{.rows = kMostRows, .pieces = 2, .outputs = 2},
            kCache,
            kGuesses + 1,
            model_.decoder().sizes().vocabulary,
            kNumericsVersion,
            [] {}};
  }

  LoadedModel model_;
  PassRunner runner_;
  Drafter head_;
  std::list<Sequence> sequences_;
};

Tokens tokens_of(const TensorView& ids) { return {ids.as<Token>(), ids.as<Token>() + ids.elements()}; }

constexpr std::array kModels{"qwen3_5_mtp", "qwen4_exp_mtp", "deepseek_v32",   "glm_moe_dsa",
                             "glm5_next",   "mimo_v2",       "deepseek_v4_fp4"};

class DraftHeads : public OnDevice {};
INSTANTIATE_TEST_SUITE_P(CpuAndGpu, DraftHeads, ::testing::Bool());

TEST_P(DraftHeads, HaveTheRecordedLogits) {
  SKIP_WITHOUT_FURTHER_VECTORS();
  for (const char* name : kModels) {
    const std::filesystem::path folder = further_vectors() / "models" / name;
    const TensorFile wanted(folder / "expected.safetensors");
    Rig rig(folder, device());
    rig.prefill({tokens_of(wanted.at("input_ids"))});
    const bool has_fp8_inputs =
        name == std::string_view("mimo_v2") || name == std::string_view("deepseek_v4_fp4");
    EXPECT_LT(
        relative_error(rig.logits(wanted.at("mtp_logits").shape[0]), values_of(wanted.at("mtp_logits"))),
        has_fp8_inputs ? 0.09 : 0.012)
        << name;
  }
}

TEST_P(DraftHeads, ComputeOnlyTheWantedPartsOfTheVocabulary) {
  SKIP_WITHOUT_FURTHER_VECTORS();
  Rig rig(further_vectors() / "models" / kModels.front(), device());
  rig.prefill({{5, 6, 7}});
  std::vector<double> wanted = rig.logits(1);
  std::fill_n(wanted.begin(), VocabularyParts::size(std::ssize(wanted)), 0.0);
  EXPECT_EQ(rig.logits(1, {0b10}), wanted);
}

TEST_P(DraftHeads, GuessInABatchAsTheyWouldRowByRow) {
  SKIP_WITHOUT_FURTHER_VECTORS();
  for (const char* name : kModels) {
    const std::filesystem::path folder = further_vectors() / "models" / name;
    const Tokens all = tokens_of(TensorFile(folder / "expected.safetensors").at("input_ids"));
    const std::vector<Tokens> texts{{all.begin(), all.begin() + 47}, {all.begin() + 50, all.begin() + 114}};
    Rig rig(folder, device());

    std::vector<Tokens> wanted;
    for (const Tokens& text : texts) {
      const Turn turn = rig.prefill({text}).front();
      Tokens& own = wanted.emplace_back();
      for (std::int64_t row = std::ssize(text) - 2; std::ssize(own) < kGuesses; row = 0) {
        const std::vector<double> logits = rig.logits(row + 1);
        const auto last = std::span(logits).last(logits.size() / (row + 1));
        own.push_back(static_cast<Token>(std::ranges::max_element(last) - last.begin()));
        rig.go_on(turn, row, std::ssize(text) - 2 + std::ssize(own), own.back());
      }
    }
    EXPECT_EQ(rig.guesses(rig.prefill(texts)), wanted) << name;
  }
}

}  // namespace
}  // namespace samebits::testing
