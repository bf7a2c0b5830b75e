/* The launcher for OpenCL 1.1 and later. The device's driver compiles the kernels' source at load. */
#include "errors.h"
#include "gpu.h"
#include "libc.h"

#define FUNCTIONS(F)                                                                                        \
  F(int, clGetPlatformIDs, unsigned, void**, unsigned*)                                                     \
  F(int, clGetDeviceIDs, void*, uint64_t, unsigned, void**, unsigned*)                                      \
  F(void*, clCreateContext, void*, unsigned, void**, void*, void*, int*)                                    \
  F(void*, clCreateCommandQueue, void*, void*, uint64_t, int*)                                              \
  F(void*, clCreateProgramWithSource, void*, unsigned, const char* const*, const size_t*, int*)             \
  F(int, clBuildProgram, void*, unsigned, void**, const char*, void*, void*)                                \
  F(int, clGetProgramBuildInfo, void*, void*, unsigned, size_t, void*, size_t*)                             \
  F(void*, clCreateKernel, void*, const char*, int*)                                                        \
  F(void*, clCreateBuffer, void*, uint64_t, size_t, void*, int*)                                            \
  F(int, clEnqueueWriteBuffer, void*, void*, unsigned, size_t, size_t, const void*, unsigned, void*, void*) \
  F(int, clEnqueueReadBuffer, void*, void*, unsigned, size_t, size_t, void*, unsigned, void*, void*)        \
  F(int, clSetKernelArg, void*, unsigned, size_t, const void*)                                              \
  F(int, clEnqueueNDRangeKernel, void*, void*, unsigned, void*, size_t*, size_t*, unsigned, void*, void*)   \
  F(int, clFinish, void*)                                                                                   \
  F(int, clReleaseMemObject, void*)                                                                         \
  F(int, clReleaseKernel, void*)                                                                            \
  F(int, clReleaseProgram, void*)                                                                           \
  F(int, clReleaseCommandQueue, void*)                                                                      \
  F(int, clReleaseContext, void*)
#define MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
#define SYMBOL(result, name, ...) #name,
#define CALL(name, ...) check(cl->api.name(__VA_ARGS__), #name)
#define MAKE(object, name, ...) ((object) = cl->api.name(__VA_ARGS__, &cl->status), check(cl->status, #name))

#define DEVICE_TYPE_GPU 4
#define DEVICE_TYPE_ALL 0xFFFFFFFF
#define MEM_READ_WRITE 1
#define PROGRAM_BUILD_LOG 0x1183
#define MAX_FOUND 16

#ifdef __LP64__
#define VENDOR "/vendor/lib64/"
#else
#define VENDOR "/vendor/lib/"
#endif

typedef struct {
  struct {
    FUNCTIONS(MEMBER)
  } api;
  int status;
  void *device, *context, *queue, *program, **kernels;
} opencl_state;

static int check(int status, const char* function) {
  return status ? neo_fail(NEO_SYSTEM_FAILURE, "OpenCL failed in %s, with error %d.", function, status) : 0;
}

/* Devices are numbered across platforms. Those that are not GPUs count only where there is no GPU. */
static int find_device(opencl_state* cl, int index) {
  void *platforms[MAX_FOUND], *devices[MAX_FOUND];
  unsigned platform_count = 0, found = 0;
  if (cl->api.clGetPlatformIDs(MAX_FOUND, platforms, &platform_count)) platform_count = 0;
  for (int any = 0; any < 2 && !found; any++) {
    for (unsigned i = 0, count; i < platform_count && i < MAX_FOUND && found < MAX_FOUND; i++) {
      uint64_t type = any ? DEVICE_TYPE_ALL : DEVICE_TYPE_GPU;
      if (!cl->api.clGetDeviceIDs(platforms[i], type, MAX_FOUND - found, devices + found, &count)) found += count;
    }
  }
  if (index < 0 || index >= MAX_FOUND || (unsigned)index >= found)
    return neo_fail(NEO_SYSTEM_FAILURE, "There is no OpenCL device number %d: the driver lists %u.", index, found);
  cl->device = devices[index];
  return 0;
}

