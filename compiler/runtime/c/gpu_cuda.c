/* The launcher for NVIDIA's driver API. It needs no CUDA toolkit, and nothing newer than CUDA 7. */
#include "errors.h"
#include "gpu.h"
#include "libc.h"

#define FUNCTIONS(F)                                                                                              \
  F(cuInit, unsigned)                                                                                             \
  F(cuGetErrorString, int, const char**)                                                                          \
  F(cuDeviceGet, int*, int)                                                                                       \
  F(cuDevicePrimaryCtxRetain, void**, int)                                                                        \
  F(cuDevicePrimaryCtxRelease, int)                                                                               \
  F(cuCtxPushCurrent_v2, void*)                                                                                   \
  F(cuCtxPopCurrent_v2, void**)                                                                                   \
  F(cuStreamCreate, void**, unsigned)                                                                             \
  F(cuStreamSynchronize, void*)                                                                                   \
  F(cuStreamDestroy_v2, void*)                                                                                    \
  F(cuModuleLoadData, void**, const void*)                                                                        \
  F(cuModuleGetFunction, void**, void*, const char*)                                                              \
  F(cuModuleUnload, void*)                                                                                        \
  F(cuMemAlloc_v2, uint64_t*, size_t)                                                                             \
  F(cuMemFree_v2, uint64_t)                                                                                       \
  F(cuMemAllocHost_v2, void**, size_t)                                                                            \
  F(cuMemFreeHost, void*)                                                                                         \
  F(cuMemcpyHtoDAsync_v2, uint64_t, const void*, size_t, void*)                                                   \
  F(cuMemcpyDtoHAsync_v2, void*, uint64_t, size_t, void*)                                                         \
  F(cuLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**)
/* Graphs came with CUDA 10. */
#define GRAPH_FUNCTIONS(F)                                                  \
  F(cuGraphCreate, void**, unsigned)                                        \
  F(cuGraphDestroy, void*)                                                  \
  F(cuGraphAddKernelNode, void**, void*, void**, size_t, const kernel_node*) \
  F(cuGraphInstantiate, void**, void*, void**, char*, size_t)               \
  F(cuGraphLaunch, void*, void*)                                            \
  F(cuGraphExecDestroy, void*)
#define COUNT(name, ...) +1
#define MEMBER(name, ...) int (*name)(__VA_ARGS__);
#define SYMBOL(name, ...) #name,
#define CALL(name, ...) check(cuda, cuda->api.name(__VA_ARGS__), "CUDA failed in " #name)
#define NON_BLOCKING 1

typedef struct {
  void* function;
  unsigned groups[3], threads[3], shared_bytes;
  void **arguments, **extra;
} kernel_node;

typedef struct {
  struct {
    FUNCTIONS(MEMBER)
    GRAPH_FUNCTIONS(MEMBER)
  } api;
  int device;
  void *context, *stream, *module, **kernels;
  void *graph, *last_node; /* while recording */
} cuda_state;

enum { CUDA_ERROR_OUT_OF_MEMORY = 2 };

static int check(cuda_state* cuda, int status, const char* what) {
  if (!status) return 0;
  const char* reason = NULL;
  cuda->api.cuGetErrorString(status, &reason);
  enum NeoStatus kind = status == CUDA_ERROR_OUT_OF_MEMORY ? NEO_NO_RESOURCES : NEO_SYSTEM_FAILURE;
  return neo_fail(kind, "%s: %s (error %d).", what, reason ? reason : "no reason is given", status);
}

static void attach(void* state, int yes) {
  cuda_state* cuda = state;
  void* previous;
  if (cuda->context) yes ? cuda->api.cuCtxPushCurrent_v2(cuda->context) : cuda->api.cuCtxPopCurrent_v2(&previous);
}

/* Machine code comes first. Another GPU, or an older driver, refuses it and compiles the PTX that follows. */
static int load_kernels(cuda_state* cuda, const neo_gpu_code* code) {
  int status = 0;
  for (const char* const* image = code->images; *image; image++) {
    void* module;
    if ((status = cuda->api.cuModuleLoadData(&module, *image))) continue;
    cuda->module = module;
    break;
  }
  if (check(cuda, status, "This GPU or its driver cannot load the model's kernels")) return -1;
  if (!(cuda->kernels = calloc(code->kernel_count + 1, sizeof(void*)))) return neo_out_of_memory();
  for (int i = 0; i < code->kernel_count; i++)
    if (CALL(cuModuleGetFunction, &cuda->kernels[i], cuda->module, code->kernel_names[i])) return -1;
  return CALL(cuStreamCreate, &cuda->stream, NON_BLOCKING);
}

