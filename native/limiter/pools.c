/* Hooks for memory that outlives its context: pools, graph nodes and virtual memory. */
#include "memory.h"
#include "share.h"

static bool find_device(CUstream stream, CUdevice *device)
{
    CUcontext context;
    if (real.cuStreamGetCtx(stream, &context) != CUDA_SUCCESS ||
        real.cuCtxPushCurrent_v2(context) != CUDA_SUCCESS)
        return false;
    CUresult result = real.cuCtxGetDevice(device);
    real.cuCtxPopCurrent_v2(&context);
    return result == CUDA_SUCCESS;
}

/* The pool says which card, or else the stream does. The current context need not be theirs. */
static struct holding *reserve_from(CUmemoryPool pool, CUstream stream, uint64_t bytes)
{
    struct holding known;
    CUdevice device;
    if (pool && holdings_peek(POOL, (uint64_t)pool, &known))
        return known.card == NO_CARD ? holdings_note(POINTER)
                                     : holdings_reserve(POINTER, known.card, bytes, NULL);
    return find_device(stream, &device)
               ? holdings_reserve(POINTER, card_of_device(device), bytes, NULL)
               : holdings_note(POINTER);
}

#define STREAM_ORDERED(suffix) \
    CUresult cuMemAllocAsync##suffix(CUdeviceptr *pointer, size_t bytes, CUstream stream) \
    { \
        ALLOCATE(reserve_from(NULL, stream, bytes), \
                 real.cuMemAllocAsync##suffix(pointer, bytes, stream), *pointer); \
    } \
    CUresult cuMemAllocFromPoolAsync##suffix(CUdeviceptr *pointer, size_t bytes, \
                                             CUmemoryPool pool, CUstream stream) \
    { \
        ALLOCATE(reserve_from(pool, stream, bytes), \
                 real.cuMemAllocFromPoolAsync##suffix(pointer, bytes, pool, stream), *pointer); \
    } \
    CUresult cuMemFreeAsync##suffix(CUdeviceptr pointer, CUstream stream) \
    { \
        RELEASE(POINTER, pointer, real.cuMemFreeAsync##suffix(pointer, stream)); \
    }
STREAM_ORDERED()
STREAM_ORDERED(_ptsz)

/* Reserving nothing finds the pool's card, and refuses one that is not the share's. */
CUresult cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *properties)
{
    ALLOCATE(reserve_at(POOL, 0, properties ? properties->location : (CUmemLocation){0}),
             real.cuMemPoolCreate(pool, properties), *pool);
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool *pool, CUdevice device)
{
    CUresult result = real.cuDeviceGetDefaultMemPool(pool, device);
    int card = result == CUDA_SUCCESS ? card_of_device(device) : NO_CARD;
    struct holding *holding = card == NO_CARD ? NULL : holdings_note(POOL);
    if (!holding)
        return result;
    holding->card = card;
    return holdings_settle(holding, result, (uint64_t)*pool);
}

CUresult cuMemPoolDestroy(CUmemoryPool pool)
{
    RELEASE(POOL, pool, real.cuMemPoolDestroy(pool));
}

/* A graph's memory is charged from the adding of its node until that of its free. */
static struct holding *reserve_node(const CUDA_MEM_ALLOC_NODE_PARAMS *node)
{
    return node ? reserve_at(POINTER, node->bytesize, node->poolProps.location)
                : holdings_note(POINTER);
}

CUresult cuGraphAddMemAllocNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                                size_t count, CUDA_MEM_ALLOC_NODE_PARAMS *allocation)
{
    ALLOCATE(reserve_node(allocation),
             real.cuGraphAddMemAllocNode(node, graph, after, count, allocation), allocation->dptr);
}

CUresult cuGraphAddMemFreeNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                               size_t count, CUdeviceptr pointer)
{
    RELEASE(POINTER, pointer, real.cuGraphAddMemFreeNode(node, graph, after, count, pointer));
}

#define ADD_ANY_NODE(call) \
    if (any && any->type == CU_GRAPH_NODE_TYPE_MEM_ALLOC) { \
        ALLOCATE(reserve_node(&any->alloc), call, any->alloc.dptr); \
    } \
    if (any && any->type == CU_GRAPH_NODE_TYPE_MEM_FREE) { \
        RELEASE(POINTER, any->free.dptr, call); \
    } \
    return call

CUresult cuGraphAddNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *after, size_t count,
                        CUgraphNodeParams *any)
{
    ADD_ANY_NODE(real.cuGraphAddNode(node, graph, after, count, any));
}

CUresult cuGraphAddNode_v2(CUgraphNode *node, CUgraph graph, const CUgraphNode *after,
                           const CUgraphEdgeData *edges, size_t count, CUgraphNodeParams *any)
{
    ADD_ANY_NODE(real.cuGraphAddNode_v2(node, graph, after, edges, count, any));
}

/* Virtual memory is freed only when its last reference and its last mapping have both gone. */
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags)
{
    ALLOCATE(reserve_at(HANDLE, bytes, properties ? properties->location : (CUmemLocation){0}),
             real.cuMemCreate(handle, bytes, properties, flags), *handle);
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address)
{
    CUresult result = real.cuMemRetainAllocationHandle(handle, address);
    if (result == CUDA_SUCCESS)
        holdings_add_user(*handle);
    return result;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    struct holding *last = holdings_drop_user(handle);
    CUresult result = real.cuMemRelease(handle);
    if (!last && result != CUDA_SUCCESS)
        holdings_add_user(handle);
    return holdings_release(last, result);
}

CUresult cuMemMap(CUdeviceptr start, size_t bytes, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags)
{
    struct holding *mapping = holdings_note(MAPPING);
    if (!mapping)
        return CUDA_ERROR_OUT_OF_MEMORY;
    mapping->bytes = bytes, mapping->handle = handle;
    CUresult result = real.cuMemMap(start, bytes, offset, handle, flags);
    if (result == CUDA_SUCCESS)
        holdings_add_user(handle);
    return holdings_settle(mapping, result, start);
}

/* One call may end several mappings that lie side by side. */
CUresult cuMemUnmap(CUdeviceptr start, size_t bytes)
{
    struct holding *ended = NULL, *mapping;
    for (uint64_t at = start; at - start < bytes && (mapping = holdings_take(MAPPING, at));) {
        at += mapping->bytes;
        mapping->next = ended, ended = mapping;
        mapping->last_of = holdings_drop_user(mapping->handle);
    }
    CUresult result = real.cuMemUnmap(start, bytes);
    while ((mapping = ended)) {
        ended = mapping->next;
        if (!mapping->last_of && result != CUDA_SUCCESS)
            holdings_add_user(mapping->handle);
        holdings_release(mapping->last_of, result);
        holdings_release(mapping, result);
    }
    return result;
}
