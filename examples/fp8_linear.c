// A block FP8 linear layer in C99, on the first GPU if there is one. It needs no CUDA header.
#include <samebits/samebits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { M = 4, N = 256, K = 512, BLOCK = 128 };

static const samebits_device cpu = {SAMEBITS_CPU, 0};
static float x[M][K], weight[N][K];

static void check(samebits_status status) {
  if (status == SAMEBITS_OK) return;
  fprintf(stderr, "%s\n", samebits_last_error());
  exit(2);
}

// A matrix of f32 or e4m3 on `device`, with a copy of `values` unless that is null.
static samebits_tensor matrix(samebits_device device, samebits_dtype dtype, int64_t rows, int64_t columns,
                              const void* values) {
  const int64_t shape[] = {rows, columns};
  const size_t bytes = (size_t)(rows * columns) * (dtype == SAMEBITS_F32 ? sizeof(float) : 1);
  void* data = NULL;
  check(samebits_allocate(device, bytes, &data));
  if (values) check(samebits_copy(device, data, cpu, values, bytes, NULL));
  return samebits_packed(data, dtype, device, 2, shape);
}

// out = x weight^T, with both quantized.
static void linear(samebits_device device, float out[M][N]) {
  samebits_fp8_quantize_weight_args weights;
  SAMEBITS_INIT(&weights, SAMEBITS_KIND_FP8_QUANTIZE_WEIGHT);
  weights.weight = matrix(device, SAMEBITS_F32, N, K, weight);
  weights.q = matrix(device, SAMEBITS_E4M3, N, K, NULL);
  weights.scale = matrix(device, SAMEBITS_F32, N / BLOCK, K / BLOCK, NULL);
  check(samebits_fp8_quantize_weight(&weights, NULL, NULL));

  samebits_fp8_quantize_args rows;
  SAMEBITS_INIT(&rows, SAMEBITS_KIND_FP8_QUANTIZE);
  rows.x = matrix(device, SAMEBITS_F32, M, K, x);
  rows.q = matrix(device, SAMEBITS_E4M3, M, K, NULL);
  rows.scale = matrix(device, SAMEBITS_F32, M, K / BLOCK, NULL);
  check(samebits_fp8_quantize(&rows, NULL, NULL));

  samebits_fp8_gemm_args gemm;
  SAMEBITS_INIT(&gemm, SAMEBITS_KIND_FP8_GEMM);
  gemm.a = rows.q;
  gemm.a_scale = rows.scale;
  gemm.b = weights.q;
  gemm.b_scale = weights.scale;
  gemm.out = matrix(device, SAMEBITS_F32, M, N, NULL);

  // Ops never allocate: the plan says how much scratch memory to lend.
  samebits_plan plan;
  samebits_launch launch;
  SAMEBITS_INIT(&plan, SAMEBITS_KIND_PLAN);
  SAMEBITS_INIT(&launch, SAMEBITS_KIND_LAUNCH);
  check(samebits_plan_op(&gemm.header, &launch, &plan));
  launch.workspace_bytes = plan.workspace_bytes;
  check(samebits_allocate(device, launch.workspace_bytes, &launch.workspace));
  check(samebits_fp8_gemm(&gemm, &launch, &plan));
  check(samebits_copy(cpu, out, device, gemm.out.data, sizeof(float[M][N]), NULL));
  printf("fp8_gemm ran on %s as %s\n", plan.device.kind == SAMEBITS_CUDA ? "cuda:0" : "cpu", plan.variant);

  void* memory[] = {weights.weight.data, weights.q.data,  weights.scale.data, rows.x.data,
                    rows.q.data,         rows.scale.data, gemm.out.data,      launch.workspace};
  for (size_t i = 0; i < sizeof memory / sizeof *memory; ++i) check(samebits_free(device, memory[i]));
}

// Whether `out` is within 5% of the unquantized product, in L2.
static int is_accurate(float out[M][N]) {
  double error = 0, size = 0;
  for (int m = 0; m < M; ++m) {
    for (int n = 0; n < N; ++n) {
      double exact = 0;
      for (int k = 0; k < K; ++k) exact += (double)x[m][k] * weight[n][k];
      error += (out[m][n] - exact) * (out[m][n] - exact);
      size += exact * exact;
    }
  }
  return error < 0.05 * 0.05 * size;
}

static int report(const char* claim, int holds) {
  printf("%s: %s\n", claim, holds ? "yes" : "NO");
  return holds;
}

int main(void) {
  printf("samebits %s, ABI %u, numerics version %u\n", samebits_version(), (unsigned)samebits_abi_version(),
         (unsigned)samebits_numerics_version());
  for (int k = 0; k < K; ++k) {
    for (int m = 0; m < M; ++m) x[m][k] = (float)rand() / (float)RAND_MAX - 0.5F;
    for (int n = 0; n < N; ++n) weight[n][k] = (float)rand() / (float)RAND_MAX - 0.5F;
  }

  samebits_device device = {SAMEBITS_CUDA, 0};
  if (samebits_check_device(device) != SAMEBITS_OK) {
    printf("using the CPU: %s\n", samebits_last_error());
    device = cpu;
  }
  static float out[M][N], on_cpu[M][N];
  linear(device, out);
  int passed = report("close to the unquantized product", is_accurate(out));

  if (device.kind == SAMEBITS_CUDA) {
    const char* profile = NULL;
    check(samebits_arithmetic_profile(device, &profile));
    if (strcmp(profile, "hopper") == 0) {
      linear(cpu, on_cpu);
      passed &= report("the CPU has the same bits", memcmp(out, on_cpu, sizeof out) == 0);
    }
  }
  return !passed;
}
