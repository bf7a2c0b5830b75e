/* A request's life: it waits with a copy of its input, runs with its beams, and then holds only its result. */
#include "requests.h"

#include "errors.h"
#include "libc.h"

#define USUAL_NEW_TOKENS 20 /* as in transformers, where no option sets a length */
#define MOST_SAMPLES (16000 * 60 * 60 * 12)
#define LONGEST_START 4

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

void neo_move_request(NeoRequest* request, neo_queue* queue) {
  neo_queue* old = request->queue;
  if (old) {
    *(request->previous ? &request->previous->next : &old->first) = request->next;
    *(request->next ? &request->next->previous : &old->last) = request->previous;
    old->count--;
  }
  request->queue = queue;
  if (!queue) return;
  request->previous = queue->last;
  request->next = NULL;
  *(queue->last ? &queue->last->next : &queue->first) = request;
  queue->last = request;
  queue->count++;
}

/* The tokens that a decoder starts from where an encoder takes the input. An unset one is a language to detect. */
static int32_t write_start(const NeoRequest* request, int32_t* tokens) {
  const neo_generation* model = request->batch->model;
  int32_t count = 0;
  tokens[count++] = model->start != NEO_UNSET ? model->start : request->options.target_prefix.ids[-1];
  if (model->speech.languages.count) tokens[count++] = request->options.language;
  if (model->speech.languages.count && request->options.task != NEO_UNSET) tokens[count++] = request->options.task;
  if (model->speech.window && !request->with_timestamps) tokens[count++] = model->speech.no_timestamps;
  return count;
}

/* The request, followed by room for its input, and then by its options' lists. */
static NeoRequest* allocate(neo_batch* batch, const NeoOptions* given, int64_t input_count) {
  NeoOptions options = *given;
  NeoIds* lists[] = {&options.eos_token_id, &options.suppress_tokens, &options.begin_suppress_tokens, &options.bad_words_ids,
                     &options.target_prefix};
  int64_t words = input_count;
  for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) words += lists[i]->count;
  NeoRequest* request = (uint64_t)words < SIZE_MAX / 8 ? calloc(1, sizeof *request + words * sizeof(int32_t)) : NULL;
  if (!request) return neo_out_of_memory(), NULL;
  int32_t* place = (int32_t*)(request + 1) + input_count;
  for (size_t i = 0; i < sizeof lists / sizeof *lists; place += lists[i++]->count) {
    if (lists[i]->count) memcpy(place, lists[i]->ids, lists[i]->count * sizeof(int32_t));
    lists[i]->ids = place;
  }
  *request = (NeoRequest){.batch = batch, .options = options, .input = request + 1, .input_count = input_count};
  return request;
}

static NeoRequest* with_audio(neo_batch* batch, NeoInput input, const NeoOptions* options, const char* name) {
  const neo_speech* speech = &batch->model->speech;
  if (input.count && !input.samples) return neo_fail(NEO_BAD_INPUT, "%s has no samples, but the model takes audio.", name), NULL;
  if (input.count > MOST_SAMPLES) return neo_fail(NEO_BAD_INPUT, "%s is over the limit of 12 hours of audio.", name), NULL;
  for (int64_t i = 0; i < input.count; i++)
    if (!__builtin_isfinite(input.samples[i])) return neo_fail(NEO_BAD_INPUT, "%s has a sample that is NaN or infinite.", name), NULL;
  int64_t count = options->truncation ? smaller(input.count, speech->window) : input.count;
  NeoRequest* request = allocate(batch, options, count);
  if (!request) return NULL;
  if (count) memcpy(request->input, input.samples, count * sizeof(float));
  request->source_length = speech->positions;
  request->with_timestamps = count > speech->window;
  return request;
}

/* A truncated prompt leaves room for the new tokens, or for as many as it has itself. */
static int32_t longest_input(const neo_generation* model, const NeoOptions* options) {
  if (model->source_limit) return model->source_limit;
  int32_t new_tokens = options->max_new_tokens == NEO_UNSET ? USUAL_NEW_TOKENS : options->max_new_tokens;
  return model->target_limit - (options->truncation ? smaller(new_tokens - 1, model->target_limit / 2) : 0);
}

