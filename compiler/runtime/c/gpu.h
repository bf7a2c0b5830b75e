/* What a GPU's launcher offers. Each opens its driver only when a model needs it. Failures are recorded, and give -1. */
#ifndef NEO_GPU_H_
#define NEO_GPU_H_

#include <stdbool.h>
#include <stddef.h>

#include "neo_abi.h"

typedef union {
  uint64_t cuda;
  void* opencl;
} neo_gpu_memory;

/* Work is done in the order given. The memory that `write` and `read` take must last until `wait` returns. */
typedef struct {
  size_t state_bytes;  /* the first argument of every function points to this many, zeroed at first */
  size_t memory_bytes; /* of a neo_gpu_memory, as a kernel's argument */
  int (*open)(void*, const neo_gpu_code* code, int index);
  void (*close)(void*);           /* also after a failure to open */
  void (*attach)(void*, int yes); /* this thread; around every use of the functions below */
  int (*allocate)(void*, neo_gpu_memory* memory, size_t bytes);
  void (*release)(void*, neo_gpu_memory memory);
  int (*write)(void*, neo_gpu_memory memory, const void* data, size_t bytes);
  int (*read)(void*, void* data, neo_gpu_memory memory, size_t offset, size_t bytes);
  int (*launch)(void*, int kernel, size_t groups, size_t threads, void** arguments, const size_t* sizes, int count);
  int (*wait)(void*);

  /* Host memory that the GPU copies at full speed. Null where the driver has none. */
  int (*allocate_host)(void*, void** memory, size_t bytes);
  void (*release_host)(void*, void* memory);

  /* Recordings, which launch many kernels in one call. Null where the driver has none. */
  bool (*record)(void*);                     /* if true, launches are noted and not made, until `stop` */
  int (*stop)(void*, void** recording);      /* a null pointer discards them */
  int (*replay)(void*, void* recording);
  void (*forget)(void*, void* recording);
} neo_launcher;

extern const neo_launcher neo_cuda_launcher, neo_opencl_launcher;

/* Opens the first of `names` that exists, and fills `functions` from `symbols`. Both lists end with a null pointer.
 * Symbols after the first `required` may be missing, and are then null. */
int neo_open_driver(const char* api, const char* const* names, const char* const* symbols, int required, void* functions);

#endif
