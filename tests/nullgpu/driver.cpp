// CUDA's driver, through which Triton and Inductor load and launch their kernels.
#include <cuda.h>

#include "card.h"

namespace {

template <class Value, class Given>
CUresult give(Value* result, Given value) {
  *result = value;
  return CUDA_SUCCESS;
}

CUresult launch() {
  ++null_counters.launches;
  return CUDA_SUCCESS;
}

}  // namespace

CUresult cuDriverGetVersion(int* version) { return give(version, CUDA_VERSION); }
CUresult cuGetErrorString(CUresult, const char** text) { return give(text, "an error of the null GPU"); }
CUresult cuDeviceGetCount(int* devices) { return give(devices, 1); }
CUresult cuDeviceGet(CUdevice* device, int) { return give(device, 0); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return give(value, attribute_of_card(which)); }
CUresult cuCtxGetDevice(CUdevice* device) { return give(device, 0); }
// NVRTC asks for the driver's private functions, and does without them.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuCtxGetCurrent(CUcontext* context) {
  static const auto only = new_handle<CUcontext>();
  return give(context, only);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, 1);
}

CUresult cuModuleLoad(CUmodule* module, const char*) { return give(module, new_handle<CUmodule>()); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return give(module, new_handle<CUmodule>()); }
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char*) { return give(kernel, new_handle<CUfunction>()); }

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return give(value, 1024);
  return give(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

// Triton's launcher finds out by this that it was given a tensor of the CPU.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  Memory memory = memory_at(reinterpret_cast<void*>(address));
  if (address && memory == Memory::pageable) return CUDA_ERROR_INVALID_VALUE;
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return give(static_cast<CUdeviceptr*>(value), address);
  if (which != CU_POINTER_ATTRIBUTE_MEMORY_TYPE) return CUDA_SUCCESS;
  return give(static_cast<unsigned*>(value), memory == Memory::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* which, void** values, CUdeviceptr address) {
  for (unsigned index = 0; index < count; ++index) cuPointerGetAttribute(values[index], which[index], address);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig*, CUfunction, void**, void**) { return launch(); }

CUresult cuLaunchKernel(CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, CUstream,
                        void**, void**) {
  return launch();
}
