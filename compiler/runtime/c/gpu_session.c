#include "gpu_session.h"

#include <stdatomic.h>

#include "errors.h"
#include "gpu.h"
#include "libc.h"
#include "os.h"

#define REMEMBERED_SHAPES 64
#define MOST_RECORDED_LAUNCHES 10000 /* a long loop would take much memory */

typedef struct {
  neo_gpu_memory memory;
  int64_t capacity; /* 0 until it is allocated */
} gpu_space;

/* On a GPU nothing branches on data, so the inputs' sizes decide every launch. */
typedef struct {
  int64_t* sizes; /* null while this is unused */
  int64_t launches;
  void* recording; /* made on the second run */
} known_shape;

struct neo_gpu {
  const neo_model* model;
  const neo_launcher* launcher;
  void* state;
  int fault_space; /* after the driver's own */
  neo_block fault; /* the host's copy */
  bool fault_is_clear, replaying;
  int64_t launches; /* in this run */
  known_shape shapes[REMEMBERED_SHAPES];
  unsigned next_shape;
  gpu_space spaces[];
};

/* The process that first used a driver. The driver's threads do not survive a fork, so a child would wait for ever. */
static _Atomic int32_t driver_process;

static bool driver_is_inherited(void) { return driver_process && driver_process != (int32_t)os_process_id(); }

int neo_gpu_check_process(void) {
  if (!driver_is_inherited()) return 0;
  return neo_fail(NEO_SYSTEM_FAILURE, "A GPU cannot be used in a process forked from one that used it. Fork before loading a GPU model, or "
                  "start the process with spawn.");
}

int neo_open_driver(const char* api, const char* const* names, const char* const* symbols, int required, void* functions) {
  void* library = NULL; /* never closed: drivers start threads of their own */
  for (const char* const* name = names; *name && !library; name++) library = os_open_system_library(*name);
  if (!library) return neo_fail(NEO_SYSTEM_FAILURE, "There is no %s device: its driver, %s, is not installed.", api, names[0]);
  for (int i = 0; symbols[i]; i++) {
    void* function = os_find_symbol(library, symbols[i]);
    if (!function && i < required) return neo_fail(NEO_SYSTEM_FAILURE, "The %s driver is too old: it lacks %s.", api, symbols[i]);
    memcpy((char*)functions + i * sizeof function, &function, sizeof function);
  }
  return 0;
}

neo_gpu* neo_gpu_open(const neo_model* model, int index, const void* weights, int64_t weight_bytes) {
  if (neo_gpu_check_process()) return NULL;
  driver_process = (int32_t)os_process_id();
  int spaces = NEO_REGION_SPACE(model, model->region_count);
  const neo_launcher* launcher = model->device == NEO_DEVICE_CUDA ? &neo_cuda_launcher : &neo_opencl_launcher;
  neo_gpu* gpu = calloc(1, sizeof *gpu + (spaces + 1) * sizeof(gpu_space));
  void* state = calloc(1, launcher->state_bytes);
  if (!gpu || !state) return free(gpu), free(state), neo_out_of_memory(), NULL;
  *gpu = (neo_gpu){.model = model, .launcher = launcher, .state = state, .fault_space = spaces};
  if (!launcher->open(state, &model->gpu, index) && !neo_gpu_reserve_host(gpu, &gpu->fault, sizeof(int32_t))) {
    int failed = neo_gpu_begin(gpu) || neo_gpu_write(gpu, NEO_WEIGHT_SPACE, weights, weight_bytes) || launcher->wait(state);
    neo_gpu_end(gpu);
    if (!failed) return gpu;
  }
  neo_gpu_close(gpu);
  return NULL;
}

static void forget_recording(neo_gpu* gpu, known_shape* shape) {
  if (shape->recording) gpu->launcher->forget(gpu->state, shape->recording);
  shape->recording = NULL;
}

/* Recordings hold addresses, so none outlives a space. */
static void release_space(neo_gpu* gpu, gpu_space* space) {
  if (!space->capacity) return;
  for (int i = 0; i < REMEMBERED_SHAPES; i++) forget_recording(gpu, &gpu->shapes[i]);
  gpu->launcher->release(gpu->state, space->memory);
}

void neo_gpu_close(neo_gpu* gpu) {
  if (!gpu) return;
  neo_gpu_free_host(gpu, &gpu->fault);
  if (!driver_is_inherited()) {
    gpu->launcher->attach(gpu->state, 1);
    for (int i = 0; i <= gpu->fault_space; i++) release_space(gpu, &gpu->spaces[i]);
    gpu->launcher->attach(gpu->state, 0);
    gpu->launcher->close(gpu->state);
  }
  for (int i = 0; i < REMEMBERED_SHAPES; i++) free(gpu->shapes[i].sizes);
  free(gpu->state);
  free(gpu);
}

int neo_gpu_reserve_host(neo_gpu* gpu, neo_block* block, int64_t bytes) {
  if (neo_gpu_check_process()) return -1;
  if (!gpu->launcher->allocate_host) return neo_block_reserve(block, bytes);
  if (block->data && bytes <= block->capacity) return 0;
  /* This memory is slow to get, so leave room for sizes that creep up. */
  int64_t ample = block->capacity + block->capacity / 2;
  int64_t capacity = bytes > ample ? bytes : ample;
  neo_gpu_free_host(gpu, block);
  void* memory;
  gpu->launcher->attach(gpu->state, 1);
  int status = gpu->launcher->allocate_host(gpu->state, &memory, capacity + 1);
  gpu->launcher->attach(gpu->state, 0);
  if (!status) *block = (neo_block){.data = memory, .capacity = capacity};
  return status;
}

