/* The functions of neo_generate.h. */
#include "errors.h"
#include "libc.h"
#include "requests.h"

/* Declares `batch`, and its `model`. */
#define BATCH                                    \
  neo_batch* batch = batch_of(handle, __func__); \
  if (!batch) return -1;                         \
  const neo_generation* model __attribute__((unused)) = batch->model

static neo_batch* batch_of(DLRModelHandle* handle, const char* function) {
  if (!handle || !*handle) return neo_fail(NEO_BAD_CALL, "%s was given a null handle.", function), NULL;
  neo_handle* self = *handle;
  if (!self->first->model->generation) return neo_fail(NEO_BAD_CALL, "This model does not generate text. Use RunDLRModel."), NULL;
  return self->batch ? self->batch : (self->batch = neo_new_batch(self));
}

int NeoGetDefaultOptions(DLRModelHandle* handle, NeoOptions* options) {
  BATCH;
  NEED(options);
  *options = model->defaults;
  return 0;
}

/* Requests */

typedef struct {
  int64_t length;
  int32_t number;
} ordered;

/* Inputs of like length end together, and the longest should not be left to run alone at the end. */
static int longest_first(const void* left, const void* right) {
  const ordered *a = left, *b = right;
  return a->length != b->length ? (a->length < b->length) - (a->length > b->length) : a->number - b->number;
}

static void enqueue(NeoRequest* request) {
  if (!request->finish) neo_move_request(request, &request->batch->waiting);
}

int NeoSubmit(DLRModelHandle* handle, const NeoInput* inputs, int32_t count, const NeoOptions* options, NeoRequest** requests) {
  BATCH;
  NEED(options && count >= 0 && (!count || (inputs && requests)));
  if (neo_check_options(model, options)) return -1;
  ordered* order = calloc(count + 1u, sizeof *order);
  if (!order) return neo_out_of_memory();
  for (int32_t i = 0; i < count; i++) {
    char name[32];
    snprintf(name, sizeof name, count > 1 ? "Input %d" : "The input", i + 1);
    order[i] = (ordered){inputs[i].count, i};
    if ((requests[i] = neo_new_request(batch, inputs[i], options, NULL, name))) continue;
    for (; i--; requests[i] = NULL) neo_free_request(requests[i]);
    return free(order), -1;
  }
  qsort(order, count, sizeof *order, longest_first);
  for (int32_t i = 0; i < count; i++) enqueue(requests[order[i].number]);
  free(order);
  return 0;
}

int NeoSubmitScoring(DLRModelHandle* handle, const NeoInput* input, const NeoOptions* options, float* logits, NeoRequest** request) {
  BATCH;
  NEED(input && options && logits && request);
  if (neo_check_options(model, options) || !(*request = neo_new_request(batch, *input, options, logits, "The input"))) return -1;
  enqueue(*request);
  return 0;
}

int NeoStep(DLRModelHandle* handle, int32_t* unfinished) {
  BATCH;
  NEED(unfinished);
  int status = neo_step_batch(batch);
  *unfinished = batch->waiting.count + batch->running.count;
  return status;
}

int NeoGetResult(const NeoRequest* request, NeoResult* result) {
  NEED(request && result);
  float score = request->windows ? request->score / request->windows : 0;
  *result = (NeoResult){{request->result, request->result_count}, score, request->finish};
  return request->finish == NEO_FAILED ? neo_fail(request->failure, "%s", request->why) : 0;
}

void NeoRelease(NeoRequest* request) {
  if (request) neo_free_request(request);
}

int NeoGetCacheBytes(DLRModelHandle* handle, int64_t* bytes) {
  BATCH;
  NEED(bytes);
  *bytes = batch->cache.bytes;
  return 0;
}

/* Vocabularies */

static const void* table(const neo_batch* batch, int64_t offset) { return batch->decoder->handle->files.weights + offset; }

static const char* token_of(const neo_batch* batch, const neo_vocabulary* vocabulary, int32_t id) {
  return table(batch, vocabulary->text + ((const int32_t*)table(batch, vocabulary->starts))[id]);
}

static int require_tokens(const neo_vocabulary* vocabulary) {
  return vocabulary->named ? 0 : neo_fail(NEO_BAD_INPUT, "The model came with no vocabulary, so it takes and gives only ids.");
}

/* Of equal tokens, the first. */
static int find_token(const neo_batch* batch, const neo_vocabulary* vocabulary, const char* token, int32_t otherwise, int32_t* id) {
  NEED(token && id);
  if (require_tokens(vocabulary)) return -1;
  const int32_t* order = table(batch, vocabulary->order);
  int32_t low = 0;
  for (int32_t high = vocabulary->size - 1; low < high;) {
    int32_t middle = low + (high - low) / 2;
    if (strcmp(token_of(batch, vocabulary, order[middle]), token) < 0) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  *id = strcmp(token_of(batch, vocabulary, order[low]), token) ? otherwise : order[low];
  return *id != NEO_UNSET ? 0 : neo_fail(NEO_BAD_INPUT, "The token '%.100s' is not in the model's vocabulary.", token);
}

int NeoGetVocabularySize(DLRModelHandle* handle, int32_t* size) {
  BATCH;
  NEED(size);
  *size = model->target.size;
  return 0;
}

int NeoGetToken(DLRModelHandle* handle, int32_t id, const char** token) {
  BATCH;
  NEED(token);
  if (require_tokens(&model->target) || neo_check_ids((NeoIds){&id, 1}, __func__, 0, model->target.size)) return -1;
  *token = token_of(batch, &model->target, id);
  return 0;
}

int NeoGetTargetId(DLRModelHandle* handle, const char* token, int32_t* id) {
  BATCH;
  return find_token(batch, &model->target, token, NEO_UNSET, id);
}

int NeoEncodeTokens(DLRModelHandle* handle, const char* const* tokens, int32_t count, int32_t* ids, int32_t* id_count) {
  BATCH;
  NEED((tokens || !count) && ids && id_count);
  *id_count = 0;
  if (model->adds_begin) ids[(*id_count)++] = model->source_begin;
  for (int32_t i = 0; i < count; i++)
    if (find_token(batch, &model->source, tokens[i], model->source.unknown, &ids[(*id_count)++])) return -1;
  if (model->adds_end) ids[(*id_count)++] = model->source_end;
  return 0;
}
