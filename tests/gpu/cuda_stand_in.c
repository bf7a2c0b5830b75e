/* A libcuda.so.1 that prints each call, keeps "device" memory on the heap, and runs no kernel.
 * STAND_IN_FAILS names a function that fails; STAND_IN_OLD makes it refuse machine code, as an old driver does. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int depth;

static int called(const char* name, long long detail, int needs_context) {
  printf("%s %lld\n", name, detail);
  fflush(stdout);
  if (needs_context && depth < 1) abort();
  return getenv("STAND_IN_FAILS") && !strcmp(getenv("STAND_IN_FAILS"), name) ? 2 : 0;
}

#define ANYWHERE(detail) called(__func__, detail, 0)
#define IN_CONTEXT(detail) called(__func__, detail, 1)
#define GIVING(out, status) ((status) ? 2 : (*(out) = &depth, 0))

int cuInit(unsigned flags) { return ANYWHERE(flags); }
int cuGetErrorString(int status, const char** text) { return *text = "out of memory", 0; }
int cuDeviceGet(int* device, int index) { return *device = index, ANYWHERE(index); }
int cuDevicePrimaryCtxRetain(void** context, int device) { return GIVING(context, ANYWHERE(device)); }
int cuDevicePrimaryCtxRelease(int device) { return ANYWHERE(depth); }
int cuCtxPushCurrent_v2(void* context) { return depth++, 0; }
int cuCtxPopCurrent_v2(void** context) { return depth--, 0; }
int cuStreamCreate(void** stream, unsigned flags) { return GIVING(stream, IN_CONTEXT(flags)); }
int cuStreamSynchronize(void* stream) { return IN_CONTEXT(0); }
int cuStreamDestroy_v2(void* stream) { return IN_CONTEXT(0); }
int cuModuleGetFunction(void** function, void* module, const char* name) { return GIVING(function, IN_CONTEXT(0)); }
int cuModuleUnload(void* module) { return IN_CONTEXT(0); }
int cuMemFree_v2(uint64_t memory) { return free((void*)memory), IN_CONTEXT(0); }
int cuMemAlloc_v2(uint64_t* memory, size_t bytes) { return IN_CONTEXT(bytes) ? 2 : (*memory = (uint64_t)calloc(bytes, 1), 0); }

int cuMemAllocHost_v2(void** memory, size_t bytes) { return IN_CONTEXT(bytes) ? 2 : (*memory = malloc(bytes), 0); }
int cuMemFreeHost(void* memory) { return free(memory), IN_CONTEXT(0); }

#ifndef BEFORE_GRAPHS
int cuGraphCreate(void** graph, unsigned flags) { return GIVING(graph, IN_CONTEXT(0)); }
int cuGraphDestroy(void* graph) { return IN_CONTEXT(0); }
int cuGraphAddKernelNode(void** node, void* graph, void** after, size_t count, void* kernel) { return GIVING(node, IN_CONTEXT(count)); }
int cuGraphInstantiate(void** made, void* graph, void** node, char* log, size_t bytes) { return GIVING(made, IN_CONTEXT(0)); }
int cuGraphLaunch(void* made, void* stream) { return IN_CONTEXT(0); }
int cuGraphExecDestroy(void* made) { return IN_CONTEXT(0); }
#endif

int cuModuleLoadData(void** module, const char* image) {
  int machine_code = !memcmp(image, "\177ELF", 4);
  if (!machine_code && !strstr(image, ".version 6.0")) abort();
  return GIVING(module, IN_CONTEXT(machine_code) || (machine_code && getenv("STAND_IN_OLD")));
}

int cuMemcpyHtoDAsync_v2(uint64_t to, const void* from, size_t bytes, void* stream) {
  return memcpy((void*)to, from, bytes), IN_CONTEXT(bytes);
}

int cuMemcpyDtoHAsync_v2(void* to, uint64_t from, size_t bytes, void* stream) {
  return memcpy(to, (void*)from, bytes), IN_CONTEXT(bytes);
}

/* The detail is the first float of the kernel's first tensor. */
int cuLaunchKernel(void* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned ty, unsigned tz,
                   unsigned shared, void* stream, void** arguments, void** extra) {
  printf("threads %u\n", x * y * z * threads * ty * tz);
  return IN_CONTEXT(*(float*)(*(uint64_t*)arguments[0] + *(int64_t*)arguments[1]));
}
