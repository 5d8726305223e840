// cuBLAS and cuDNN. They accept every call, and ask for no workspace.
#include <cudnn.h>

#include "card.h"

// cuBLAS's functions are declared here without the arguments that they ignore. Its status of success is 0.
#define PRODUCT(name)         \
  extern "C" int name() {     \
    ++null_counters.launches; \
    return 0;                 \
  }
PRODUCT(cublasGemmEx)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasLtMatmul)
PRODUCT(cublasSgemm_v2)
PRODUCT(cublasSgemmStridedBatched)

extern "C" int cublasCreate_v2(void** handle) {
  *handle = new_handle<void*>();
  return 0;
}

extern "C" int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

namespace {

template <class Value, class Given>
cudnnStatus_t give(Value* result, Given value) {
  if (result) *result = value;
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) { return give(handle, new_handle<cudnnHandle_t>()); }
cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) { return give(stream, nullptr); }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t, cudnnBackendDescriptor_t* descriptor) {
  return give(descriptor, new_handle<cudnnBackendDescriptor_t>());
}

// Each graph has one engine. A single number is 0, a single descriptor stays as it was made, and any list is empty.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t* found, void* values) {
  bool is_single = wanted == 1 && (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_BACKEND_DESCRIPTOR);
  if (type == CUDNN_TYPE_INT64 && wanted) give(static_cast<int64_t*>(values), 0);
  if (type == CUDNN_TYPE_INT32 && wanted) give(static_cast<int32_t*>(values), 0);
  return give(found, is_single || name == CUDNN_ATTR_ENGINEHEUR_RESULTS);
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
  ++null_counters.launches;
  return CUDNN_STATUS_SUCCESS;
}

using Tensor = cudnnTensorDescriptor_t;

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                       cudnnBatchNormOps_t, Tensor, Tensor, Tensor,
                                                                       Tensor, cudnnActivationDescriptor_t, size_t* size) {
  return give(size, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t,
                                                                Tensor, Tensor, Tensor, Tensor, Tensor, Tensor,
                                                                cudnnActivationDescriptor_t, size_t* size) {
  return give(size, 0);
}

cudnnStatus_t cudnnGetBatchNormalizationTrainingExReserveSpaceSize(cudnnHandle_t, cudnnBatchNormMode_t,
                                                                   cudnnBatchNormOps_t, cudnnActivationDescriptor_t,
                                                                   Tensor, size_t* size) {
  return give(size, 0);
}
