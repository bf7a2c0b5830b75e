#include "session.h"

#include "errors.h"
#include "libc.h"
#include "requests.h"

#define DEFAULT_MEMORY_LIMIT_MB 16384
#define MIN_TASK_WORK 16384 /* vector operations: a few microseconds, which is about what handing over a task costs */
#define TASKS_PER_THREAD 4
#define SMALLEST_PAGE 4096
#define LENT_ALIGNMENT 16 /* kernels may take narrow elements as wider words */
#define TAG_SHIFT 56
#define SHAPE_TEXT 256
#define UNSET (-1)
#define SEEDS 2147483647u   /* a GPU's sizes have 31 bits */
#define SEED_STEP 1327217885u /* so that neighbouring seeds do not give one sequence, a run apart */

static const char* const FAULTS[] = {
    [NEO_FAULT_INDEX] = "An index is out of range",
    [NEO_FAULT_DIVISION] = "An integer is divided by zero",
    [NEO_FAULT_VALUE] = "The source model refuses a value, such as NaN, infinity or an unknown category, or its nearest neighbours tie,",
};

static long long from_environment(const char* name, long long most, long long otherwise) {
  const char* text = getenv(name);
  long long value = text ? strtoll(text, NULL, 10) : 0;
  return value < 1 ? otherwise : value > most ? most : value;
}

/* What the driver calls */

static int32_t reserve(neo_run* run, int32_t region, int64_t bytes, int32_t keep_content) {
  neo_session* session = (neo_session*)run;
  int64_t total = bytes;
  for (int i = 0; i < session->model->region_count; i++) total += i == region ? 0 : session->regions[i].capacity;
  if (total > session->handle->memory_limit)
    return neo_fail(NEO_NO_RESOURCES, "These input shapes need %lld MiB of working memory, over the limit of %lld MiB (NEO_MEMORY_LIMIT_MB).",
                    (long long)(total >> 20), (long long)(session->handle->memory_limit >> 20));
  int space = NEO_REGION_SPACE(session->model, region);
  if (session->gpu) return neo_gpu_reserve(session->gpu, space, bytes);
  if ((keep_content ? neo_block_grow : neo_block_reserve)(&session->regions[region], bytes)) return -1;
  run->spaces[space] = session->regions[region].data;
  return 0;
}

static int report(const neo_session* session, int32_t call, int32_t fault) {
  if (!fault) return 0;
  const char *layers = session->model->call_layers[call], *kinds = session->model->call_operators[call];
  return neo_fail(NEO_BAD_INPUT, *kinds ? "%s in layer '%s' (%s)." : "%s in layer '%s'.", FAULTS[fault], layers, kinds);
}

static int wait_for_gpu(const neo_session* session) {
  int32_t fault;
  return neo_gpu_wait(session->gpu, &fault) ? -1 : report(session, fault / NEO_FAULT_KINDS, fault % NEO_FAULT_KINDS);
}

static int32_t launch_on_gpu(neo_run* run, int32_t call, int32_t kernel, const neo_place* tensors, int32_t count, int64_t groups) {
  neo_session* session = (neo_session*)run;
  if (!groups) return 0; /* another kernel suits these sizes better */
  if (session->profile && wait_for_gpu(session)) return -1;
  double start = session->profile ? os_seconds() : 0;
  if (neo_gpu_launch(session->gpu, call, kernel, tensors, count, run->sizes, groups)) return -1;
  if (!session->profile) return 0;
  int status = wait_for_gpu(session);
  session->profile[call] += os_seconds() - start;
  return status;
}

static int32_t launch(neo_run* run, int32_t call, neo_kernel kernel, void* const* tensors, int64_t work, int32_t coarse) {
  neo_session* session = (neo_session*)run;
  double start = session->profile ? os_seconds() : 0;
  neo_handle* handle = session->handle;
  int64_t tasks = handle->threads > 1 ? work / MIN_TASK_WORK : 1;
  int64_t most = handle->threads * (coarse ? 1 : TASKS_PER_THREAD);
  if (tasks > most) tasks = most;
  if (tasks > handle->threads) tasks -= tasks % handle->threads;
  if (tasks > 1 && !handle->pool) handle->pool = neo_pool_new(handle->threads, handle->pinned);

  int32_t fault = tasks > 1 && handle->pool ? neo_pool_run(handle->pool, kernel, tensors, run->sizes, tasks)
                                            : kernel(tensors, run->sizes, 0, 1);
  if (session->profile) session->profile[call] += os_seconds() - start;
  return report(session, call, fault);
}

