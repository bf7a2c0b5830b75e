/* Generates text with an artifact of a translator, a language model or a speech recogniser.
 *
 * Load it with CreateDLRModel. Submit inputs, and call NeoStep until their requests have ended. Each step adds a token to
 * every running request, and more inputs may be submitted between steps. As in dlr.h, a call returns 0, or -1 with the
 * reason in DLRGetLastError(), and a handle serves one thread at a time.
 */
#ifndef NEO_GENERATE_H_
#define NEO_GENERATE_H_

#include "dlr.h"

#ifdef __cplusplus
extern "C" {
#endif

#define NEO_UNSET (-1)
#define NEO_MAX_BEAMS 64

typedef struct {
  const int32_t* ids;
  int32_t count;
} NeoIds;

enum NeoEarlyStopping { NEO_STOP_WHEN_UNLIKELY, NEO_STOP_WHEN_FULL, NEO_STOP_WHEN_IMPOSSIBLE }; /* False, True, "never" */

/* The fields mean what they do in transformers' GenerationConfig. Start from NeoGetDefaultOptions. */
typedef struct {
  int64_t seed;                           /* of each input's own random numbers, or NEO_UNSET */
  int32_t max_new_tokens, min_new_tokens; /* or NEO_UNSET */
  int32_t max_length, min_length;         /* these count the prompt too, and apply where those above are unset */
  int32_t num_beams, early_stopping;
  int32_t do_sample, top_k;
  int32_t no_repeat_ngram_size, renormalize_logits;
  int32_t forced_bos_token_id, forced_eos_token_id; /* or NEO_UNSET */
  int32_t truncation;                               /* cuts an input that is too long, instead of refusing it */
  int32_t language, task;                           /* Whisper's tokens for them; an unset language is detected */
  float temperature, top_p, min_p;
  float repetition_penalty, length_penalty;
  NeoIds eos_token_id, suppress_tokens, begin_suppress_tokens;
  NeoIds bad_words_ids; /* sequences, each followed by NEO_UNSET */
  NeoIds target_prefix; /* the result is made to start with these */
} NeoOptions;

/* Either ids or, for speech, samples at 16 kHz from -1 to 1. They are copied. */
typedef struct {
  const int32_t* ids;
  const float* samples;
  int64_t count;
} NeoInput;

enum NeoFinish { NEO_UNFINISHED, NEO_FINISHED_AT_END, NEO_FINISHED_AT_LENGTH, NEO_FAILED };

typedef struct {
  NeoIds tokens;  /* the new ones that are settled, without the end token; valid until the next step */
  float score;    /* their log probability, divided by their count to the power of length_penalty */
  int32_t finish; /* a NeoFinish */
} NeoResult;

typedef struct NeoRequest NeoRequest;

/* The model's own settings. Their lists last as long as the handle. */
DLR_DLL int NeoGetDefaultOptions(DLRModelHandle* handle, NeoOptions* options);
/* Gives a request for each input, or none if any is refused. Inputs start in order of length, as there is room. */
DLR_DLL int NeoSubmit(DLRModelHandle* handle, const NeoInput* inputs, int32_t count, const NeoOptions* options,
                      NeoRequest** requests);
/* A request that only follows options->target_prefix, and writes the logits from which each of those tokens would be
 * chosen. `logits` must have a row for each, as wide as NeoGetVocabularySize gives, and last as long as the request.
 * Where a model has no start token, the first of the prefix is that, and gets no row. */
DLR_DLL int NeoSubmitScoring(DLRModelHandle* handle, const NeoInput* input, const NeoOptions* options, float* logits,
                             NeoRequest** request);
/* `unfinished` gets the number of requests that need more steps. If a step fails, so do the requests that were running. */
DLR_DLL int NeoStep(DLRModelHandle* handle, int32_t* unfinished);
/* Fails, with the reason, for a request that has failed. */
DLR_DLL int NeoGetResult(const NeoRequest* request, NeoResult* result);
/* Frees a request, and so cancels one that is unfinished. DeleteDLRModel frees any that are left. */
DLR_DLL void NeoRelease(NeoRequest* request);
/* The memory that holds keys and values. It grows as requests need it, and lasts as long as the handle. */
DLR_DLL int NeoGetCacheBytes(DLRModelHandle* handle, int64_t* bytes);

/* The number of ids that the model can generate. */
DLR_DLL int NeoGetVocabularySize(DLRModelHandle* handle, int32_t* size);
/* The token, in UTF-8, that a generated id stands for. */
DLR_DLL int NeoGetToken(DLRModelHandle* handle, int32_t id, const char** token);
/* The id of a token that could be generated. */
DLR_DLL int NeoGetTargetId(DLRModelHandle* handle, const char* token, int32_t* id);
/* Turns an input's tokens into ids, and adds the special tokens that CTranslate2 would. `ids` needs room for count + 2. */
DLR_DLL int NeoEncodeTokens(DLRModelHandle* handle, const char* const* tokens, int32_t count, int32_t* ids, int32_t* id_count);

#ifdef __cplusplus
}
#endif

#endif
