// cuBLAS and cuBLASLt, a launch a call. torch allocates their workspaces itself, so those are real.
// Their headers need the CUDA compiler's, so the few types are spelled out.
#include "stand_in.h"

CREATES(cublasCreate_v2)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)

// Zero is the default of both.
int cublasGetMathMode(void *handle, int *mode) { *mode = 0; return 0; }
int cublasGetPointerMode_v2(void *handle, int *mode) { *mode = 0; return 0; }

#define LAUNCHES_FOR_EACH_DTYPE(routine) \
  LAUNCHES(cublasS##routine)             \
  LAUNCHES(cublasD##routine)             \
  LAUNCHES(cublasC##routine)             \
  LAUNCHES(cublasZ##routine)

LAUNCHES_FOR_EACH_DTYPE(gemm_v2)
LAUNCHES_FOR_EACH_DTYPE(gemv_v2)
LAUNCHES_FOR_EACH_DTYPE(trsm_v2)
LAUNCHES_FOR_EACH_DTYPE(gemmStridedBatched)
LAUNCHES_FOR_EACH_DTYPE(gelsBatched)
LAUNCHES_FOR_EACH_DTYPE(geqrfBatched)
LAUNCHES_FOR_EACH_DTYPE(getrfBatched)
LAUNCHES_FOR_EACH_DTYPE(getrsBatched)
LAUNCHES_FOR_EACH_DTYPE(trsmBatched)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasCdotc_v2)
LAUNCHES(cublasCdotu_v2)
LAUNCHES(cublasZdotc_v2)
LAUNCHES(cublasZdotu_v2)
LAUNCHES(cublasDotEx)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)

int cublasGemmEx(void *handle, int transposes_a, int transposes_b, int m, int n, int k) {
  simulated_launches++;
  take_seconds((double)m * n * k / MULTIPLICATIONS_A_SECOND);
  return 0;
}

CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
LAUNCHES(cublasLtMatmul)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                   void *d, void *preference, int wanted, void *results,
                                   int *count) {
  *count = 1;
  return 0;
}