static int32_t refuse(neo_run* run, const char* message, int64_t left, int64_t right) {
  ((neo_session*)run)->refused_shapes = true;
  const char* mark = strchr(message, NEO_SIZE_MARK);
  if (mark) return neo_fail(NEO_BAD_INPUT, "%.*s%lld%s", (int)(mark - message), message, (long long)right, mark + 1);
  if (left == right) return neo_fail(NEO_BAD_INPUT, "The input shapes do not suit %s.", message);
  return neo_fail(NEO_BAD_INPUT, "The input shapes do not suit %s; they are %lld and %lld.", message, (long long)left, (long long)right);
}

/* Opening and closing */

static void* zeroed(size_t count, size_t size, bool* failed) {
  void* memory = calloc(count + 1, size);
  *failed |= !memory;
  return memory;
}

static int allocate_state(neo_session* session) {
  const neo_model* model = session->model;
  size_t output_ranks = 0;
  for (int i = 0; i < model->output_count; i++) output_ranks += model->outputs[i].rank;
  bool failed = false;
  session->inputs = zeroed(model->input_count, sizeof(neo_input), &failed);
  session->outputs = zeroed(model->output_count, sizeof(neo_output), &failed);
  session->regions = zeroed(model->region_count, sizeof(neo_block), &failed);
  session->run = (neo_run){
      .spaces = zeroed(NEO_REGION_SPACE(model, model->region_count), sizeof(char*), &failed),
      .sizes = zeroed(model->size_count, sizeof(int64_t), &failed),
      .slots = zeroed(model->slot_count, sizeof(int64_t), &failed),
      .outputs = zeroed(model->output_count, sizeof(neo_place), &failed),
      .output_shapes = zeroed(output_ranks, sizeof(int64_t), &failed),
      .reserve = reserve,
      .launch = launch,
      .launch_on_gpu = launch_on_gpu,
      .refuse = refuse,
  };
  for (int i = 0; !failed && i < model->input_count; i++) {
    const neo_tensor* spec = &model->inputs[i];
    int64_t* shape = zeroed(spec->rank, sizeof(int64_t), &failed);
    for (int axis = 0; shape && axis < spec->rank; axis++) shape[axis] = spec->shape[axis] < 0 ? -1 : spec->shape[axis];
    session->inputs[i] = (neo_input){.shape = shape, .bytes = -1};
  }
  return failed ? neo_out_of_memory() : 0;
}

static int open_device(neo_session* session, int device, int index) {
  static const char* const names[] = {[NEO_DEVICE_CPU] = "the CPU", [NEO_DEVICE_CUDA] = "CUDA", [NEO_DEVICE_OPENCL] = "OpenCL"};
  const neo_model* model = session->model;
  if (device & (device - 1) || !(device & model->devices_accepted))
    return neo_fail(NEO_BAD_CALL, "This model was compiled for %s (device type %d), but device type %d was asked for.",
                    names[model->device], model->device, device);
  session->run.spaces[NEO_WEIGHT_SPACE] = (char*)session->handle->files.weights;
  if (model->device == NEO_DEVICE_CPU) return 0;
  session->gpu = neo_gpu_open(model, index, session->handle->files.weights, session->handle->files.weight_bytes);
  return session->gpu ? 0 : -1;
}

static char** prepared_space(neo_session* session) {
  return &session->run.spaces[NEO_REGION_SPACE(session->model, session->model->region_count - 1)];
}

static int prepare(neo_session* session) {
  if (session->model->prepare) return session->model->prepare(&session->run);
  *prepared_space(session) = *prepared_space(session->handle->first);
  return 0;
}

static int open_entries(neo_handle* handle, int device, int index) {
  neo_session** link = &handle->first;
  for (const neo_model* model = handle->files.model; model; model = model->next) {
    neo_session* session = *link = calloc(1, sizeof *session);
    if (!session) return neo_out_of_memory();
    session->handle = handle;
    session->model = model;
    if (allocate_state(session) || open_device(session, device, index) || prepare(session)) return -1;
    link = &session->next;
  }
  handle->selected = handle->active = handle->first;
  if (handle->files.has_levels) os_drop_pages(&handle->files.params); /* most of them have been packed elsewhere */
  return 0;
}

