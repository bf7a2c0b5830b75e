/* The options that force, penalise and ban tokens. */
#include "libc.h"
#include "requests.h"

int32_t neo_forced_token(const NeoRequest* request, const neo_beam* beam) {
  const NeoOptions* options = &request->options;
  int32_t generated = beam->length - request->prompt_length;
  if (generated < options->target_prefix.count) return options->target_prefix.ids[generated];
  if (beam->length == request->most_length - 1 && options->forced_eos_token_id != NEO_UNSET) return options->forced_eos_token_id;
  return beam->length == 1 ? options->forced_bos_token_id : NEO_UNSET;
}

static void ban(neo_logits* logits, NeoIds tokens) {
  for (int32_t i = 0; i < tokens.count; i++) neo_set_logit(logits, tokens.ids[i], NEO_BANNED);
}

static bool ends_with(NeoIds history, const int32_t* tokens, int32_t count) {
  return count <= history.count && !memcmp(history.ids + history.count - count, tokens, count * sizeof *tokens);
}

/* A token is penalised once, however often it came. `zero` is the logit from which the penalty scales. */
static void penalise_repeats(neo_logits* logits, NeoIds history, float penalty, float zero, float* saved) {
  for (int32_t i = 0; i < history.count; i++) saved[i] = logits->values[history.ids[i]] - zero;
  for (int32_t i = 0; i < history.count; i++)
    neo_set_logit(logits, history.ids[i], zero + (saved[i] < 0 ? saved[i] * penalty : saved[i] / penalty));
}

static void ban_repeated_ngrams(neo_logits* logits, NeoIds history, int32_t size) {
  for (int32_t start = 0; start <= history.count - size; start++)
    if (ends_with(history, history.ids + start, size - 1)) neo_set_logit(logits, history.ids[start + size - 1], NEO_BANNED);
}

static void ban_words(neo_logits* logits, NeoIds history, const NeoOptions* options) {
  const int32_t* words = options->bad_words_ids.ids;
  for (int32_t start = 0, stop = 0; stop < options->bad_words_ids.count; stop++) {
    if (words[stop] != NEO_UNSET) continue;
    int32_t length = stop - start;
    bool is_end_alone = length == 1 && neo_lists(options->eos_token_id, words[start]);
    if (length && !is_end_alone && ends_with(history, words + start, length - 1)) neo_set_logit(logits, words[stop - 1], NEO_BANNED);
    start = stop + 1;
  }
}

void neo_constrain(const NeoRequest* request, const neo_beam* beam, neo_logits* logits) {
  const NeoOptions* options = &request->options;
  bool as_ctranslate2 = request->batch->model->as_ctranslate2;
  /* transformers' beam search changes log probabilities, and so leaves their sum short of 1. Every other changes logits. */
  bool on_probabilities = options->num_beams > 1 && !as_ctranslate2;
  int32_t unseen = as_ctranslate2 ? request->prompt_length : 0;
  NeoIds history = {beam->tokens + unseen, beam->length - unseen};
  int32_t first_free = request->prompt_length + (request->prompt_length == 1 && options->forced_bos_token_id != NEO_UNSET);

  if (options->repetition_penalty != 1)
    penalise_repeats(logits, history, options->repetition_penalty, on_probabilities ? logits->log_sum : 0, request->saved_logits);
  if (options->no_repeat_ngram_size) ban_repeated_ngrams(logits, history, options->no_repeat_ngram_size);
  ban_words(logits, history, options);
  ban(logits, options->suppress_tokens);
  if (beam->length < request->least_length) ban(logits, options->eos_token_id);
  if (beam->length == first_free) ban(logits, options->begin_suppress_tokens);
  if (request->with_timestamps) neo_constrain_timestamps(request, beam, logits);
  if (!on_probabilities || options->renormalize_logits) neo_renormalise(logits);
}
