// cuDNN's recurrent layers. torch asks where each weight lies in one flat buffer, so that layout
// is worked out. Their workspace and what they keep for backward count as nothing.
#include <cudnn.h>
#include <dlfcn.h>

#include "stand_in.h"

struct cudnnRNNStruct {
  cudnnDataType_t dtype;
  int gates, directions, layers, input, hidden, output;
};

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *rnn) {
  *rnn = calloc(1, sizeof **rnn);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) {
  free(rnn);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDescriptor_v8(
    cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t algorithm, cudnnRNNMode_t cell,
    cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction, cudnnRNNInputMode_t input_mode,
    cudnnDataType_t dtype, cudnnDataType_t precision, cudnnMathType_t math, int32_t input,
    int32_t hidden, int32_t output, int32_t layers, cudnnDropoutDescriptor_t dropout,
    uint32_t flags) {
  if (output != hidden) return CUDNN_STATUS_NOT_SUPPORTED;  // An LSTM's projection.
  int gates = cell == CUDNN_LSTM ? 4 : cell == CUDNN_GRU ? 3 : 1;
  int directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
  *rnn = (struct cudnnRNNStruct){dtype, gates, directions, layers, input, hidden, output};
  return CUDNN_STATUS_SUCCESS;
}

static size_t item_size(cudnnRNNDescriptor_t rnn) {
  return rnn->dtype == CUDNN_DATA_DOUBLE ? 8 : rnn->dtype == CUDNN_DATA_FLOAT ? 4 : 2;
}

// A layer in each direction has a matrix a gate for its input, then one a gate for its state.
static int columns(cudnnRNNDescriptor_t rnn, int matrix) {
  int layer = matrix / (2 * rnn->gates * rnn->directions);
  if (matrix / rnn->gates % 2) return rnn->output;
  return layer ? rnn->output * rnn->directions : rnn->input;
}

static int matrix_count(cudnnRNNDescriptor_t rnn) {
  return 2 * rnn->gates * rnn->directions * rnn->layers;
}

static size_t matrix_offset(cudnnRNNDescriptor_t rnn, int matrix) {
  size_t total = 0;
  for (int earlier = 0; earlier < matrix; earlier++) total += columns(rnn, earlier);
  return total * rnn->hidden * item_size(rnn);
}

// The biases follow all the matrices.
static size_t bias_offset(cudnnRNNDescriptor_t rnn, int matrix) {
  return matrix_offset(rnn, matrix_count(rnn)) + item_size(rnn) * matrix * rnn->hidden;
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         size_t *bytes) {
  *bytes = bias_offset(rnn, matrix_count(rnn));
  return CUDNN_STATUS_SUCCESS;
}

static void describe(cudnnTensorDescriptor_t tensor, cudnnRNNDescriptor_t rnn, int width) {
  if (!tensor) return;
  int sizes[] = {1, rnn->hidden, width}, strides[] = {rnn->hidden * width, width, 1};
  // Tensor descriptors are the real library's, which torch has loaded by now.
  typeof(cudnnSetTensorNdDescriptor) *set =
      dlsym(dlopen("libcudnn.so.9", RTLD_LAZY), "cudnnSetTensorNdDescriptor");
  set(tensor, rnn->dtype, 3, sizes, strides);
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t layer,
                                      size_t bytes, const void *weights, int32_t index,
                                      cudnnTensorDescriptor_t matrix_shape, void **matrix_start,
                                      cudnnTensorDescriptor_t bias_shape, void **bias_start) {
  int matrix = 2 * rnn->gates * layer + index;
  describe(matrix_shape, rnn, columns(rnn, matrix));
  describe(bias_shape, rnn, 1);
  if (matrix_start) *matrix_start = (char *)weights + matrix_offset(rnn, matrix);
  if (bias_start) *bias_start = (char *)weights + bias_offset(rnn, matrix);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t x,
                                        size_t *workspace, size_t *reserve) {
  if (workspace) *workspace = 0;
  if (reserve) *reserve = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDropoutGetStatesSize(cudnnHandle_t handle, size_t *bytes) {
  *bytes = 1;  // torch refuses an empty state.
  return CUDNN_STATUS_SUCCESS;
}

CREATES(cudnnCreateDropoutDescriptor)
CREATES(cudnnCreateRNNDataDescriptor)
SUCCEEDS(cudnnSetDropoutDescriptor)
SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnSetRNNDataDescriptor)
SUCCEEDS(cudnnDestroyDropoutDescriptor)
SUCCEEDS(cudnnDestroyRNNDataDescriptor)
LAUNCHES(cudnnRNNForward)
LAUNCHES(cudnnRNNBackwardData_v8)
LAUNCHES(cudnnRNNBackwardWeights_v8)