neo_handle* neo_open(const char* library_places, const char* params_path, int device, int index) {
  neo_handle* handle = calloc(1, sizeof *handle);
  if (!handle) return neo_out_of_memory(), NULL;
  handle->memory_limit = from_environment("NEO_MEMORY_LIMIT_MB", 1 << 30, DEFAULT_MEMORY_LIMIT_MB) << 20;
  handle->seed = (uint64_t)(os_seconds() * 1e9) ^ (uint64_t)os_process_id() << 16;
  neo_set_threads(handle, 0, false);
  if (!neo_open_files(&handle->files, library_places, params_path) && !open_entries(handle, device, index)) return handle;
  neo_close(handle);
  return NULL;
}

static void free_host_block(neo_session* session, neo_block* block) {
  session->gpu ? neo_gpu_free_host(session->gpu, block) : neo_block_free(block);
}

static void close_entry(neo_session* session) {
  for (int i = 0; session->outputs && i < session->model->output_count; i++) free_host_block(session, &session->outputs[i].copy);
  for (int i = 0; session->inputs && i < session->model->input_count; i++) {
    free_host_block(session, &session->inputs[i].memory);
    free(session->inputs[i].shape);
  }
  neo_gpu_close(session->gpu);
  for (int i = 0; session->regions && i < session->model->region_count; i++) neo_block_free(&session->regions[i]);
  neo_run* run = &session->run;
  void* parts[] = {session->inputs, session->outputs, session->regions, session->profile, run->spaces,
                   run->sizes,      run->slots,       run->outputs,     run->output_shapes};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) free(parts[i]);
  free(session);
}

void neo_close(neo_handle* handle) {
  neo_free_batch(handle->batch);
  neo_pool_delete(handle->pool);
  for (neo_session *session = handle->first, *next; session; session = next) {
    next = session->next;
    close_entry(session);
  }
  neo_close_files(&handle->files);
  free(handle);
}

void neo_set_threads(neo_handle* handle, int threads, bool pinned) {
  if (!threads) threads = from_environment("TVM_NUM_THREADS", NEO_MAX_THREADS, os_usable_cpus());
  neo_pool_delete(handle->pool);
  handle->pool = NULL;
  handle->threads = threads < NEO_MAX_THREADS ? threads : NEO_MAX_THREADS;
  handle->pinned = pinned;
}

neo_session* neo_find_entry(const neo_handle* handle, const char* name) {
  neo_session* session = handle->first;
  while (session && strcmp(session->model->name, name)) session = session->next;
  return session;
}

/* Inputs and outputs */

int neo_find_tensor(const neo_tensor* tensors, int count, const char* kind, const char* name) {
  for (int i = 0; i < count; i++)
    if (!strcmp(tensors[i].name, name)) return i;
  char names[1024] = "";
  for (int i = 0; i < count; i++) neo_append(names, sizeof names, "%s'%s'", i ? ", " : "", tensors[i].name);
  return neo_fail(NEO_BAD_CALL, "The model has no %s '%s'. Its %ss are: %s.", kind, name, kind, names);
}

int64_t neo_element_count(const int64_t* shape, int rank) {
  int64_t count = 1;
  for (int axis = 0; axis < rank; axis++) {
    if (shape[axis] < 0) return -1;
    if (__builtin_mul_overflow(count, shape[axis], &count)) count = INT64_MAX;
  }
  return count;
}

/* `names` spells the free dimensions, where the shape is a model's own. */
static const char* show_shape(char* text, const int64_t* shape, int rank, const char* const* names) {
  strcpy(text, "[");
  for (int axis = 0; axis < rank; axis++) {
    if (names && shape[axis] < 0) {
      neo_append(text, SHAPE_TEXT, "%s%s", axis ? ", " : "", names[-1 - shape[axis]]);
    } else {
      neo_append(text, SHAPE_TEXT, "%s%lld", axis ? ", " : "", (long long)shape[axis]);
    }
  }
  neo_append(text, SHAPE_TEXT, "]");
  return text;
}

static bool fits_exactly(const neo_model* model, const neo_tensor* spec, const int64_t* shape, int rank) {
  bool fits = rank == spec->rank;
  for (int axis = 0; fits && axis < rank; axis++)
    fits = spec->shape[axis] < 0 ? shape[axis] >= model->size_minimums[-1 - spec->shape[axis]] : shape[axis] == spec->shape[axis];
  return fits;
}