static int build(opencl_state* cl, const neo_gpu_code* code) {
  if (MAKE(cl->program, clCreateProgramWithSource, cl->context, 1, code->images, NULL)) return -1;
  int status = cl->api.clBuildProgram(cl->program, 1, &cl->device, "-w", NULL, NULL);
  if (!status) return 0;
  size_t size = 0;
  cl->api.clGetProgramBuildInfo(cl->program, cl->device, PROGRAM_BUILD_LOG, 0, NULL, &size);
  char* log = calloc(size + 1, 1);
  if (log) cl->api.clGetProgramBuildInfo(cl->program, cl->device, PROGRAM_BUILD_LOG, size, log, NULL);
  neo_fail(NEO_SYSTEM_FAILURE, "The OpenCL driver cannot build the model's kernels (error %d): %.400s", status, log ? log : "");
  free(log);
  return -1;
}

static int open_opencl(void* state, const neo_gpu_code* code, int index) {
  static const char* const symbols[] = {FUNCTIONS(SYMBOL) NULL};
  static const char* const names[] = {
      "libOpenCL.so.1", "libOpenCL.so", "libmali.so", VENDOR "libOpenCL.so", VENDOR "egl/libGLES_mali.so", NULL,
  };
  opencl_state* cl = state;
  if (neo_open_driver("OpenCL", names, symbols, sizeof cl->api / sizeof(void*), &cl->api) || find_device(cl, index) ||
      MAKE(cl->context, clCreateContext, NULL, 1, &cl->device, NULL, NULL) ||
      MAKE(cl->queue, clCreateCommandQueue, cl->context, cl->device, 0) || build(cl, code))
    return -1;
  if (!(cl->kernels = calloc(code->kernel_count + 1, sizeof(void*)))) return neo_out_of_memory();
  for (int i = 0; i < code->kernel_count; i++)
    if (MAKE(cl->kernels[i], clCreateKernel, cl->program, code->kernel_names[i])) return -1;
  return 0;
}

static void close_opencl(void* state) {
  opencl_state* cl = state;
  for (void** kernel = cl->kernels; kernel && *kernel; kernel++) cl->api.clReleaseKernel(*kernel);
  if (cl->program) cl->api.clReleaseProgram(cl->program);
  if (cl->queue) cl->api.clReleaseCommandQueue(cl->queue);
  if (cl->context) cl->api.clReleaseContext(cl->context);
  free(cl->kernels);
}

static void attach(void* state, int yes) { (void)state, (void)yes; }

static int allocate(void* state, neo_gpu_memory* memory, size_t bytes) {
  opencl_state* cl = state;
  return MAKE(memory->opencl, clCreateBuffer, cl->context, MEM_READ_WRITE, bytes, NULL);
}

static void release(void* state, neo_gpu_memory memory) { ((opencl_state*)state)->api.clReleaseMemObject(memory.opencl); }

static int write_memory(void* state, neo_gpu_memory memory, const void* data, size_t bytes) {
  opencl_state* cl = state;
  return CALL(clEnqueueWriteBuffer, cl->queue, memory.opencl, 0, 0, bytes, data, 0, NULL, NULL);
}

static int read_memory(void* state, void* data, neo_gpu_memory memory, size_t offset, size_t bytes) {
  opencl_state* cl = state;
  return CALL(clEnqueueReadBuffer, cl->queue, memory.opencl, 0, offset, bytes, data, 0, NULL, NULL);
}

static int launch(void* state, int kernel, size_t groups, size_t threads, void** arguments, const size_t* sizes, int count) {
  opencl_state* cl = state;
  for (int i = 0; i < count; i++)
    if (CALL(clSetKernelArg, cl->kernels[kernel], i, sizes[i], arguments[i])) return -1;
  size_t total = groups * threads;
  return CALL(clEnqueueNDRangeKernel, cl->queue, cl->kernels[kernel], 1, NULL, &total, &threads, 0, NULL, NULL);
}

static int wait_for_work(void* state) {
  opencl_state* cl = state;
  return CALL(clFinish, cl->queue);
}

const neo_launcher neo_opencl_launcher = {
    sizeof(opencl_state), sizeof(void*), open_opencl, close_opencl, attach, allocate, release, write_memory, read_memory,
    launch, wait_for_work, NULL, NULL, NULL, NULL, NULL, NULL,
};
