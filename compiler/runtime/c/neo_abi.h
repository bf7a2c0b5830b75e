/* The one table through which libdlr.so meets compiled.so. Any change here needs a new NEO_ABI_VERSION. */
#ifndef NEO_ABI_H_
#define NEO_ABI_H_

#include <stdint.h>

#define NEO_ABI_VERSION 6
#define NEO_MODEL_SYMBOL "neo_compiled_model"
#define NEO_DIGEST_BYTES 32

/* Kernels may read, but never write, this far past the end of any buffer. */
#define NEO_OVERREAD_BYTES 256

/* A refusal's message that holds this is a whole sentence, with the right-hand size in its place. */
#define NEO_SIZE_MARK '\1'

enum neo_fault { NEO_FAULT_NONE, NEO_FAULT_INDEX, NEO_FAULT_DIVISION, NEO_FAULT_VALUE, NEO_FAULT_KINDS };
enum neo_device { NEO_DEVICE_CPU = 1, NEO_DEVICE_CUDA = 2, NEO_DEVICE_OPENCL = 4 }; /* DLPack's numbers */

/* Tensors lie in spaces on the model's device: the weights, then one for each input, then the arena's regions. */
#define NEO_WEIGHT_SPACE 0
#define NEO_INPUT_SPACE(input) (1 + (input))
#define NEO_REGION_SPACE(model, region) (1 + (model)->input_count + (region))
#define NEO_GPU_MAX_ARGUMENTS 120

typedef struct {
  int64_t space, offset; /* in bytes */
} neo_place;

typedef struct {
  const char* const* images; /* to try in turn, ending with a null pointer: CUDA modules, or one OpenCL source */
  const char* const* kernel_names;
  int32_t kernel_count;
  int32_t threads; /* in a group */
} neo_gpu_code;

/* Does share `task` of `tasks`, and returns a neo_fault. */
typedef int32_t (*neo_kernel)(void* const* tensors, const int64_t* sizes, int32_t task, int32_t tasks);

typedef struct {
  const char* name;
  const char* dtype;
  int32_t element_bytes;
  int32_t rank;
  const int64_t* shape; /* an input's free dimension is -1 - its size's index; an output's is -1 */
  uint64_t squeezed_axes; /* a mask of an output's free dimensions that the source model drops when they are 1 */
} neo_tensor;

/* One run, as the driver sees it. Functions that fail have already recorded why. */
typedef struct neo_run {
  char** spaces;          /* on the CPU, their addresses */
  int64_t* sizes;         /* the runtime fills in those of the inputs */
  int64_t* slots;         /* where the driver keeps the offsets that it works out */
  neo_place* outputs;     /* filled in by the driver */
  int64_t* output_shapes; /* likewise, one after another */
  double* operations;     /* while profiling, each call's total */
  int32_t (*reserve)(struct neo_run*, int32_t region, int64_t bytes, int32_t keep_content);
  int32_t (*launch)(struct neo_run*, int32_t call, neo_kernel, void* const* tensors, int64_t work, int32_t coarse);
  int32_t (*launch_on_gpu)(struct neo_run*, int32_t call, int32_t kernel, const neo_place*, int32_t count, int64_t groups);
  int32_t (*refuse)(struct neo_run*, const char* message, int64_t left, int64_t right); /* shown if they differ */
} neo_run;

enum neo_trait {
  NEO_TABLE = 1,     /* its one input is a table, which may be given in float64 */
  NEO_DLR_FOREST = 2 /* DLR pads such a model's rows, and gives it an output of rank 2 */
};

/* An entry: one of the programs that share an artifact's weights. The exported one is DLR's, at the best level. */
typedef struct neo_model {
  uint32_t abi_version; /* stays first in every version */
  const char* name;
  const struct neo_model* next;
  const char* level;             /* the kind of CPU that its code is for */
  const struct neo_model* lower; /* of a first entry: that of the next level down, if there is one */
  int32_t traits;
  int32_t optional_columns; /* at the end of a table; they are NaN if they are not given */
  int32_t seed_size;        /* the index of the size that seeds its noise, or -1 */
  uint8_t digest[NEO_DIGEST_BYTES];
  int32_t device;
  int32_t devices_accepted; /* a mask: a GPU's target that was built for its CPU answers to every device */
  neo_gpu_code gpu;
  const char* target;
  const char* const* features; /* ends with a null pointer */
  int32_t input_count, output_count, size_count, slot_count, region_count, call_count;
  const neo_tensor* inputs;
  const neo_tensor* outputs;
  const char* const* size_names;
  const int64_t* size_minimums; /* 0 for a free dimension that may be empty, or else 1 */
  const char* const* call_layers; /* each call's source layers */
  const char* const* call_operators; /* and their kinds */
  const struct neo_generation* generation; /* null, except in the first entry of a generator */
  int32_t (*prepare)(neo_run*); /* of a first entry: runs once, at load, and fills every entry's last region */
  int32_t (*run)(neo_run*);
} neo_model;

#endif