/* The shape that the input takes for this one, or null. `padded` has room for a table's. */
static const int64_t* fitted_shape(const neo_session* session, const neo_tensor* spec, neo_given given, int64_t* padded) {
  const neo_model* model = session->model;
  bool as_dlr = !session->handle->exact_shapes;
  if (fits_exactly(model, spec, given.shape, given.rank)) return given.shape ? given.shape : spec->shape;
  if (model->traits & NEO_TABLE) {
    int64_t fewest = as_dlr && model->traits & NEO_DLR_FOREST ? 1 : spec->shape[1] - model->optional_columns;
    if (given.rank != 2 || given.shape[1] < fewest || given.shape[1] > spec->shape[1]) return NULL;
    padded[0] = given.shape[0];
    padded[1] = spec->shape[1];
    return fits_exactly(model, spec, padded, 2) ? padded : NULL;
  }
  int64_t count = neo_element_count(spec->shape, spec->rank);
  bool same_size = count >= 0 && given.rank >= 0 && count == neo_element_count(given.shape, given.rank);
  return same_size && (as_dlr || (spec->rank == 0 && given.rank == 1)) ? spec->shape : NULL;
}

static void copy_input(neo_input* input, const neo_tensor* spec, const void* data) {
  if (!input->given_width) {
    if (input->bytes) memcpy(input->memory.data, data, input->bytes);
    return;
  }
  int64_t width = input->shape[1];
  for (int64_t row = 0; row < input->shape[0]; row++) {
    for (int64_t column = 0; column < width; column++) {
      int64_t from = row * input->given_width + column, to = row * width + column;
      double value = __builtin_nan("");
      if (column < input->given_width) value = input->given_float64 ? ((const double*)data)[from] : ((const float*)data)[from];
      if (spec->element_bytes == sizeof(double)) {
        ((double*)input->memory.data)[to] = value;
      } else {
        ((float*)input->memory.data)[to] = value;
      }
    }
  }
}

int neo_session_set_input(neo_session* session, int index, neo_given given) {
  const neo_tensor* spec = &session->model->inputs[index];
  neo_input* input = &session->inputs[index];
  int64_t padded[2], limit = session->handle->memory_limit;
  session->handle->active = session;
  input->bytes = -1; /* after a failure, a run must not quietly use the old value */
  input->borrowed = NULL;

  const int64_t* shape = fitted_shape(session, spec, given, padded);
  char shown[SHAPE_TEXT], wanted[SHAPE_TEXT];
  if (!shape) {
    const neo_model* declared = session->handle->selected->model;
    return neo_fail(NEO_BAD_INPUT, "Input '%s' has shape %s, but the model takes %s.", spec->name,
                    show_shape(shown, given.shape, given.rank, NULL),
                    show_shape(wanted, declared->inputs[index].shape, spec->rank, declared->size_names));
  }
  int64_t count = neo_element_count(shape, spec->rank);
  if (count > limit / spec->element_bytes)
    return neo_fail(NEO_NO_RESOURCES, "Input '%s' has shape %s, over the limit of %lld MiB (NEO_MEMORY_LIMIT_MB).",
                    spec->name, show_shape(shown, shape, spec->rank, NULL), (long long)(limit >> 20));
  if (count && !given.data) return neo_fail(NEO_BAD_CALL, "The data for input '%s' is a null pointer.", spec->name);
  int64_t bytes = count * spec->element_bytes;
  if (session->gpu ? neo_gpu_reserve_host(session->gpu, &input->memory, bytes) : neo_block_reserve(&input->memory, bytes)) return -1;

  for (int axis = 0; axis < spec->rank; axis++) input->shape[axis] = shape[axis];
  bool is_wide = spec->element_bytes == sizeof(double);
  input->given_width = shape == padded || (given.float64 && !is_wide) ? given.shape[1] : 0;
  input->given_float64 = given.float64 || is_wide;
  input->bytes = bytes;
  input->borrowed = given.borrow ? given.data : NULL;
  if (!given.borrow) copy_input(input, spec, given.data);
  return 0;
}

/* Kernels read past the end of a buffer. In the caller's memory that is safe only within a page, and without Arm's tags. */
static bool is_read_in_place(const neo_session* session, const neo_input* input) {
  if (!input->borrowed || !input->bytes || input->given_width || session->gpu) return false;
  uint64_t start = (uintptr_t)input->borrowed, last = start + input->bytes - 1;
  return start % LENT_ALIGNMENT == 0 && !(start >> TAG_SHIFT) && last / SMALLEST_PAGE == (last + NEO_OVERREAD_BYTES) / SMALLEST_PAGE;
}

