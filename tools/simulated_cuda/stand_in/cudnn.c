// cuDNN's convolutions, attention and batch norm: one engine that takes any graph, is one launch
// and needs no workspace.
#include <cudnn.h>

#include "stand_in.h"

CREATES(cudnnCreate)
SUCCEEDS(cudnnDestroy)
SUCCEEDS(cudnnSetStream)

cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
  *stream = NULL;
  return CUDNN_STATUS_SUCCESS;
}

// The graph API

SUCCEEDS(cudnnBackendSetAttribute)
SUCCEEDS(cudnnBackendFinalize)
SUCCEEDS(cudnnBackendDestroyDescriptor)
LAUNCHES(cudnnBackendExecute)

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *descriptor) {
  *descriptor = new_handle();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted,
                                       int64_t *count, void *values) {
  // Every other list, such as an engine's notes and knobs, is empty.
  if (count)
    *count = type == CUDNN_TYPE_INT32 || type == CUDNN_TYPE_INT64 ||
             name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
  if (type == CUDNN_TYPE_INT32 && wanted) *(int32_t *)values = 0;
  if (type == CUDNN_TYPE_INT64 && wanted)
    *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
  return CUDNN_STATUS_SUCCESS;
}

// Batch norm

LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationBackwardEx)

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops,
    cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t z, cudnnTensorDescriptor_t y,
    cudnnTensorDescriptor_t statistics, cudnnActivationDescriptor_t activation, size_t *bytes) {
  *bytes = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops,
    cudnnTensorDescriptor_t x, cudnnTensorDescriptor_t y, cudnnTensorDescriptor_t dy,
    cudnnTensorDescriptor_t dz, cudnnTensorDescriptor_t dx, cudnnTensorDescriptor_t statistics,
    cudnnActivationDescriptor_t activation, size_t *bytes) {
  *bytes = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    cudnnHandle_t handle, cudnnBatchNormMode_t mode, cudnnBatchNormOps_t ops,
    cudnnActivationDescriptor_t activation, cudnnTensorDescriptor_t x, size_t *bytes) {
  *bytes = 0;
  return CUDNN_STATUS_SUCCESS;
}

// The real library would read through the handle in these, and crash.

#define REFUSES(name) STUB(name, return CUDNN_STATUS_NOT_SUPPORTED)
REFUSES(cudnnGetCTCLossWorkspaceSize)
REFUSES(cudnnGetCTCLossWorkspaceSize_v8)
REFUSES(cudnnGetConvolutionForwardAlgorithm_v7)
REFUSES(cudnnGetConvolutionForwardWorkspaceSize)
REFUSES(cudnnFindConvolutionForwardAlgorithmEx)
LAUNCHES(cudnnSpatialTfGridGeneratorForward)
LAUNCHES(cudnnSpatialTfGridGeneratorBackward)
LAUNCHES(cudnnSpatialTfSamplerForward)
LAUNCHES(cudnnSpatialTfSamplerBackward)