void neo_gpu_free_host(neo_gpu* gpu, neo_block* block) {
  if (block->data && gpu->launcher->allocate_host && !driver_is_inherited()) {
    gpu->launcher->attach(gpu->state, 1);
    gpu->launcher->release_host(gpu->state, block->data);
    gpu->launcher->attach(gpu->state, 0);
  }
  neo_block_free(block);
}

int neo_gpu_begin(neo_gpu* gpu) {
  static const int32_t no_fault = 0;
  gpu->launcher->attach(gpu->state, 1);
  return gpu->fault_is_clear ? 0 : neo_gpu_write(gpu, gpu->fault_space, &no_fault, sizeof no_fault);
}

void neo_gpu_end(neo_gpu* gpu) {
  /* A run that failed early may have left a copy of an input under way, and the caller is free to replace that. */
  gpu->launcher->wait(gpu->state);
  gpu->launcher->attach(gpu->state, 0);
}

int neo_gpu_reserve(neo_gpu* gpu, int space, int64_t bytes) {
  gpu_space* own = &gpu->spaces[space];
  if (bytes < 1) bytes = 1;
  if (bytes <= own->capacity) return 0;
  if ((uint64_t)bytes > SIZE_MAX / 2) return neo_fail(NEO_NO_RESOURCES, "Out of memory: %lld bytes are needed.", (long long)bytes);
  release_space(gpu, own);
  own->capacity = gpu->launcher->allocate(gpu->state, &own->memory, bytes) ? 0 : bytes;
  return own->capacity ? 0 : -1;
}

int neo_gpu_write(neo_gpu* gpu, int space, const void* data, int64_t bytes) {
  if (neo_gpu_reserve(gpu, space, bytes)) return -1;
  return bytes ? gpu->launcher->write(gpu->state, gpu->spaces[space].memory, data, bytes) : 0;
}

int neo_gpu_read(neo_gpu* gpu, void* data, neo_place place, int64_t bytes) {
  return bytes ? gpu->launcher->read(gpu->state, data, gpu->spaces[place.space].memory, place.offset, bytes) : 0;
}

int neo_gpu_wait(neo_gpu* gpu, int32_t* fault) {
  if (neo_gpu_read(gpu, gpu->fault.data, (neo_place){gpu->fault_space, 0}, sizeof *fault) || gpu->launcher->wait(gpu->state)) return -1;
  memcpy(fault, gpu->fault.data, sizeof *fault);
  gpu->fault_is_clear = !*fault;
  return 0;
}

/* Its entry, which has no launches if it is new. Null where memory is short. */
static known_shape* find_shape(neo_gpu* gpu, const int64_t* sizes) {
  size_t bytes = gpu->model->size_count * sizeof *sizes;
  for (known_shape* shape = gpu->shapes; shape < gpu->shapes + REMEMBERED_SHAPES; shape++)
    if (shape->sizes && !memcmp(shape->sizes, sizes, bytes)) return shape;
  known_shape* oldest = &gpu->shapes[gpu->next_shape++ % REMEMBERED_SHAPES];
  forget_recording(gpu, oldest);
  oldest->launches = 0;
  if (!oldest->sizes && !(oldest->sizes = malloc(bytes + 1))) return NULL;
  memcpy(oldest->sizes, sizes, bytes);
  return oldest;
}

int neo_gpu_run(neo_gpu* gpu, neo_run* run, bool may_record) {
  const neo_launcher* launcher = gpu->launcher;
  known_shape* shape = may_record && launcher->record ? find_shape(gpu, run->sizes) : NULL;
  if (!shape) return gpu->model->run(run);
  bool is_worth_it = shape->launches > 1 && shape->launches <= MOST_RECORDED_LAUNCHES;
  bool records = is_worth_it && !shape->recording && launcher->record(gpu->state);
  gpu->replaying = shape->recording != NULL;
  gpu->launches = 0;
  int status = gpu->model->run(run); /* even for a replay, since it says where the outputs are */
  gpu->replaying = false;
  shape->launches = gpu->launches;
  if (records) status |= launcher->stop(gpu->state, status ? NULL : &shape->recording);
  return status || !shape->recording ? status : launcher->replay(gpu->state, shape->recording);
}

/* A kernel takes each tensor's memory and offset, then the fault's memory, the call's number, and the sizes. */
int neo_gpu_launch(neo_gpu* gpu, int32_t call, int kernel, const neo_place* tensors, int count, const int64_t* sizes, int64_t groups) {
  gpu->launches++;
  gpu->fault_is_clear = false;
  if (gpu->replaying) return 0;
  void* arguments[NEO_GPU_MAX_ARGUMENTS];
  size_t bytes[NEO_GPU_MAX_ARGUMENTS];
  int total = 0;
#define PASS(value, size) (arguments[total] = (void*)&(value), bytes[total++] = (size))
  for (int i = 0; i < count; i++) {
    PASS(gpu->spaces[tensors[i].space].memory, gpu->launcher->memory_bytes);
    PASS(tensors[i].offset, sizeof(int64_t));
  }
  PASS(gpu->spaces[gpu->fault_space].memory, gpu->launcher->memory_bytes);
  PASS(call, sizeof call);
  for (int i = 0; i < gpu->model->size_count; i++) PASS(sizes[i], sizeof(int64_t));
  return gpu->launcher->launch(gpu->state, kernel, groups, gpu->model->gpu.threads, arguments, bytes, total);
}
