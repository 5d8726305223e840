// CUDA's runtime, but for memory: one card, whose streams, events, graphs and kernels do nothing.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>

#include "card.h"

Card null_card;
Counters null_counters;

namespace {

constexpr int RESERVED_SHARED_BYTES = 1024;  // CUDA keeps this much of a processor's shared memory for each block.
std::atomic<unsigned long long> captures{0};
std::atomic<cudaStreamCaptureStatus> capture_status{cudaStreamCaptureStatusNone};

template <class Value, class Given>
cudaError_t give(Value* result, Given value) {
  if (result) *result = value;
  return cudaSuccess;
}

template <class Handle>
cudaError_t create(Handle* result) {
  return give(result, new_handle<Handle>());
}

cudaError_t count(std::atomic<int64_t>& counter) {
  ++counter;
  return cudaSuccess;
}

}  // namespace

int attribute_of_card(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return null_card.major;
    case cudaDevAttrComputeCapabilityMinor: return null_card.minor;
    case cudaDevAttrMultiProcessorCount: return null_card.processors;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return null_card.threads_per_processor;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return null_card.shared_bytes;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return null_card.shared_bytes - RESERVED_SHARED_BYTES;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrL2CacheSize: return null_card.l2_bytes;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return UINT16_MAX;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 64 << 10;
    // Inductor divides by these to estimate times, and no figure of the null GPU depends on them.
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 2'000'000;
    case cudaDevAttrGlobalMemoryBusWidth: return 4096;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int) {
  *card = {};
  std::strcpy(card->name, null_card.name);
  card->totalGlobalMem = null_card.capacity;
  card->major = null_card.major;
  card->minor = null_card.minor;
  card->multiProcessorCount = null_card.processors;
  card->maxThreadsPerMultiProcessor = null_card.threads_per_processor;
  card->sharedMemPerMultiprocessor = null_card.shared_bytes;
  card->l2CacheSize = null_card.l2_bytes;
  card->sharedMemPerBlock = attribute_of_card(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute_of_card(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->warpSize = attribute_of_card(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute_of_card(cudaDevAttrMaxThreadsPerBlock);
  card->maxBlocksPerMultiProcessor = attribute_of_card(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = card->regsPerMultiprocessor = attribute_of_card(cudaDevAttrMaxRegistersPerBlock);
  card->memoryBusWidth = attribute_of_card(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; ++axis) {
    card->maxThreadsDim[axis] = attribute_of_card(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute_of_card(cudaDevAttrMaxGridDimX + axis);
  }
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return give(value, attribute_of_card(which)); }
cudaError_t cudaGetDeviceCount(int* devices) { return give(devices, 1); }
cudaError_t cudaGetDevice(int* device) { return give(device, 0); }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorOfTheNullGpu"; }

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the null GPU";
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  return give(status, *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  give(least, 0);
  return give(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return count(null_counters.waits); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return count(null_counters.waits); }
cudaError_t cudaDeviceSynchronize() { return count(null_counters.waits); }
// A tuner repeats a kernel until enough time has passed, so a long time keeps tuning short.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) { return give(milliseconds, 10); }

cudaError_t cudaStreamBeginCapture(cudaStream_t, cudaStreamCaptureMode) {
  ++captures;
  capture_status = cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  capture_status = cudaStreamCaptureStatusNone;
  return create(graph);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  give(id, captures.load());
  give(dependencies, 0);
  create(graph);
  return give(status, capture_status.load());
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, capture_status.load());
}

cudaError_t cudaGraphGetNodes(cudaGraph_t, cudaGraphNode_t*, size_t* nodes) { return give(nodes, 1); }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) { return create(graph); }
cudaError_t cudaGraphLaunch(cudaGraphExec_t, cudaStream_t) { return count(null_counters.launches); }

// CUB and attention choose their algorithms, and so their temporaries, by the version that a kernel was built for.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = null_card.major == 8 ? 86 : 10 * null_card.major;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return give(blocks, 2);
}

cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return count(null_counters.launches); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return count(null_counters.launches); }

// nvcc writes calls of these two into torch's libraries, and no public header declares them.
extern "C" cudaError_t __cudaLaunchKernel() { return count(null_counters.launches); }
extern "C" void** __cudaRegisterFatBinary(void*) { return new void*{}; }
