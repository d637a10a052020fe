/* The parts of NVIDIA's driver API that the library uses, so that it builds without cuda.h. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef int CUresult;
typedef void *CUcontext;
typedef uint64_t CUdeviceptr, CUhandle;
typedef struct { int type, id; } CUlocation;
typedef struct { CUlocation location; int flags; } CUaccess;
typedef struct { char bytes[64]; } CUipcHandle;
typedef struct {
    int type, handle_types;
    CUlocation location;
    void *win32;
    uint8_t compression, rdma;
    uint16_t usage;
    uint32_t reserved;
} CUproperties;

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201 };
enum { OPERATING_SYSTEM = 304, INVALID_HANDLE = 400, NOT_READY = 600, NOT_SUPPORTED = 801 };
enum { PINNED = 1, ON_DEVICE = 1, DESCRIPTOR = 1, READ_WRITE = 3, SUPPORTS_RDMA = 110 };

#define DRIVER_FUNCTIONS(X)                                                                        \
    X(cuGetProcAddress, const char *, void **, int, uint64_t)                                      \
    X(cuGetProcAddress_v2, const char *, void **, int, uint64_t, int *)                            \
    X(cuDeviceGetCount, int *)                                                                     \
    X(cuDeviceGetAttribute, int *, int, int)                                                       \
    X(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                                          \
    X(cuDevicePrimaryCtxRetain, CUcontext *, int)                                                  \
    X(cuDevicePrimaryCtxRelease_v2, int)                                                           \
    X(cuCtxGetCurrent, CUcontext *)                                                                \
    X(cuCtxSetCurrent, CUcontext)                                                                  \
    X(cuCtxGetDevice, int *)                                                                       \
    X(cuCtxSynchronize, void)                                                                      \
    X(cuMemAlloc_v2, CUdeviceptr *, size_t)                                                        \
    X(cuMemFree_v2, CUdeviceptr)                                                                   \
    X(cuMemAddressReserve, CUdeviceptr *, size_t, size_t, CUdeviceptr, uint64_t)                   \
    X(cuMemAddressFree, CUdeviceptr, size_t)                                                       \
    X(cuMemCreate, CUhandle *, size_t, const CUproperties *, uint64_t)                             \
    X(cuMemRelease, CUhandle)                                                                      \
    X(cuMemMap, CUdeviceptr, size_t, size_t, CUhandle, uint64_t)                                   \
    X(cuMemUnmap, CUdeviceptr, size_t)                                                             \
    X(cuMemSetAccess, CUdeviceptr, size_t, const CUaccess *, size_t)                               \
    X(cuMemGetAccess, uint64_t *, const CUlocation *, CUdeviceptr)                                 \
    X(cuMemRetainAllocationHandle, CUhandle *, void *)                                             \
    X(cuMemGetAllocationPropertiesFromHandle, CUproperties *, CUhandle)                            \
    X(cuMemExportToShareableHandle, void *, CUhandle, int, uint64_t)                               \
    X(cuMemImportFromShareableHandle, CUhandle *, void *, int)                                     \
    X(cuIpcGetMemHandle, CUipcHandle *, CUdeviceptr)                                               \
    X(cuIpcOpenMemHandle_v2, CUdeviceptr *, CUipcHandle, unsigned)                                 \
    X(cuIpcCloseMemHandle, CUdeviceptr)

#define AS_POINTER(name, ...) CUresult (*name)(__VA_ARGS__);
struct driver { DRIVER_FUNCTIONS(AS_POINTER) };

/* The driver's own functions, or NULL while the job has not loaded a driver that has them all. */
const struct driver *driver(void);

/* Call the driver's own function. */
#define CU(name, ...) (driver() ? driver()->name(__VA_ARGS__) : NOT_INITIALIZED)

/* A function of ours that the dynamic linker binds the job to, in place of the driver's. */
#define EXPORTED __attribute__((visibility("default")))
#define AS_DECLARATION(name, ...) EXPORTED CUresult name(__VA_ARGS__);
DRIVER_FUNCTIONS(AS_DECLARATION)
