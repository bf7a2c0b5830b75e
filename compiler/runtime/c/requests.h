/* A generator's state: its requests, each with its beams, and the batch that runs them. */
#ifndef NEO_REQUESTS_H_
#define NEO_REQUESTS_H_

#include "kv_cache.h"
#include "logits.h"
#include "session.h"

typedef struct {
  int32_t* tokens; /* the prompt, and then the new ones */
  int32_t length;
  int32_t cached; /* how many have their keys and values in the cache */
  neo_pages pages;
  float score; /* the sum of the new tokens' log probabilities */
} neo_beam;

/* The sequences that have ended. Of all but the best, only their scores matter. */
typedef struct {
  int32_t count;
  float scores[NEO_MAX_BEAMS + 1]; /* the best first */
  int32_t* tokens;                 /* the best one's new tokens, without an end token */
  int32_t length;
  enum NeoFinish finish;
} neo_ended;

typedef struct {
  NeoRequest *first, *last;
  int32_t count;
} neo_queue;

struct NeoRequest {
  struct neo_batch* batch;
  neo_queue* queue;
  NeoRequest *previous, *next;
  NeoOptions options; /* with copies of its lists */
  void* input;        /* ids or samples */
  int64_t input_count;
  float* logits; /* where a request that scores writes */
  uint64_t random;

  int32_t prompt_length, least_length, most_length; /* the last two count the prompt too */
  int32_t source_length;                            /* in positions; 0 without an encoder */
  bool with_timestamps;                             /* its audio is longer than a window */
  int64_t window_start;                             /* in samples */

  void* storage; /* of the following, while it runs */
  neo_beam *beams, *spare_beams;
  int32_t beam_count;
  neo_pages source; /* empty until the encoder has run */
  neo_ended ended;
  float* saved_logits;
  int32_t first_wanted; /* its first row of logits in this step, or NEO_UNSET */

  int32_t* result; /* all the windows' tokens */
  int32_t result_count, result_room;
  int32_t windows;
  bool lost_words; /* a window reached its length before a segment ended */
  float score; /* summed over the windows */
  enum NeoFinish finish;
  enum NeoStatus failure;
  char why[256];
};

typedef struct {
  neo_block memory;
  int64_t bytes;
} neo_list;

typedef struct neo_batch {
  const neo_generation* model;
  neo_session *decoder, *encoder;
  neo_cache cache;
  neo_queue waiting, running, finished;
  neo_list feeds[NEO_FEEDS];
  bool feed_failed;
  neo_candidate* candidates;
} neo_batch;

static inline int32_t neo_pages_for(const neo_generation* model, int32_t tokens) {
  return (tokens + model->page_tokens - 1) / model->page_tokens;
}

static inline bool neo_lists(NeoIds list, int32_t id) {
  for (int32_t i = 0; i < list.count; i++)
    if (list.ids[i] == id) return true;
  return false;
}

/* options.c */
#define NEO_MAX_END_TOKENS 64
int neo_check_ids(NeoIds list, const char* name, int32_t least, int32_t vocabulary_size);
int neo_check_options(const neo_generation* model, const NeoOptions* options);

/* requests.c */
/* With `logits`, it scores. `name` is what a refusal calls the input. */
NeoRequest* neo_new_request(neo_batch* batch, NeoInput input, const NeoOptions* options, float* logits, const char* name);
void neo_move_request(NeoRequest* request, neo_queue* queue);
int neo_start_request(NeoRequest* request);
/* Empties the beams and the cache, and starts again from the prompt. */
void neo_start_window(NeoRequest* request);
int neo_add_result(NeoRequest* request, const int32_t* tokens, int32_t count);
void neo_finish_request(NeoRequest* request, enum NeoFinish finish);
/* With the thread's last error. */
void neo_fail_request(NeoRequest* request);
void neo_free_request(NeoRequest* request);

/* batch.c */
neo_batch* neo_new_batch(neo_handle* handle);
void neo_free_batch(neo_batch* batch);
int neo_step_batch(neo_batch* batch);

/* constraints.c */
/* The only token that may come next, or NEO_UNSET. */
int32_t neo_forced_token(const NeoRequest* request, const neo_beam* beam);
void neo_constrain(const NeoRequest* request, const neo_beam* beam, neo_logits* logits);

/* search.c */
/* Takes a row of logits for each beam, and may end the request. */
int neo_search(NeoRequest* request, neo_logits* rows);

/* speech.c */
/* Writes the window with its margins. */
void neo_copy_window(const NeoRequest* request, float* padded);
int32_t neo_detect_language(const neo_speech* speech, const neo_logits* logits);
void neo_constrain_timestamps(const NeoRequest* request, const neo_beam* beam, neo_logits* logits);
/* Keeps the text of the segments that the window finished, and moves the window past them. */
int neo_advance_window(NeoRequest* request);

#endif
