/* Hooks for linear memory and arrays, and for the calls that tell how much there is. */
#include "memory.h"

#include "share.h"

struct holding *reserve_here(enum kind kind, uint64_t bytes)
{
    CUcontext context;
    CUdevice device;
    if (real.cuCtxGetCurrent(&context) != CUDA_SUCCESS ||
        real.cuCtxGetDevice(&device) != CUDA_SUCCESS)
        return holdings_note(kind);
    return holdings_reserve(kind, card_of_device(device), bytes, context);
}

struct holding *reserve_at(enum kind kind, uint64_t bytes, CUmemLocation location)
{
    if (location.type != CU_MEM_LOCATION_TYPE_DEVICE)
        return holdings_note(kind);
    return holdings_reserve(kind, card_of_device(location.id), bytes, NULL);
}

static size_t at_most(size_t value, uint64_t limit)
{
    return value < limit ? value : limit;
}

CUresult cuDeviceTotalMem_v2(size_t *total, CUdevice device)
{
    CUresult result = real.cuDeviceTotalMem_v2(total, device);
    if (result == CUDA_SUCCESS)
        *total = card_of_device(device) == NO_CARD ? 0 : at_most(*total, limits->memory);
    return result;
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total)
{
    CUdevice device;
    CUresult result = real.cuMemGetInfo_v2(available, total);
    if (result != CUDA_SUCCESS || (result = real.cuCtxGetDevice(&device)) != CUDA_SUCCESS)
        return result;
    int card = card_of_device(device);
    uint64_t cap = card == NO_CARD ? 0 : limits->memory;
    uint64_t used = card == NO_CARD ? 0 : share_memory_used(card);
    if (available)
        *available = at_most(*available, cap - at_most(used, cap));
    if (total)
        *total = at_most(*total, cap);
    return result;
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes)
{
    ALLOCATE(reserve_here(POINTER, bytes), real.cuMemAlloc_v2(pointer, bytes), *pointer);
}

CUresult cuMemAllocManaged(CUdeviceptr *pointer, size_t bytes, unsigned flags)
{
    ALLOCATE(reserve_here(POINTER, bytes), real.cuMemAllocManaged(pointer, bytes, flags), *pointer);
}

/* Only the driver knows the pitch, so the padding is reserved afterwards. */
CUresult cuMemAllocPitch_v2(CUdeviceptr *pointer, size_t *pitch, size_t width, size_t height,
                            unsigned element)
{
    struct holding *holding = reserve_here(POINTER, times(width, height));
    if (!holding)
        return CUDA_ERROR_OUT_OF_MEMORY;
    CUresult result = real.cuMemAllocPitch_v2(pointer, pitch, width, height, element);
    if (result == CUDA_SUCCESS && holding->card != NO_CARD) {
        uint64_t padding = times(*pitch - width, height);
        if (share_reserve(holding->card, padding)) {
            holding->bytes += padding;
        } else {
            real.cuMemFree_v2(*pointer);
            result = CUDA_ERROR_OUT_OF_MEMORY;
        }
    }
    return holdings_settle(holding, result, result == CUDA_SUCCESS ? *pointer : 0);
}

CUresult cuMemFree_v2(CUdeviceptr pointer)
{
    RELEASE(POINTER, pointer, real.cuMemFree_v2(pointer));
}

static uint64_t channel_bytes(int format)
{
    enum { UNSIGNED_8 = 0x01, UNSIGNED_16 = 0x02, SIGNED_8 = 0x08, SIGNED_16 = 0x09, HALF = 0x10 };
    if (format == UNSIGNED_8 || format == SIGNED_8)
        return 1;
    return format == UNSIGNED_16 || format == SIGNED_16 || format == HALF ? 2 : 4;
}

static uint64_t at_level(size_t extent, unsigned level)
{
    return extent >> level ? extent >> level : 1;
}

/* From the shape, since the driver tells an array's size only if its mapping is deferred. */
static uint64_t array_bytes(const CUDA_ARRAY3D_DESCRIPTOR *shape, unsigned levels)
{
    if (!shape || shape->Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING))
        return 0; /* their memory comes from cuMemCreate */
    bool is_layered = shape->Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP);
    uint64_t total = 0, element = channel_bytes(shape->Format) * shape->NumChannels;
    for (unsigned level = 0; level == 0 || (level < levels && level < 64); level++) {
        uint64_t plane = times(at_level(shape->Width, level), at_level(shape->Height, level));
        uint64_t depth = at_level(shape->Depth, is_layered ? 0 : level);
        if (__builtin_add_overflow(total, times(times(plane, depth), element), &total))
            return UINT64_MAX;
    }
    return total;
}

CUresult cuArrayCreate_v2(CUarray *array, const CUDA_ARRAY_DESCRIPTOR *flat)
{
    CUDA_ARRAY3D_DESCRIPTOR shape = {0};
    if (flat)
        shape = (CUDA_ARRAY3D_DESCRIPTOR){flat->Width,  flat->Height,      0,
                                          flat->Format, flat->NumChannels, 0};
    ALLOCATE(reserve_here(ARRAY, array_bytes(&shape, 1)), real.cuArrayCreate_v2(array, flat),
             *array);
}

CUresult cuArray3DCreate_v2(CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape)
{
    ALLOCATE(reserve_here(ARRAY, array_bytes(shape, 1)), real.cuArray3DCreate_v2(array, shape),
             *array);
}

CUresult cuMipmappedArrayCreate(CUmipmappedArray *array, const CUDA_ARRAY3D_DESCRIPTOR *shape,
                                unsigned levels)
{
    ALLOCATE(reserve_here(ARRAY, array_bytes(shape, levels)),
             real.cuMipmappedArrayCreate(array, shape, levels), *array);
}

CUresult cuArrayDestroy(CUarray array)
{
    RELEASE(ARRAY, array, real.cuArrayDestroy(array));
}

CUresult cuMipmappedArrayDestroy(CUmipmappedArray array)
{
    RELEASE(ARRAY, array, real.cuMipmappedArrayDestroy(array));
}

/* The forms from before CUDA 3.2, with 32-bit sizes and pointers. Refusal closes the route. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define REFUSE(name, ...) \
    CUresult name(__VA_ARGS__) \
    { \
        return CUDA_ERROR_NOT_SUPPORTED; \
    }
REFUSE(cuMemAlloc, CUdeviceptr_v1 *pointer, unsigned bytes)
REFUSE(cuMemAllocPitch, CUdeviceptr_v1 *pointer, unsigned *pitch, unsigned width, unsigned height,
       unsigned element)
REFUSE(cuArrayCreate, CUarray *array, const CUDA_ARRAY_DESCRIPTOR_v1 *shape)
REFUSE(cuArray3DCreate, CUarray *array, const CUDA_ARRAY3D_DESCRIPTOR_v1 *shape)