/* Truncation keeps the start of an encoder's input, with its end token, and the end of a prompt. */
static NeoRequest* with_ids(neo_batch* batch, NeoInput input, const NeoOptions* options, const char* name) {
  const neo_generation* model = batch->model;
  if (input.count && !input.ids) return neo_fail(NEO_BAD_INPUT, "%s has no ids, but the model takes text.", name), NULL;
  if (!input.count && !model->source_limit && model->start != NEO_UNSET) input = (NeoInput){&model->start, NULL, 1};
  if (!input.count && !model->as_ctranslate2) return neo_fail(NEO_BAD_INPUT, "%s is empty.", name), NULL;
  int32_t limit = longest_input(model, options);
  if (input.count > limit && !options->truncation)
    return neo_fail(NEO_BAD_INPUT, "%s has %lld tokens, and the model takes up to %d.", name, (long long)input.count, limit), NULL;

  int32_t count = smaller(input.count, limit);
  const int32_t* kept = model->source_limit ? input.ids : input.ids + (input.count - count);
  if (neo_check_ids((NeoIds){kept, count}, name, 0, model->source.size)) return NULL;
  NeoRequest* request = allocate(batch, options, count);
  if (!request || !count) return request;
  int32_t* ids = memcpy(request->input, kept, count * sizeof(int32_t));
  if (input.ids[input.count - 1] == model->source_end) ids[count - 1] = model->source_end;
  request->source_length = model->source_limit ? count : 0;
  return request;
}

static int set_lengths(NeoRequest* request, bool scoring, const char* name) {
  const neo_generation* model = request->batch->model;
  NeoOptions* options = &request->options;
  if (model->source_limit && model->start == NEO_UNSET) {
    if (!options->target_prefix.count) return neo_fail(NEO_BAD_INPUT, "The model has no start token. Give one as target_prefix.");
    options->target_prefix.ids++;
    options->target_prefix.count--;
  }
  int32_t start[LONGEST_START];
  int64_t prompt = model->source_limit ? write_start(request, start) : request->input_count;
  int64_t limit = model->target_limit + !model->speech.window; /* the last token needs no position */
  int64_t most = options->max_length == NEO_UNSET ? prompt + USUAL_NEW_TOKENS : options->max_length;
  if (options->max_new_tokens != NEO_UNSET) most = prompt + options->max_new_tokens;
  if (scoring) most = prompt + options->target_prefix.count;
  if (prompt + options->target_prefix.count > limit)
    return neo_fail(NEO_BAD_INPUT, "The target has %d tokens, and the model has room for %lld.", options->target_prefix.count,
                    (long long)(limit - prompt));
  if (most <= prompt && !scoring)
    return neo_fail(NEO_BAD_INPUT, "%s leaves no room: max_length is %lld, and counts the prompt's %lld tokens. Set max_new_tokens.",
                    name, (long long)most, (long long)prompt);
  request->prompt_length = prompt;
  request->most_length = smaller(most, limit);
  request->least_length = smaller(options->min_new_tokens == NEO_UNSET ? options->min_length : prompt + options->min_new_tokens, limit);
  return 0;
}

/* Silence of no length has no words, and CTranslate2 does not translate special tokens alone. */
static bool has_nothing_to_do(const NeoRequest* request) {
  const neo_generation* model = request->batch->model;
  if (request->most_length == request->prompt_length) return true;
  if (request->logits) return false;
  if (model->speech.window || !model->as_ctranslate2) return !request->input_count;
  const int32_t* ids = request->input;
  for (int64_t i = 0; i < request->input_count; i++)
    if (ids[i] != model->source_begin && ids[i] != model->source_end) return false;
  return true;
}

