/* Runs the requests together. Their tokens are the rows of one call, with no padding, and each attends to its own pages. */
#include "errors.h"
#include "libc.h"
#include "requests.h"

#define MOST_BEAMS 128             /* at once; more would gain nothing by the token */
#define MOST_LOGIT_BYTES (32 << 20)
#define MOST_CACHE_BYTES (1 << 30) /* that requests may come to need together; one alone may need more */
#define PROMPT_ROWS 256            /* in a step, so that a long prompt neither takes much memory nor holds up the others */
#define SOURCE_ROWS 1024           /* in a call of the encoder, unless one input has more */
#define RUN_ROWS 48                /* a longer run is cut, to be shared between threads */
#define FEWEST_CANDIDATES (NEO_MAX_BEAMS * (NEO_MAX_END_TOKENS + 1))

neo_batch* neo_new_batch(neo_handle* handle) {
  const neo_generation* model = handle->first->model->generation;
  neo_batch* batch = calloc(1, sizeof *batch);
  neo_candidate* candidates = malloc((model->target.size + FEWEST_CANDIDATES) * sizeof *candidates);
  if (!batch || !candidates) return free(batch), free(candidates), neo_out_of_memory(), NULL;
  batch->model = model;
  batch->decoder = handle->first;
  batch->encoder = neo_find_entry(handle, NEO_ENCODER_ENTRY);
  batch->cache = (neo_cache){.page_bytes = model->page_bytes, .limit = handle->memory_limit};
  batch->candidates = candidates;
  return batch;
}

void neo_free_batch(neo_batch* batch) {
  if (!batch) return;
  neo_queue* queues[] = {&batch->waiting, &batch->running, &batch->finished};
  for (size_t i = 0; i < sizeof queues / sizeof *queues; i++)
    while (queues[i]->first) neo_free_request(queues[i]->first);
  for (int i = 0; i < NEO_FEEDS; i++) neo_block_free(&batch->feeds[i].memory);
  neo_free_cache(&batch->cache);
  free(batch->candidates);
  free(batch);
}

/* Admission */

static int64_t most_pages(const NeoRequest* request) {
  const neo_generation* model = request->batch->model;
  int64_t shared = request->prompt_length / model->page_tokens;
  int64_t own = neo_pages_for(model, request->most_length) - shared;
  return neo_pages_for(model, request->source_length) + shared + own * request->options.num_beams;
}

static void admit(neo_batch* batch) {
  int64_t beams = MOST_LOGIT_BYTES / sizeof(float) / batch->model->target.size;
  int64_t pages = (batch->cache.limit < MOST_CACHE_BYTES ? batch->cache.limit : MOST_CACHE_BYTES) / batch->cache.page_bytes;
  if (beams > MOST_BEAMS) beams = MOST_BEAMS;
  for (const NeoRequest* request = batch->running.first; request; request = request->next) {
    beams -= request->options.num_beams;
    pages -= most_pages(request);
  }
  for (NeoRequest* request; (request = batch->waiting.first);) {
    beams -= request->options.num_beams;
    pages -= most_pages(request);
    if (batch->running.count && (beams < 0 || pages < 0)) return;
    neo_move_request(request, &batch->running);
    if (neo_start_request(request)) neo_fail_request(request);
  }
}

/* An entry's inputs */

static void clear_feeds(neo_batch* batch) {
  for (int i = 0; i < NEO_FEEDS; i++) batch->feeds[i].bytes = 0;
  batch->feed_failed = false;
}

/* Null after a lack of memory, which `run` then reports. */
static void* extend_feed(neo_batch* batch, enum neo_feed feed, int64_t bytes) {
  neo_list* list = &batch->feeds[feed];
  batch->feed_failed = batch->feed_failed || neo_block_grow(&list->memory, list->bytes + bytes);
  return batch->feed_failed ? NULL : list->memory.data + (list->bytes += bytes) - bytes;
}

static void push(neo_batch* batch, enum neo_feed feed, const void* data, int64_t bytes) {
  void* place = extend_feed(batch, feed, bytes);
  if (place) memcpy(place, data, bytes);
}

static void push_address(neo_batch* batch, enum neo_feed feed, const neo_page* page) {
  push(batch, feed, &(int64_t){(uintptr_t)page->data}, sizeof(int64_t));
}

static int32_t row_count(const neo_batch* batch) { return batch->feeds[NEO_FEED_POSITIONS].bytes / sizeof(int32_t); }

/* Makes the rows from `first_row` on attend to these pages. */
static void push_runs(neo_batch* batch, enum neo_feed feed, int32_t first_row, const neo_pages* pages, int32_t keys) {
  neo_row_run run = {first_row, 0, batch->feeds[NEO_FEED_PAGES].bytes / sizeof(int64_t), keys};
  for (int32_t i = 0; i < pages->count; i++) push_address(batch, NEO_FEED_PAGES, pages->pages[i]);
  for (; (run.rows = row_count(batch) - run.first_row) > 0; run.first_row += RUN_ROWS) {
    if (run.rows > RUN_ROWS) run.rows = RUN_ROWS;
    push(batch, feed, &run, sizeof run);
  }
}

