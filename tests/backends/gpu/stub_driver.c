/* A driver that records what it is asked. The vendor's own header checks each prototype. */
#include <stdint.h>
#include <string.h>

int current = 7, failure, shared_allowed;
char image[4], entry[64];
uint64_t launch[16]; /* device, grid, block, shared memory, stream, and then the first arguments */

static int record(unsigned *sizes, void *stream, void **arguments) {
    launch[0] = current;
    for (int i = 0; i < 7; i++) launch[1 + i] = sizes[i];
    launch[8] = (uint64_t)stream;
    for (int i = 0; i < 6; i++) memcpy(&launch[9 + i], arguments[i], 8);
    return failure;
}

#define LAUNCH(function_type, stream_type)                                                     \
    (function_type f, unsigned x, unsigned y, unsigned z, unsigned a, unsigned b, unsigned c,   \
     unsigned shared, stream_type stream, void **arguments, void **extra) {                     \
        unsigned sizes[] = {x, y, z, a, b, c, shared};                                          \
        return (uint64_t)f != 0xF00000000 || extra ? 1 : record(sizes, stream, arguments);      \
    }
#define LOAD(module_type)                                                                      \
    (module_type *module, const void *code) {                                                  \
        memcpy(image, code, 4);                                                                \
        *module = (module_type)0xE00000000;                                                    \
        return 0;                                                                              \
    }
#define FIND(function_type, module_type)                                                       \
    (function_type *f, module_type module, const char *name) {                                 \
        strncpy(entry, name, 63);                                                              \
        *f = (function_type)0xF00000000;                                                       \
        return (uint64_t)module != 0xE00000000;                                                \
    }

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
hipError_t hipGetDevice(int *device) { *device = current; return 0; }
hipError_t hipSetDevice(int device) { current = device; return 0; }
const char *hipGetErrorString(hipError_t status) { return "out of luck"; }
hipError_t hipModuleLoadData LOAD(hipModule_t)
hipError_t hipModuleGetFunction FIND(hipFunction_t, hipModule_t)
hipError_t hipModuleLaunchKernel LAUNCH(hipFunction_t, hipStream_t)
#else
#include <cuda.h>
static int earlier;
CUresult cuInit(unsigned flags) { return flags; }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(0xC00000000 + device);
    return 0;
}
CUresult cuCtxPushCurrent(CUcontext context) {
    earlier = current, current = (uint64_t)context - 0xC00000000;
    return (uint64_t)context >> 32 != 0xC;
}
CUresult cuCtxPopCurrent(CUcontext *context) { current = earlier; return 0; }
CUresult cuGetErrorString(CUresult status, const char **text) { *text = "out of luck"; return 0; }
CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
    shared_allowed = value;
    return attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
}
CUresult cuModuleLoadData LOAD(CUmodule)
CUresult cuModuleGetFunction FIND(CUfunction, CUmodule)
CUresult cuLaunchKernel LAUNCH(CUfunction, CUstream)
#endif
