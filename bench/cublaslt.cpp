#include "bench/cublaslt.hpp"

#if SAMEBITS_HAS_CUDA && __has_include(<cublasLt.h>)
#include <cublasLt.h>
#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <memory>

#include "core/portable.hpp"
#include "samebits/error.hpp"
#include "samebits/fp8.hpp"

// One of the library's functions, with the type that its header gives.
#define CUBLASLT(name) reinterpret_cast<decltype(&cublasLt##name)>(symbol("cublasLt" #name))

namespace samebits::bench {
namespace {

constexpr std::size_t kWorkspaceBytes = 64 << 20;

void* library() {
  static void* const opened = []() -> void* {
    for (const char* folder : {"", SAMEBITS_CUDA_LIBRARIES "/", "/usr/local/cuda/lib64/"}) {
      const std::string file = fmt::format("{}libcublasLt.so.{}", folder, CUBLAS_VER_MAJOR);
      if (void* found = dlopen(file.c_str(), RTLD_LAZY)) return found;
    }
    return nullptr;
  }();
  return opened;
}

void* symbol(const char* name) {
  void* found = dlsym(library(), name);
  if (found == nullptr) throw DeviceError(fmt::format("cuBLASLt has no function {}", name));
  return found;
}

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw DeviceError(fmt::format("cuBLASLt: {}", CUBLASLT(GetStatusString)(status)));
}

cublasLtHandle_t handle() {
  static cublasLtHandle_t shared = [] {
    cublasLtHandle_t created = nullptr;
    check(CUBLASLT(Create)(&created));
    return created;
  }();
  return shared;
}

template <class Object, class... Parameters, class... Args>
std::shared_ptr<Object> create(cublasStatus_t (*make)(Object**, Parameters...),
                               cublasStatus_t (*destroy)(Object*), Args... args) {
  Object* object = nullptr;
  check(make(&object, args...));
  return {object, destroy};
}

// cuBLASLt is column-major, so it sees a row-major matrix transposed.
auto layout_of(const TensorView& matrix) {
  return create(CUBLASLT(MatrixLayoutCreate), CUBLASLT(MatrixLayoutDestroy),
                matrix.dtype == DType::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_16BF, matrix.shape[1], matrix.shape[0],
                matrix.shape[1]);
}

// The weights are its A.
auto operation_for(Pools& pools, const TensorView& a, const TensorView& b) {
  auto operation =
      create(CUBLASLT(MatmulDescCreate), CUBLASLT(MatmulDescDestroy), CUBLAS_COMPUTE_32F, CUDA_R_32F);
  const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
    check(CUBLASLT(MatmulDescSetAttribute)(operation.get(), attribute, static_cast<const void*>(&value),
                                           sizeof(value)));
  };
  set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  if (a.dtype == DType::e4m3) {
    // It lays its scales out in another way than we do.
    const auto scales = [&](const Dims& shape) {
      return pools.random(DType::f32, shape, 1, kFp8Scales)[0].data;
    };
    const std::int64_t blocks = fp8_blocks(a.shape[1]);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
    set(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
    set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales({fp8_blocks(b.shape[0]), round_up(blocks, 4)}));
    set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales({blocks, a.shape[0]}));
  }
  return operation;
}

}  // namespace

std::string cublaslt_version() {
  if (library() == nullptr) return {};
  const std::size_t version = CUBLASLT(GetVersion)();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::vector<Launcher> cublaslt_gemms(Pools& pools, const TensorView& a, const Copies& b, int copies,
                                     const TensorView& out) {
  if (library() == nullptr) return {};
  const auto operation = operation_for(pools, a, b[0]);
  const auto a_layout = layout_of(a);
  const auto b_layout = layout_of(b[0]);
  const auto out_layout = layout_of(out);
  const auto preference = create(CUBLASLT(MatmulPreferenceCreate), CUBLASLT(MatmulPreferenceDestroy));
  check(CUBLASLT(MatmulPreferenceSetAttribute)(preference.get(), CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                               &kWorkspaceBytes, sizeof(kWorkspaceBytes)));
  std::array<cublasLtMatmulHeuristicResult_t, 4> offers{};
  int found = 0;
  const cublasStatus_t status = CUBLASLT(MatmulAlgoGetHeuristic)(
      handle(), operation.get(), b_layout.get(), a_layout.get(), out_layout.get(), out_layout.get(),
      preference.get(), offers.size(), offers.data(), &found);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return {};
  check(status);

  void* workspace = pools.scratch(DType::u8, {kWorkspaceBytes})[0].data;
  const auto matmul = CUBLASLT(Matmul);
  std::vector<Launcher> launchers;
  for (const auto& offer : std::span(offers).first(found)) {
    launchers.emplace_back([=, algorithm = offer.algo](int index, Stream stream) {
      const float one = 1;
      const float zero = 0;
      check(matmul(handle(), operation.get(), &one, b[index % copies].data, b_layout.get(), a.data,
                   a_layout.get(), &zero, out.data, out_layout.get(), out.data, out_layout.get(), &algorithm,
                   workspace, kWorkspaceBytes, stream));
    });
  }
  return launchers;
}

}  // namespace samebits::bench
#else
namespace samebits::bench {

std::string cublaslt_version() { return {}; }

std::vector<Launcher> cublaslt_gemms(Pools& /*pools*/, const TensorView& /*a*/, const Copies& /*b*/,
                                     int /*copies*/, const TensorView& /*out*/) {
  return {};
}

}  // namespace samebits::bench
#endif