static int push_rows(neo_batch* batch, neo_pages* pages, const int32_t* tokens, int32_t start, int32_t stop) {
  int32_t page_tokens = batch->model->page_tokens;
  int32_t first_row = row_count(batch);
  if (neo_own_pages(&batch->cache, pages, start / page_tokens, (stop - 1) / page_tokens)) return -1;
  if (tokens) push(batch, NEO_FEED_TOKENS, tokens + start, (stop - start) * sizeof *tokens);
  for (int32_t position = start; position < stop; position++) {
    push(batch, NEO_FEED_POSITIONS, &position, sizeof position);
    push_address(batch, NEO_FEED_ROW_PAGES, pages->pages[position / page_tokens]);
  }
  push_runs(batch, NEO_FEED_RUNS, first_row, pages, stop);
  return 0;
}

static int run(neo_batch* batch, neo_session* entry) {
  if (batch->feed_failed) return -1;
  for (int i = 0; i < entry->model->input_count; i++) {
    const neo_tensor* spec = &entry->model->inputs[i];
    int64_t width = spec->rank > 1 ? spec->shape[1] : 1;
    int64_t shape[] = {batch->feeds[i].bytes / spec->element_bytes / width, width};
    if (neo_session_set_input(entry, i, (neo_given){batch->feeds[i].memory.data, shape, spec->rank})) return -1;
  }
  return neo_session_run(entry);
}

/* A step */

static bool needs_encoder(const NeoRequest* request) { return request->source_length && !request->source.count; }

static int encode(neo_batch* batch) {
  const neo_speech* speech = &batch->model->speech;
  clear_feeds(batch);
  for (NeoRequest* request = batch->running.first; request; request = request->next) {
    if (!needs_encoder(request)) continue;
    if (row_count(batch) && (speech->window || row_count(batch) + request->source_length > SOURCE_ROWS)) break;
    if (push_rows(batch, &request->source, speech->window ? NULL : request->input, 0, request->source_length)) return -1;
    float* audio = speech->window ? extend_feed(batch, NEO_FEED_TOKENS, (speech->window + 2 * speech->margin) * sizeof *audio) : NULL;
    if (audio) neo_copy_window(request, audio);
  }
  return row_count(batch) || batch->feed_failed ? run(batch, batch->encoder) : 0;
}

/* Adds each beam's tokens that are not cached yet, up to `room` of them. */
static int push_request(neo_batch* batch, NeoRequest* request, int32_t room) {
  int32_t first_row = row_count(batch);
  int32_t start = request->beams->cached;
  int32_t known = start;
  while (known < request->beams->length && request->beams->tokens[known] != NEO_UNSET) known++;
  int32_t stop = known - start > room ? start + room : known;
  if (stop == known) request->first_wanted = batch->feeds[NEO_FEED_WANTED].bytes / sizeof(int32_t);
  for (neo_beam* beam = request->beams; beam < request->beams + request->beam_count; beam++) {
    if (push_rows(batch, &beam->pages, beam->tokens, start, stop)) return -1;
    if (stop == known) push(batch, NEO_FEED_WANTED, &(int32_t){row_count(batch) - 1}, sizeof(int32_t));
    beam->cached = stop;
  }
  if (request->source_length) push_runs(batch, NEO_FEED_SOURCE_RUNS, first_row, &request->source, request->source_length);
  return 0;
}

static void search(const neo_batch* batch, NeoRequest* request) {
  const neo_output* outputs = batch->decoder->outputs;
  int32_t size = batch->model->target.size;
  int32_t blocks = (size + NEO_LOGIT_BLOCK - 1) / NEO_LOGIT_BLOCK;
  neo_logits rows[NEO_MAX_BEAMS];
  for (int32_t i = 0; i < request->beam_count; i++) {
    size_t row = request->first_wanted + i;
    float* values = (float*)outputs[NEO_LOGITS].data + row * size;
    float* peaks = (float*)outputs[NEO_LOGIT_PEAKS].data + row * blocks;
    rows[i] = (neo_logits){values, peaks, size, ((const float*)outputs[NEO_LOG_SUMS].data)[row], 1};
  }
  if (neo_search(request, rows)) neo_fail_request(request);
}

static int decode(neo_batch* batch) {
  clear_feeds(batch);
  for (NeoRequest* request = batch->running.first; request; request = request->next) {
    request->first_wanted = NEO_UNSET;
    int32_t room = PROMPT_ROWS - row_count(batch);
    if (!needs_encoder(request) && push_request(batch, request, room > 1 ? room : 1)) return -1;
  }
  if (!row_count(batch) && !batch->feed_failed) return 0;
  if (!batch->feeds[NEO_FEED_WANTED].bytes) push(batch, NEO_FEED_WANTED, &(int32_t){0}, sizeof(int32_t)); /* it cannot be empty */
  if (run(batch, batch->decoder)) return -1;
  for (NeoRequest *request = batch->running.first, *next; request; request = next) {
    next = request->next;
    if (request->first_wanted != NEO_UNSET) search(batch, request);
  }
  return 0;
}

int neo_step_batch(neo_batch* batch) {
  admit(batch);
  if (!encode(batch) && !decode(batch)) return 0;
  while (batch->running.first) neo_fail_request(batch->running.first);
  return -1;
}
