/* What a handle points to: a loaded model, and all of its state. */
#ifndef NEO_SESSION_H_
#define NEO_SESSION_H_

#include <stdatomic.h>

#include "blocks.h"
#include "gpu_session.h"
#include "model_files.h"
#include "pool.h"

typedef struct {
  neo_block memory;
  int64_t* shape;
  int64_t bytes;        /* -1 until the input is set */
  const void* borrowed; /* the caller's memory, read at each run */
  int64_t given_width;  /* of a table whose rows are padded or rounded as they are copied, or else 0 */
  bool given_float64;
} neo_input;

/* A tensor in the caller's memory. */
typedef struct {
  const void* data;
  const int64_t* shape;
  int rank;
  bool borrow;
  bool float64; /* the input is a table, and these are doubles whatever its own type */
} neo_given;

typedef struct {
  const void* data;
  neo_block copy; /* of a GPU's result */
} neo_output;

/* The state of one entry. */
typedef struct neo_session {
  neo_run run; /* first, so that the driver's callbacks can find the session */
  struct neo_handle* handle;
  struct neo_session* next;
  const neo_model* model;
  neo_input* inputs;
  neo_output* outputs;
  neo_block* regions;
  neo_gpu* gpu;
  bool has_outputs;
  bool refused_shapes; /* in its last run */
  double* profile;
} neo_session;

typedef struct neo_handle {
  neo_files files;
  neo_session* first;
  neo_session* selected; /* the entry whose inputs the caller names */
  neo_session* active;   /* the one that runs: `selected`, unless a table was given in float64 or a size of 1 had to be broadcast */
  int64_t memory_limit;
  uint64_t seed; /* for the next run */
  int threads;
  bool pinned, exact_shapes;
  neo_pool* pool; /* started by the first kernel that is worth sharing */
  struct neo_batch* batch; /* of a generator, from its first use */
  atomic_flag running;
} neo_handle;

neo_handle* neo_open(const char* library_places, const char* params_path, int device, int index);
void neo_close(neo_handle* handle);
void neo_set_threads(neo_handle* handle, int threads, bool pinned);
/* Null if there is no such entry. */
neo_session* neo_find_entry(const neo_handle* handle, const char* name);
/* The index of the tensor called `name`, or -1. */
int neo_find_tensor(const neo_tensor* tensors, int count, const char* kind, const char* name);
int neo_session_set_input(neo_session* session, int index, neo_given given);
int neo_session_run(neo_session* session);
/* Free dimensions are -1 while they are unknown. */
const int64_t* neo_session_output_shape(const neo_session* session, int index);
/* -1 if a dimension is. */
int64_t neo_element_count(const int64_t* shape, int rank);

#endif