NeoRequest* neo_new_request(neo_batch* batch, NeoInput input, const NeoOptions* options, float* logits, const char* name) {
  if (input.count < 0) return neo_fail(NEO_BAD_CALL, "%s has a negative count.", name), NULL;
  if (logits && batch->model->source_limit && !input.count) return neo_fail(NEO_BAD_INPUT, "%s is empty.", name), NULL;
  NeoRequest* request = (batch->model->speech.window ? with_audio : with_ids)(batch, input, options, name);
  if (!request) return NULL;
  request->random = options->seed == NEO_UNSET ? batch->decoder->handle->seed++ : (uint64_t)options->seed;
  if ((request->logits = logits)) {
    request->options.num_beams = 1;
    request->options.eos_token_id.count = 0;
    request->with_timestamps = false;
  }
  if (set_lengths(request, logits, name)) return free(request), NULL;
  if (has_nothing_to_do(request)) neo_finish_request(request, NEO_FINISHED_AT_END);
  return request;
}

static void* take(char** place, size_t bytes) { return (*place += bytes) - bytes; }

int neo_start_request(NeoRequest* request) {
  const neo_generation* model = request->batch->model;
  size_t beams = 2 * request->options.num_beams;
  size_t token_bytes = (request->most_length + 1) / 2 * 8; /* which keeps what follows aligned */
  size_t page_bytes = neo_pages_for(model, request->most_length) * sizeof(neo_page*);
  size_t source_bytes = neo_pages_for(model, request->source_length) * sizeof(neo_page*);
  char* place = request->storage = calloc(1, beams * (sizeof(neo_beam) + token_bytes + page_bytes) + 2 * token_bytes + source_bytes);
  if (!place) return neo_out_of_memory();
  request->beams = take(&place, beams * sizeof(neo_beam));
  request->spare_beams = request->beams + beams / 2;
  for (size_t i = 0; i < beams; i++) {
    request->beams[i].tokens = take(&place, token_bytes);
    request->beams[i].pages.pages = take(&place, page_bytes);
  }
  request->ended.tokens = take(&place, token_bytes);
  request->saved_logits = take(&place, token_bytes);
  request->source.pages = take(&place, source_bytes);
  neo_start_window(request);
  return 0;
}

static void drop_all_pages(NeoRequest* request) {
  neo_cache* cache = &request->batch->cache;
  while (request->beam_count) neo_drop_pages(cache, &request->beams[--request->beam_count].pages);
  neo_drop_pages(cache, &request->source);
}

void neo_start_window(NeoRequest* request) {
  drop_all_pages(request);
  neo_beam* beam = request->beams;
  if (request->source_length) {
    write_start(request, beam->tokens);
  } else {
    memcpy(beam->tokens, request->input, request->prompt_length * sizeof(int32_t));
  }
  beam->length = request->prompt_length;
  beam->cached = 0;
  beam->score = 0;
  request->beam_count = 1;
  request->ended = (neo_ended){.tokens = request->ended.tokens};
}

int neo_add_result(NeoRequest* request, const int32_t* tokens, int32_t count) {
  if (request->result_count + count > request->result_room) {
    int32_t room = 2 * (request->result_count + count);
    int32_t* larger = realloc(request->result, room * sizeof(int32_t));
    if (!larger) return neo_out_of_memory();
    request->result = larger;
    request->result_room = room;
  }
  for (int32_t i = 0; i < count; i++) request->result[request->result_count++] = tokens[i];
  return 0;
}

void neo_finish_request(NeoRequest* request, enum NeoFinish finish) {
  drop_all_pages(request);
  free(request->storage);
  request->storage = NULL;
  request->finish = finish;
  neo_move_request(request, &request->batch->finished);
}

void neo_fail_request(NeoRequest* request) {
  request->failure = NeoGetLastStatus();
  snprintf(request->why, sizeof request->why, "%s", DLRGetLastError());
  neo_finish_request(request, NEO_FAILED);
}

void neo_free_request(NeoRequest* request) {
  neo_finish_request(request, NEO_FAILED);
  neo_move_request(request, NULL);
  free(request->result);
  free(request);
}
