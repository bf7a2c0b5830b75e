/* Refuses options that are out of range, by name. */
#include "errors.h"
#include "requests.h"

#define REQUIRE(condition, field, wanted) \
  if (!(condition)) return neo_fail(NEO_BAD_INPUT, #field " must be " wanted ", not %.9g.", (double)options->field)
#define IDS(field, least) neo_check_ids(options->field, #field, least, model->target.size)
#define ID(field) neo_check_ids((NeoIds){&options->field, 1}, #field, NEO_UNSET, model->target.size)

int neo_check_ids(NeoIds list, const char* name, int32_t least, int32_t vocabulary_size) {
  if (list.count < 0 || (list.count && !list.ids)) return neo_fail(NEO_BAD_CALL, "%s is a null pointer, or has a negative count.", name);
  for (int32_t i = 0; i < list.count; i++)
    if (list.ids[i] < least || list.ids[i] >= vocabulary_size)
      return neo_fail(NEO_BAD_INPUT, "%s has the id %d, but the model's ids are 0 to %d.", name, list.ids[i], vocabulary_size - 1);
  return 0;
}

int neo_check_options(const neo_generation* model, const NeoOptions* options) {
  REQUIRE(options->max_new_tokens > 0 || options->max_new_tokens == NEO_UNSET, max_new_tokens, "at least 1");
  REQUIRE(options->max_length > 0 || options->max_length == NEO_UNSET, max_length, "at least 1");
  REQUIRE(options->min_new_tokens >= NEO_UNSET, min_new_tokens, "at least 0");
  REQUIRE(options->min_length >= NEO_UNSET, min_length, "at least 0");
  REQUIRE(options->num_beams >= 1 && options->num_beams <= NEO_MAX_BEAMS, num_beams, "from 1 to 64");
  REQUIRE(options->early_stopping >= 0 && options->early_stopping <= NEO_STOP_WHEN_IMPOSSIBLE, early_stopping, "0, 1 or 2");
  REQUIRE(options->top_k >= 0, top_k, "at least 0");
  REQUIRE(options->no_repeat_ngram_size >= 0, no_repeat_ngram_size, "at least 0");
  REQUIRE(!options->do_sample || (options->temperature > 0 && options->temperature < 1e30f), temperature, "above 0");
  REQUIRE(options->top_p >= 0 && options->top_p <= 1, top_p, "from 0 to 1");
  REQUIRE(options->min_p >= 0 && options->min_p <= 1, min_p, "from 0 to 1");
  REQUIRE(options->repetition_penalty >= 1e-3f && options->repetition_penalty <= 1e3f, repetition_penalty, "from 0.001 to 1000");
  REQUIRE(options->length_penalty >= -6 && options->length_penalty <= 6, length_penalty, "from -6 to 6");
  REQUIRE(options->language == NEO_UNSET || neo_lists(model->speech.languages, options->language), language, "one of the model's");
  if (options->do_sample && options->num_beams > 1)
    return neo_fail(NEO_BAD_INPUT, "do_sample needs num_beams to be 1, but it is %d. Turn off one of them.", options->num_beams);
  if (options->eos_token_id.count > NEO_MAX_END_TOKENS) return neo_fail(NEO_BAD_INPUT, "eos_token_id has over %d ids.", NEO_MAX_END_TOKENS);
  bool failed = IDS(eos_token_id, 0) || IDS(suppress_tokens, 0) || IDS(begin_suppress_tokens, 0) || IDS(target_prefix, 0) ||
                IDS(bad_words_ids, NEO_UNSET) || ID(forced_bos_token_id) || ID(forced_eos_token_id) || ID(task);
  return failed ? -1 : 0;
}
