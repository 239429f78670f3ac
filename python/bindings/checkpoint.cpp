// The engine's reader of checkpoints, for models whose layers are PyTorch's.
#include "checkpoint/checkpoint.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bindings.hpp"
#include "checkpoint/safetensors.hpp"
#include "core/check.hpp"
#include "formats/formats.hpp"

namespace samebits {
namespace {

using Shape = std::vector<std::int64_t>;

// `options` is JSON with config.json's quantization_config.
Scheme scheme_in(const std::string& options) {
  Config config(Json::parse(options));
  return take_scheme(config);
}

void read_into(const StoredTensor& tensor,
               const nb::ndarray<std::uint8_t, nb::c_contig, nb::device::cpu>& bytes) {
  if (bytes.size() != tensor.bytes()) refuse("the tensor has {} bytes, not {}", tensor.bytes(), bytes.size());
  const nb::gil_scoped_release unlocked;
  tensor.read(TensorView::packed(bytes.data(), tensor.dtype(), tensor.shape()));
}

struct OpenCheckpoint {
  explicit OpenCheckpoint(const std::filesystem::path& folder) : tensors(open_checkpoint(folder)) {}
  OpenCheckpoint(const OpenCheckpoint&) = delete;
  OpenCheckpoint& operator=(const OpenCheckpoint&) = delete;

  StoredTensors tensors;
  CheckpointReader reader{tensors};
};

struct MatrixReader {
  MatrixReader(OpenCheckpoint& opened, const std::string& options, const std::string& embeddings,
               bool quantizes)
      : checkpoint(opened.reader),
        formats(scheme_in(options), Formats::dtype_of_embeddings(checkpoint, embeddings), quantizes) {}

  CheckpointReader& checkpoint;
  Formats formats;
};

void bind_tensors(const nb::module_& module) {
  nb::class_<StoredTensor>(module, "StoredTensor")
      .def_prop_ro("dtype", [](const StoredTensor& tensor) { return to_string(tensor.dtype()); })
      .def_prop_ro(
          "shape",
          [](const StoredTensor& tensor) { return Shape(tensor.shape().begin(), tensor.shape().end()); })
      .def("read_into", read_into);
  nb::class_<StoredMatrix>(module, "StoredMatrix")
      .def_prop_ro("format", [](const StoredMatrix& matrix) { return matrix.format->name(); })
      .def_prop_ro("block", [](const StoredMatrix& matrix) { return matrix.format->block(); })
      .def_prop_ro("inputs", [](const StoredMatrix& matrix) { return matrix.spec.inputs; })
      .def_prop_ro("outputs", [](const StoredMatrix& matrix) { return matrix.spec.outputs; })
      .def_ro("codebook", &StoredMatrix::codebook)
      .def_ro("parts", &StoredMatrix::parts, nb::rv_policy::copy)
      .def("shard", [](const StoredMatrix& matrix, std::int64_t first, std::int64_t count) {
        return matrix.format->shard(matrix, first, count);
      });
}

void bind_readers(const nb::module_& module) {
  nb::class_<OpenCheckpoint>(module, "Checkpoint")
      .def(nb::init<const std::filesystem::path&>())
      .def("__contains__",
           [](const OpenCheckpoint& self, std::string_view name) { return self.reader.holds(name); })
      .def("peek", [](const OpenCheckpoint& self, std::string_view name) { return self.reader.peek(name); })
      .def("take",
           [](OpenCheckpoint& self, std::string_view name, const Shape& shape, bool is_float) {
             const std::array own{self.reader.peek(name).dtype()};
             return self.reader.take(name, Dims(shape), is_float ? std::span<const DType>(kFloatTypes) : own);
           })
      .def("skip", [](OpenCheckpoint& self, std::string_view name) { self.reader.skip(name); })
      .def("untaken",
           [](const OpenCheckpoint& self, std::string_view prefix) { return self.reader.untaken(prefix); })
      .def("files",
           [](const OpenCheckpoint& self) {
             std::vector<std::filesystem::path> paths;
             for (const File* file : files_of(self.tensors)) paths.push_back(file->path());
             return paths;
           })
      .def("finish", [](const OpenCheckpoint& self) { self.reader.finish(); });
  nb::class_<MatrixReader>(module, "MatrixReader")
      .def(nb::init<OpenCheckpoint&, const std::string&, const std::string&, bool>(), nb::keep_alive<1, 2>())
      .def_prop_ro("dtype", [](const MatrixReader& self) { return to_string(self.formats.dense().dtype()); })
      .def("vector_dtype",
           [](const MatrixReader& self, const StoredTensor& tensor) {
             return to_string(self.formats.dense().vector_dtype(tensor.dtype()));
           })
      .def("holds", [](const MatrixReader& self,
                       const std::string& name) { return self.formats.holds(self.checkpoint, {name}); })
      .def("same_values",
           [](const MatrixReader& self, const StoredTensor& one, const StoredTensor& other) {
             return one.shape().rank() == 2 && same_values(one, other, self.formats.dense().dtype());
           })
      .def("matrix",
           [](const MatrixReader& self, const std::string& name, std::int64_t outputs, std::int64_t inputs,
              bool has_bias) {
             return self.formats.read(self.checkpoint, {name, outputs, inputs, has_bias});
           })
      .def("experts", [](const MatrixReader& self, const std::string& name, std::int64_t experts,
                         std::int64_t hidden, std::int64_t intermediate, std::int64_t first,
                         std::int64_t count) {
        return self.formats.read_experts(self.checkpoint, name, {experts, hidden, intermediate}, first, count)
            .pieces;
      });
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  bind_tensors(module);
  bind_readers(module);
  module.def("check_scheme", [](const std::string& options) { scheme_in(options); });
  module.def("shard_names", shard_names);
  module.def("read_tensor", [](const std::filesystem::path& path, std::string_view name) {
    const Tensor content = tensor_in(open_safetensors(path), name, path).read();
    const TensorView& tensor = content;
    return nb::make_tuple(to_string(tensor.dtype), Shape(tensor.shape.begin(), tensor.shape.end()),
                          nb::bytes(tensor.data, tensor.span_bytes()));
  });
}

}  // namespace samebits
