/* DLR's functions: each checks its arguments, and passes to the session. */
#include "dlpack.h"
#include "dlr.h"
#include "errors.h"
#include "libc.h"
#include "session.h"

/* A generator's entries take addresses, which only the runtime may supply. */
#define NOT_GENERATOR \
  if (self->first->model->generation) return neo_fail(NEO_BAD_CALL, "This model generates text. Use the functions of neo_generate.h.")

/* Declares `self`, with the `session` and `model` of its selected or its active entry. */
#define ENTRY(which)                                                                               \
  if (!handle || !*handle) return neo_fail(NEO_BAD_CALL, "%s was given a null handle.", __func__); \
  neo_handle* self = *handle;                                                                      \
  neo_session* session = self->which;                                                              \
  const neo_model* model __attribute__((unused)) = session->model

/* Declares `spec`, the input or output at `index`. */
#define TENSOR(kind)                                                                                          \
  if (index < 0 || index >= model->kind##_count)                                                              \
    return neo_fail(NEO_BAD_CALL, "There is no " #kind " %d: the model has %d.", index, model->kind##_count); \
  const neo_tensor* spec __attribute__((unused)) = &model->kind##s[index]

/* Declares `index`, that of the input or output called `name`. */
#define NAMED(kind)                                                              \
  NEED(name);                                                                    \
  int index = neo_find_tensor(model->kind##s, model->kind##_count, #kind, name); \
  if (index < 0) return -1

#define GIVE(out, value) \
  NEED(out);             \
  *(out) = (value);      \
  return 0

/* Loading */

static int create(DLRModelHandle* handle, const char* library, const char* params, int device, int index) {
  *handle = neo_open(library, params, device, index);
  return *handle ? 0 : -1;
}

int CreateDLRModel(DLRModelHandle* handle, const char* model_path, int dev_type, int dev_id) {
  NEED(handle && model_path);
  *handle = NULL;
  char params[OS_MAX_PATH];
  if (neo_find_file(model_path, "compiled.params", params)) return -1;
  return create(handle, model_path, params, dev_type, dev_id);
}

int CreateDLRModelFromModelElem(DLRModelHandle* handle, const DLRModelElem* elems, size_t count, int dev_type, int dev_id) {
  NEED(handle && elems);
  *handle = NULL;
  const char *library = NULL, *params = NULL;
  for (size_t i = 0; i < count; i++) {
    if (elems[i].type == TVM_LIB) library = elems[i].path;
    if (elems[i].type == TVM_PARAMS) params = elems[i].path;
  }
  if (!library || !params) return neo_fail(NEO_BAD_CALL, "Give the paths of compiled.so, as TVM_LIB, and compiled.params, as TVM_PARAMS.");
  return create(handle, library, params, dev_type, dev_id);
}

int CreateDLRPipeline(DLRModelHandle* handle, int num_models, const char** model_paths, int dev_type, int dev_id) {
  (void)handle, (void)num_models, (void)model_paths, (void)dev_type, (void)dev_id;
  return neo_fail(NEO_BAD_CALL, "Pipelines are not supported. Load each model with CreateDLRModel.");
}

int DeleteDLRModel(DLRModelHandle* handle) {
  if (!handle || !*handle) return 0;
  neo_close(*handle);
  *handle = NULL;
  return 0;
}

int GetDLRDeviceType(const char* model_path) {
  NEED(model_path);
  char params[OS_MAX_PATH];
  return neo_find_file(model_path, "compiled.params", params) ? -1 : neo_read_device(params);
}

/* Tensors in general */

static int give_size(const int64_t* shape, int rank, int64_t* size, int* dim) {
  if (!size || !dim) return neo_fail(NEO_BAD_CALL, "The size or the rank has nowhere to go: it is a null pointer.");
  *size = neo_element_count(shape, rank);
  *dim = rank;
  return 0;
}

static int give_bytes(void* out, const void* data, size_t bytes) {
  if (bytes && !out) return neo_fail(NEO_BAD_CALL, "The result has nowhere to go: it is a null pointer.");
  if (bytes) memcpy(out, data, bytes);
  return 0;
}

static uint8_t dlpack_code(const char* dtype) {
  return *dtype == 'f' ? DL_FLOAT : *dtype == 'i' ? DL_INT : *dtype == 'u' ? DL_UINT : DL_BOOL;
}

static int check_dlpack(const dl_tensor* tensor, const neo_tensor* spec, int element_bytes) {
  if (tensor->device_type != DL_CPU) return neo_fail(NEO_BAD_CALL, "The tensor for '%s' is not on the CPU.", spec->name);
  if (tensor->code != dlpack_code(spec->dtype) || tensor->bits != 8 * element_bytes || tensor->lanes != 1)
    return neo_fail(NEO_BAD_CALL, "The tensor for '%s' is not of type %s.", spec->name, spec->dtype);
  if (tensor->rank < 0 || (tensor->rank && !tensor->shape)) return neo_fail(NEO_BAD_CALL, "The tensor for '%s' has no shape.", spec->name);
  for (int axis = 0; tensor->strides && axis < tensor->rank; axis++) {
    int64_t dense = neo_element_count(tensor->shape + axis + 1, tensor->rank - axis - 1);
    if (tensor->shape[axis] > 1 && tensor->strides[axis] != dense)
      return neo_fail(NEO_BAD_CALL, "The tensor for '%s' is not dense and row-major.", spec->name);
  }
  return 0;
}

/* Inputs */

int GetDLRNumInputs(DLRModelHandle* handle, int* count) {
  ENTRY(selected);
  GIVE(count, model->input_count);
}

int GetDLRInputName(DLRModelHandle* handle, int index, const char** name) {
  ENTRY(selected);
  TENSOR(input);
  GIVE(name, spec->name);
}

int GetDLRInputType(DLRModelHandle* handle, int index, const char** type) {
  ENTRY(selected);
  TENSOR(input);
  GIVE(type, spec->dtype);
}

int GetDLRInputSizeDim(DLRModelHandle* handle, int index, int64_t* size, int* dim) {
  ENTRY(selected);
  TENSOR(input);
  return give_size(session->inputs[index].shape, spec->rank, size, dim);
}

int GetDLRInputShape(DLRModelHandle* handle, int index, int64_t* shape) {
  ENTRY(selected);
  TENSOR(input);
  return give_bytes(shape, session->inputs[index].shape, spec->rank * sizeof *shape);
}

static int set_input(DLRModelHandle* handle, const char* name, const int64_t* shape, const void* input, int dim, bool borrow) {
  ENTRY(selected);
  NOT_GENERATOR;
  NAMED(input);
  NEED(shape || dim <= 0);
  return neo_session_set_input(session, index, (neo_given){input, shape, dim, borrow});
}

int SetDLRInput(DLRModelHandle* handle, const char* name, const int64_t* shape, const void* input, int dim) {
  return set_input(handle, name, shape, input, dim, false);
}

int NeoLendInput(DLRModelHandle* handle, const char* name, const int64_t* shape, const void* input, int dim) {
  return set_input(handle, name, shape, input, dim, true);
}

static int set_tensor(DLRModelHandle* handle, const char* name, const dl_tensor* tensor, bool borrow) {
  ENTRY(selected);
  NOT_GENERATOR;
  NAMED(input);
  NEED(tensor);
  const neo_tensor* spec = &model->inputs[index];
  bool float64 = model->traits & NEO_TABLE && tensor->bits == 64;
  if (check_dlpack(tensor, spec, float64 ? 8 : spec->element_bytes)) return -1;
  neo_session* wide = float64 ? neo_find_entry(self, "float64") : NULL;
  const char* data = tensor->data ? (char*)tensor->data + tensor->byte_offset : NULL;
  return neo_session_set_input(wide ? wide : session, index, (neo_given){data, tensor->shape, tensor->rank, borrow, float64});
}

int SetDLRInputTensor(DLRModelHandle* handle, const char* name, void* tensor) {
  return set_tensor(handle, name, tensor, false);
}

int SetDLRInputTensorZeroCopy(DLRModelHandle* handle, const char* name, void* tensor) {
  return set_tensor(handle, name, tensor, true);
}

int GetDLRInput(DLRModelHandle* handle, const char* name, void* out) {
  ENTRY(selected);
  NAMED(input);
  const neo_input* input = &session->inputs[index];
  if (input->bytes < 0 && self->active == session) return neo_fail(NEO_BAD_CALL, "Input '%s' has not been set.", name);
  if (input->given_width || (self->active != session && model->traits & NEO_TABLE))
    return neo_fail(NEO_BAD_CALL, "Input '%s' was given in another type or width, so it cannot be read back.", name);
  if (session->gpu && neo_gpu_check_process()) return -1;
  return give_bytes(out, input->borrowed ? input->borrowed : input->memory.data, input->bytes);
}

int RunDLRModel(DLRModelHandle* handle) {
  ENTRY(active);
  NOT_GENERATOR;
  return neo_session_run(session);
}

/* Outputs */

int GetDLRNumOutputs(DLRModelHandle* handle, int* count) {
  ENTRY(active);
  GIVE(count, model->output_count);
}

int GetDLROutputName(DLRModelHandle* handle, int index, const char** name) {
  ENTRY(active);
  TENSOR(output);
  GIVE(name, spec->name);
}

int GetDLROutputIndex(DLRModelHandle* handle, const char* name, int* out) {
  ENTRY(active);
  NAMED(output);
  GIVE(out, index);
}

int GetDLROutputType(DLRModelHandle* handle, int index, const char** type) {
  ENTRY(active);
  TENSOR(output);
  GIVE(type, spec->dtype);
}

#define MASK_BITS 64

typedef struct {
  int rank;
  const int64_t* extents;
} output_shape;

/* As the caller is shown it. `room` holds MASK_BITS extents. */
static output_shape shown_shape(const neo_session* session, int index, int64_t* room) {
  const neo_tensor* spec = &session->model->outputs[index];
  output_shape own = {spec->rank, neo_session_output_shape(session, index)};
  bool is_column = own.rank == 1 && session->model->traits & NEO_DLR_FOREST;
  if (session->handle->exact_shapes || !(is_column || spec->squeezed_axes) || own.rank > MASK_BITS) return own;
  int rank = 0;
  for (int axis = 0; axis < own.rank; axis++)
    if (own.extents[axis] != 1 || !(spec->squeezed_axes >> axis & 1)) room[rank++] = own.extents[axis];
  if (is_column) room[rank++] = 1;
  return (output_shape){rank, room};
}

int GetDLROutputSizeDim(DLRModelHandle* handle, int index, int64_t* size, int* dim) {
  ENTRY(active);
  TENSOR(output);
  output_shape shown = shown_shape(session, index, (int64_t[MASK_BITS]){0});
  return give_size(shown.extents, shown.rank, size, dim);
}

int GetDLROutputShape(DLRModelHandle* handle, int index, int64_t* shape) {
  ENTRY(active);
  TENSOR(output);
  output_shape shown = shown_shape(session, index, (int64_t[MASK_BITS]){0});
  return give_bytes(shape, shown.extents, shown.rank * sizeof *shape);
}

int GetDLROutputPtr(DLRModelHandle* handle, int index, const void** out) {
  ENTRY(active);
  TENSOR(output);
  if (!session->has_outputs) return neo_fail(NEO_BAD_CALL, "There are no outputs: the model has not run, or its last run failed.");
  if (session->gpu && neo_gpu_check_process()) return -1;
  GIVE(out, session->outputs[index].data);
}

static size_t output_bytes(const neo_session* session, int index) {
  const neo_tensor* spec = &session->model->outputs[index];
  return neo_element_count(neo_session_output_shape(session, index), spec->rank) * spec->element_bytes;
}

int GetDLROutput(DLRModelHandle* handle, int index, void* out) {
  const void* data;
  ENTRY(active);
  return GetDLROutputPtr(handle, index, &data) ? -1 : give_bytes(out, data, output_bytes(session, index));
}

int GetDLROutputByName(DLRModelHandle* handle, const char* name, void* out) {
  ENTRY(active);
  NAMED(output);
  return GetDLROutput(handle, index, out);
}

int GetDLROutputTensor(DLRModelHandle* handle, int index, void* out) {
  ENTRY(active);
  TENSOR(output);
  const dl_tensor* tensor = out;
  NEED(tensor && tensor->data);
  if (check_dlpack(tensor, spec, spec->element_bytes)) return -1;
  int64_t count = neo_element_count(neo_session_output_shape(session, index), spec->rank);
  if (session->has_outputs && neo_element_count(tensor->shape, tensor->rank) != count)
    return neo_fail(NEO_BAD_CALL, "The tensor for '%s' must have %lld elements.", spec->name, (long long)count);
  return GetDLROutput(handle, index, (char*)tensor->data + tensor->byte_offset);
}

static void delete_managed(dl_managed_tensor* managed) { free(managed); }

int GetDLROutputManagedTensorPtr(DLRModelHandle* handle, int index, const void** out) {
  const void* data;
  NEED(out);
  if (GetDLROutputPtr(handle, index, &data)) return -1;
  ENTRY(active);
  output_shape shown = shown_shape(session, index, (int64_t[MASK_BITS]){0});
  const neo_tensor* spec = &session->model->outputs[index];
  size_t shape_bytes = shown.rank * sizeof(int64_t), bytes = output_bytes(session, index);
  dl_managed_tensor* managed = malloc(sizeof *managed + shape_bytes + bytes);
  if (!managed) return neo_out_of_memory();
  int64_t* shape = memcpy(managed + 1, shown.extents, shape_bytes);
  void* copy = memcpy(shape + shown.rank, data, bytes);
  dl_tensor tensor = {copy, DL_CPU, 0, shown.rank, dlpack_code(spec->dtype), 8 * spec->element_bytes, 1, shape, NULL, 0};
  *managed = (dl_managed_tensor){tensor, NULL, delete_managed};
  *out = managed;
  return 0;
}

/* The rest */

int GetDLRNumWeights(DLRModelHandle* handle, int* count) {
  ENTRY(active);
  GIVE(count, 0);
}

int GetDLRWeightName(DLRModelHandle* handle, int index, const char** name) {
  (void)handle, (void)name;
  return neo_fail(NEO_BAD_CALL, "There is no weight %d: weights are packed into the model.", index);
}

int SetDLRNumThreads(DLRModelHandle* handle, int threads) {
  ENTRY(active);
  if (threads < 0 || threads > NEO_MAX_THREADS)
    return neo_fail(NEO_BAD_CALL, "The thread count must be from 0 to %d, not %d.", NEO_MAX_THREADS, threads);
  neo_set_threads(self, threads, self->pinned);
  return 0;
}

int UseDLRCPUAffinity(DLRModelHandle* handle, int use) {
  ENTRY(active);
  neo_set_threads(self, self->threads, use);
  return 0;
}

int GetDLRHasMetadata(DLRModelHandle* handle, bool* has_metadata) {
  ENTRY(active);
  GIVE(has_metadata, true);
}

/* DLR's Python client reads output shapes after each run only for this backend. */
int GetDLRBackend(DLRModelHandle* handle, const char** name) {
  ENTRY(active);
  GIVE(name, "relayvm");
}

int GetDLRVersion(const char** version) { GIVE(version, "1.10.1"); }

int NeoGetNumThreads(DLRModelHandle* handle, int* threads) {
  ENTRY(active);
  GIVE(threads, self->threads);
}

int NeoRunPacked(DLRModelHandle* handle, const int64_t* plan, const void* data) {
  ENTRY(selected);
  NOT_GENERATOR;
  NEED(plan && data);
  for (int i = 0; i < model->input_count; plan += model->inputs[i++].rank) {
    if (neo_session_set_input(session, i, (neo_given){data, plan, model->inputs[i].rank})) return -1;
    data = (const char*)data + neo_element_count(plan, model->inputs[i].rank) * model->inputs[i].element_bytes;
  }
  if (neo_session_run(session)) return -1;
  for (int i = 0; i < model->output_count; plan += 1 + model->outputs[i++].rank) {
    if (memcmp(plan + 1, neo_session_output_shape(self->active, i), model->outputs[i].rank * sizeof *plan)) return 1;
    if (GetDLROutput(handle, i, (void*)(intptr_t)*plan)) return -1;
  }
  return 0;
}

int NeoGetCpuLevel(DLRModelHandle* handle, const char** level) {
  ENTRY(active);
  GIVE(level, model->level);
}

int NeoSelectEntry(DLRModelHandle* handle, const char* name) {
  ENTRY(selected);
  NEED(name);
  if (!(session = neo_find_entry(self, name))) return neo_fail(NEO_BAD_CALL, "The artifact has no entry '%s'.", name);
  self->selected = self->active = session;
  return 0;
}

int NeoSetSeed(DLRModelHandle* handle, int64_t seed) {
  ENTRY(selected);
  self->seed = seed;
  return 0;
}

int NeoUseExactShapes(DLRModelHandle* handle) {
  ENTRY(selected);
  self->exact_shapes = true;
  return 0;
}

int NeoStartProfile(DLRModelHandle* handle) {
  ENTRY(active);
  free(session->profile);
  session->profile = calloc(2 * model->call_count + 1, sizeof(double));
  session->run.operations = session->profile ? session->profile + model->call_count : NULL;
  return session->profile ? 0 : neo_out_of_memory();
}

int NeoGetProfile(DLRModelHandle* handle, int call, const char** layers, double* operations, double* seconds) {
  ENTRY(active);
  NEED(layers);
  NEED(operations);
  if (!session->profile || call < 0 || call >= model->call_count) return neo_fail(NEO_BAD_CALL, "There is no profile of call %d.", call);
  *layers = model->call_layers[call];
  *operations = session->run.operations[call];
  GIVE(seconds, session->profile[call]);
}