static int open_cuda(void* state, const neo_gpu_code* code, int index) {
  static const char *const names[] = {"libcuda.so.1", NULL}, *const symbols[] = {FUNCTIONS(SYMBOL) GRAPH_FUNCTIONS(SYMBOL) NULL};
  cuda_state* cuda = state;
  if (neo_open_driver("CUDA", names, symbols, 0 FUNCTIONS(COUNT), &cuda->api) ||
      check(cuda, cuda->api.cuInit(0), "There is no CUDA device") ||
      check(cuda, cuda->api.cuDeviceGet(&cuda->device, index), "There is no CUDA device with that number") ||
      CALL(cuDevicePrimaryCtxRetain, &cuda->context, cuda->device))
    return -1;
  attach(cuda, 1);
  int status = load_kernels(cuda, code);
  attach(cuda, 0);
  return status;
}

static void close_cuda(void* state) {
  cuda_state* cuda = state;
  attach(cuda, 1);
  if (cuda->stream) cuda->api.cuStreamDestroy_v2(cuda->stream);
  if (cuda->module) cuda->api.cuModuleUnload(cuda->module);
  attach(cuda, 0);
  if (cuda->context) cuda->api.cuDevicePrimaryCtxRelease(cuda->device);
  free(cuda->kernels);
}

static int allocate(void* state, neo_gpu_memory* memory, size_t bytes) {
  cuda_state* cuda = state;
  return CALL(cuMemAlloc_v2, &memory->cuda, bytes);
}

static void release(void* state, neo_gpu_memory memory) { ((cuda_state*)state)->api.cuMemFree_v2(memory.cuda); }

static int wait_for_work(void* state) {
  cuda_state* cuda = state;
  return CALL(cuStreamSynchronize, cuda->stream);
}

static int write_memory(void* state, neo_gpu_memory memory, const void* data, size_t bytes) {
  cuda_state* cuda = state;
  return CALL(cuMemcpyHtoDAsync_v2, memory.cuda, data, bytes, cuda->stream);
}

static int read_memory(void* state, void* data, neo_gpu_memory memory, size_t offset, size_t bytes) {
  cuda_state* cuda = state;
  return CALL(cuMemcpyDtoHAsync_v2, data, memory.cuda + offset, bytes, cuda->stream);
}

static int allocate_host(void* state, void** memory, size_t bytes) {
  cuda_state* cuda = state;
  return CALL(cuMemAllocHost_v2, memory, bytes);
}

static void release_host(void* state, void* memory) { ((cuda_state*)state)->api.cuMemFreeHost(memory); }

/* The graph is built node by node. Capturing a stream would make some calls in the process's other threads fail. */
static int add_node(cuda_state* cuda, const kernel_node* node) {
  void* previous = cuda->last_node;
  return CALL(cuGraphAddKernelNode, &cuda->last_node, cuda->graph, previous ? &previous : NULL, previous != NULL, node);
}

static int launch(void* state, int kernel, size_t groups, size_t threads, void** arguments, const size_t* sizes, int count) {
  cuda_state* cuda = state;
  (void)sizes, (void)count;
  if (cuda->graph) return add_node(cuda, &(kernel_node){cuda->kernels[kernel], {groups, 1, 1}, {threads, 1, 1}, 0, arguments, NULL});
  return CALL(cuLaunchKernel, cuda->kernels[kernel], groups, 1, 1, threads, 1, 1, 0, cuda->stream, arguments, NULL);
}

static bool record(void* state) {
  cuda_state* cuda = state;
  cuda->last_node = NULL;
  return cuda->api.cuGraphCreate && !cuda->api.cuGraphCreate(&cuda->graph, 0);
}

static int stop(void* state, void** recording) {
  cuda_state* cuda = state;
  int status = recording ? CALL(cuGraphInstantiate, recording, cuda->graph, NULL, NULL, 0) : 0;
  cuda->api.cuGraphDestroy(cuda->graph);
  cuda->graph = NULL;
  return status;
}

static int replay(void* state, void* recording) {
  cuda_state* cuda = state;
  return CALL(cuGraphLaunch, recording, cuda->stream);
}

static void forget(void* state, void* recording) { ((cuda_state*)state)->api.cuGraphExecDestroy(recording); }

const neo_launcher neo_cuda_launcher = {
    sizeof(cuda_state), sizeof(uint64_t), open_cuda, close_cuda, attach, allocate, release, write_memory, read_memory,
    launch, wait_for_work, allocate_host, release_host, record, stop, replay, forget,
};
