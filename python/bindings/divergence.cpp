// What samebits.kld needs: the meter, and files of saved logits.
#include "samebits/divergence.hpp"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>

#include "bindings.hpp"
#include "checkpoint/safetensors.hpp"
#include "core/check.hpp"

namespace samebits {
namespace {

std::vector<std::int64_t> ids_in(const Tensor& ids, const std::filesystem::path& path) {
  const TensorView& stored = ids;
  const std::int64_t count = stored.elements();
  if (stored.dtype == DType::i32) return {ids.as<std::int32_t>(), ids.as<std::int32_t>() + count};
  if (stored.dtype == DType::i64) return {ids.as<std::int64_t>(), ids.as<std::int64_t>() + count};
  refuse("{}: input_ids must be i32 or i64, not {}", path.string(), to_string(stored.dtype));
}

// A safetensors file with `logits`, of which only the rows being read take up memory.
class SavedLogits {
 public:
  explicit SavedLogits(const std::filesystem::path& path) {
    const StoredTensors tensors = open_safetensors(path);
    logits_ = tensor_in(tensors, "logits", path);
    const Dims shape = logits_.shape();
    const bool is_one_sequence = shape.rank() == 2 || (shape.rank() == 3 && shape[0] == 1);
    if (!is_one_sequence || shape.product() == 0 || std::ranges::count(kFloatTypes, logits_.dtype()) == 0) {
      refuse("{}: logits must be f32, f16 or bf16 of shape [T, vocabulary] or [1, T, vocabulary], not {} {}",
             path.string(), to_string(logits_.dtype()), to_string(shape));
    }
    logits_ = logits_.reshape({shape[-2], shape[-1]});
    if (tensors.contains("input_ids")) input_ids_ = ids_in(tensors.at("input_ids").read(), path);
  }

  [[nodiscard]] std::int64_t rows() const { return logits_.shape()[0]; }
  [[nodiscard]] std::int64_t vocabulary() const { return logits_.shape()[1]; }
  [[nodiscard]] const auto& input_ids() const { return input_ids_; }

  [[nodiscard]] nb::bytes read(std::int64_t first, std::int64_t count) const {
    const Tensor wide = logits_.slice(0, first, count).read_as(DType::f32);
    return nb::bytes(wide.view().data, wide.view().span_bytes());
  }

 private:
  StoredTensor logits_;
  std::optional<std::vector<std::int64_t>> input_ids_;
};

TensorView rows_in(const nb::bytes& content, std::int64_t rows) {
  const auto values = static_cast<std::int64_t>(content.size() / sizeof(float));
  if (rows == 0 || values % rows != 0) refuse("{} logits are not {} rows", values, rows);
  return TensorView::packed(content.data(), DType::f32, {rows, values / rows});
}

void add_rows(DivergenceMeter& meter, const nb::bytes& reference_rows, const nb::bytes& model_rows,
              const std::vector<Token>& next_tokens) {
  const TensorView reference = rows_in(reference_rows, std::ssize(next_tokens));
  const TensorView logits = rows_in(model_rows, std::ssize(next_tokens));
  const std::int64_t common = std::min(reference.shape[1], logits.shape[1]);
  const nb::gil_scoped_release unlocked;
  meter.add(reference.slice(1, 0, common), logits.slice(1, 0, common), next_tokens);
}

}  // namespace

void bind_divergence(nb::module_& module) {
  nb::class_<SavedLogits>(module, "SavedLogits")
      .def(nb::init<const std::filesystem::path&>())
      .def_prop_ro("rows", &SavedLogits::rows)
      .def_prop_ro("vocabulary", &SavedLogits::vocabulary)
      .def_prop_ro("input_ids", &SavedLogits::input_ids)
      .def("read", &SavedLogits::read);
  nb::class_<Divergence>(module, "Divergence")
      .def_ro("mean", &Divergence::mean)
      .def_ro("median", &Divergence::median)
      .def_ro("p90", &Divergence::p90)
      .def_ro("p99", &Divergence::p99)
      .def_ro("p999", &Divergence::p999)
      .def_ro("max", &Divergence::max)
      .def_ro("max_position", &Divergence::max_position)
      .def_ro("top1_agreement", &Divergence::top1_agreement)
      .def_ro("reference_perplexity", &Divergence::reference_perplexity)
      .def_ro("perplexity", &Divergence::perplexity);
  nb::class_<DivergenceMeter>(module, "DivergenceMeter")
      .def(nb::init<>())
      .def("add", add_rows)
      .def("result", &DivergenceMeter::result);
}

}  // namespace samebits