static int bind_inputs(neo_session* session) {
  const neo_model* model = session->model;
  int64_t* sizes = session->run.sizes;
  for (int i = 0; i < model->size_count; i++) sizes[i] = UNSET;
  for (int i = 0; i < model->input_count; i++) {
    const neo_tensor* spec = &model->inputs[i];
    neo_input* input = &session->inputs[i];
    if (input->bytes < 0) return neo_fail(NEO_BAD_CALL, "Input '%s' has not been set.", spec->name);
    bool in_place = is_read_in_place(session, input);
    if (input->borrowed && !in_place) copy_input(input, spec, input->borrowed);
    session->run.spaces[NEO_INPUT_SPACE(i)] = in_place ? (char*)input->borrowed : input->memory.data;
    for (int axis = 0; axis < spec->rank; axis++) {
      int64_t free = -1 - spec->shape[axis];
      if (free < 0) continue;
      if (sizes[free] != UNSET && sizes[free] != input->shape[axis])
        return neo_fail(NEO_BAD_INPUT, "The inputs disagree on '%s': it is %lld in '%s', but %lld elsewhere.", model->size_names[free],
                        (long long)input->shape[axis], spec->name, (long long)sizes[free]);
      sizes[free] = input->shape[axis];
    }
  }
  for (int i = 0; i < model->size_count; i++) sizes[i] = sizes[i] == UNSET ? 0 : sizes[i]; /* the driver's own */
  if (model->seed_size >= 0) sizes[model->seed_size] = session->handle->seed % SEEDS;
  session->handle->seed += SEED_STEP;
  return 0;
}

static const int64_t* output_shape(const neo_session* session, int index) {
  const int64_t* shape = session->run.output_shapes;
  for (int i = 0; i < index; i++) shape += session->model->outputs[i].rank;
  return shape;
}

static int run_on_cpu(neo_session* session) {
  neo_run* run = &session->run;
  if (neo_check_weights_unchanged(&session->handle->files) || session->model->run(run)) return -1;
  for (int i = 0; i < session->model->output_count; i++)
    session->outputs[i].data = run->spaces[run->outputs[i].space] + run->outputs[i].offset;
  return 0;
}

static int run_on_gpu(neo_session* session) {
  const neo_model* model = session->model;
  int failed = neo_gpu_begin(session->gpu);
  for (int i = 0; !failed && i < model->input_count; i++)
    failed = neo_gpu_write(session->gpu, NEO_INPUT_SPACE(i), session->inputs[i].memory.data, session->inputs[i].bytes);
  failed = failed || neo_gpu_run(session->gpu, &session->run, !session->profile);
  for (int i = 0; !failed && i < model->output_count; i++) {
    neo_output* output = &session->outputs[i];
    int64_t bytes = neo_element_count(output_shape(session, i), model->outputs[i].rank) * model->outputs[i].element_bytes;
    failed = neo_gpu_reserve_host(session->gpu, &output->copy, bytes) ||
             neo_gpu_read(session->gpu, output->copy.data, session->run.outputs[i], bytes);
    output->data = output->copy.data;
  }
  failed = failed || wait_for_gpu(session);
  neo_gpu_end(session->gpu);
  return failed;
}

static bool run_entry(neo_session* session) {
  session->refused_shapes = false;
  return session->has_outputs = !bind_inputs(session) && !(session->gpu ? run_on_gpu : run_on_cpu)(session);
}

/* The first entry takes free dimensions that meet to be equal. Another, which is slower, lets one of them be 1. */
static bool run_broadcasting(neo_session* session) {
  neo_handle* handle = session->handle;
  neo_session* other = neo_find_entry(handle, "broadcasting");
  if (!other || other == session || !session->refused_shapes) return false;
  for (int i = 0; i < session->model->input_count; i++) {
    const neo_input* input = &session->inputs[i];
    const void* data = input->borrowed ? input->borrowed : input->memory.data;
    neo_given given = {data, input->shape, session->model->inputs[i].rank, input->borrowed != NULL, false};
    if (neo_session_set_input(other, i, given)) return handle->active = session, false;
  }
  if (run_entry(other)) return true;
  handle->active = session;
  return other->refused_shapes && run_entry(session); /* whose refusal names the layer */
}

int neo_session_run(neo_session* session) {
  neo_handle* handle = session->handle;
  if (session->gpu && neo_gpu_check_process()) return -1;
  if (atomic_flag_test_and_set(&handle->running))
    return neo_fail(NEO_BAD_CALL, "This handle is already running. Give each thread a handle of its own.");
  if (handle->pool && neo_pool_is_orphaned(handle->pool)) neo_set_threads(handle, handle->threads, handle->pinned);
  int status = run_entry(session) || run_broadcasting(session) ? 0 : -1;
  atomic_flag_clear(&handle->running);
  return status;
}

const int64_t* neo_session_output_shape(const neo_session* session, int index) {
  return session->has_outputs ? output_shape(session, index) : session->model->outputs[index].shape;
}
