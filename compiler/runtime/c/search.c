/* Chooses each request's next tokens: greedily, by sampling, or by beam search. */
#include "errors.h"
#include "libc.h"
#include "requests.h"

static float per_length(const NeoRequest* request, float score, int32_t length) {
  return score / pow(length - request->prompt_length, request->options.length_penalty);
}

/* Records a beam that ends with this token, or where it stands if that is NEO_UNSET. */
static void add_ended(NeoRequest* request, const neo_beam* beam, int32_t id, float total) {
  neo_ended* ended = &request->ended;
  float score = per_length(request, total, beam->length + 1);
  int32_t at = ended->count < NEO_MAX_BEAMS ? ended->count : NEO_MAX_BEAMS;
  for (ended->count++; at && score > ended->scores[at - 1]; at--) ended->scores[at] = ended->scores[at - 1];
  ended->scores[at] = score;
  if (at) return;
  bool is_end = id == NEO_UNSET || neo_lists(request->options.eos_token_id, id);
  bool is_forced = beam->length + 1 == request->most_length && id == request->options.forced_eos_token_id;
  ended->length = beam->length - request->prompt_length;
  memcpy(ended->tokens, beam->tokens + request->prompt_length, ended->length * sizeof(int32_t));
  if (!is_end) ended->tokens[ended->length++] = id;
  ended->finish = is_end && !is_forced ? NEO_FINISHED_AT_END : NEO_FINISHED_AT_LENGTH;
}

static int end_search(NeoRequest* request) {
  const neo_ended* ended = &request->ended;
  request->score += ended->scores[0];
  request->windows++;
  if (request->with_timestamps) return neo_advance_window(request);
  if (neo_add_result(request, ended->tokens + request->result_count, ended->length - request->result_count)) return -1;
  neo_finish_request(request, ended->finish);
  return 0;
}

static bool ends(const NeoRequest* request, const neo_beam* beam, int32_t id) {
  return id == NEO_UNSET || beam->length + 1 == request->most_length || neo_lists(request->options.eos_token_id, id);
}

static int search_one_beam(NeoRequest* request, neo_logits* logits) {
  neo_beam* beam = request->beams;
  const NeoOptions* options = &request->options;
  if (request->logits)
    memcpy(request->logits + (size_t)(beam->length - request->prompt_length) * logits->count, logits->values, logits->count * sizeof(float));
  int32_t id = neo_forced_token(request, beam);
  if (id == NEO_UNSET) {
    neo_constrain(request, beam, logits);
    id = options->do_sample ? neo_sample_token(logits, options, &request->random, request->batch->candidates) : neo_best_token(logits);
    if (id != NEO_UNSET) beam->score += logits->values[id] - logits->log_sum;
  }
  if (ends(request, beam, id)) {
    add_ended(request, beam, id, beam->score);
    return end_search(request);
  }
  beam->tokens[beam->length++] = id;
  return request->with_timestamps ? 0 : neo_add_result(request, &id, 1);
}

/* There are enough candidates to fill the beams even if every beam's best are end tokens. */
static neo_ranking rank_candidates(NeoRequest* request, neo_logits* rows) {
  const NeoOptions* options = &request->options;
  int32_t per_beam = options->eos_token_id.count > 1 ? options->eos_token_id.count + 1 : 2;
  neo_ranking ranking = {request->batch->candidates, 0, per_beam * options->num_beams};
  for (int32_t i = 0; i < request->beam_count; i++) {
    const neo_beam* beam = &request->beams[i];
    int32_t forced = neo_forced_token(request, beam);
    if (forced != NEO_UNSET) {
      neo_offer(&ranking, (neo_candidate){beam->score, i, forced});
      continue;
    }
    neo_constrain(request, beam, &rows[i]);
    neo_offer_logits(&ranking, &rows[i], i, beam->score);
  }
  neo_sort_ranking(&ranking);
  return ranking;
}

static void extend(neo_beam* child, const neo_beam* parent, neo_candidate candidate) {
  memcpy(child->tokens, parent->tokens, parent->length * sizeof(int32_t));
  child->tokens[parent->length] = candidate.id;
  child->length = parent->length + 1;
  child->cached = parent->cached;
  child->score = candidate.score;
  neo_share_pages(&child->pages, &parent->pages);
}

/* CTranslate2 stops once enough beams have ended. transformers goes on while a live one looks able to join the best. */
static bool should_stop(const NeoRequest* request, bool best_has_ended) {
  const NeoOptions* options = &request->options;
  const neo_ended* ended = &request->ended;
  if (!request->beam_count) return true;
  if (request->batch->model->as_ctranslate2) return options->length_penalty ? ended->count >= options->num_beams : best_has_ended;
  if (ended->count < options->num_beams) return false;
  if (options->early_stopping == NEO_STOP_WHEN_FULL) return true;
  bool gains_by_length = options->early_stopping == NEO_STOP_WHEN_IMPOSSIBLE && options->length_penalty > 0;
  const neo_beam* best = request->beams;
  return per_length(request, best->score, gains_by_length ? request->most_length : best->length) <= ended->scores[options->num_beams - 1];
}

static int search_beams(NeoRequest* request, neo_logits* rows) {
  neo_ranking ranking = rank_candidates(request, rows);
  neo_beam *parents = request->beams, *children = request->spare_beams;
  int32_t width = request->options.num_beams;
  int32_t count = 0;
  /* Just after a prefix, CTranslate2 lets only the best candidate end. Another that would end leaves its beam empty. */
  int32_t prefix = request->batch->model->as_ctranslate2 ? request->options.target_prefix.count : 0;
  bool only_best_may_end = prefix && parents->length == request->prompt_length + prefix;
  for (int32_t i = 0, empty = 0; i < ranking.count && count + empty < width; i++) {
    neo_candidate candidate = ranking.items[i];
    const neo_beam* parent = &parents[candidate.beam];
    if (!ends(request, parent, candidate.id)) {
      extend(&children[count++], parent, candidate);
    } else if (i && only_best_may_end) {
      empty++;
    } else if (i < width) {
      add_ended(request, parent, candidate.id, candidate.score);
    }
  }
  if (!ranking.count) add_ended(request, parents, NEO_UNSET, parents->score);
  bool best_has_ended = ranking.count && ends(request, parents, ranking.items[0].id);
  for (int32_t i = 0; i < request->beam_count; i++) neo_drop_pages(&request->batch->cache, &parents[i].pages);
  request->beams = children;
  request->spare_beams = parents;
  request->beam_count = count;
  return should_stop(request, best_has_ended) ? end_search(request) : 0;
}

int neo_search(NeoRequest* request, neo_logits* rows) {
  for (int32_t i = 0; i < request->beam_count; i++)
    if (!__builtin_isfinite(rows[i].log_sum)) return neo_fail(NEO_BAD_INPUT, "The model's logits for this input are NaN or infinite.");
  neo_beam* beam = request->beams;
  if (beam->cached < beam->length) {
    request->options.language = beam->tokens[beam->cached] = neo_detect_language(&request->batch->model->speech, rows);
    return 0;
  }
  return request->options.num_beams > 1 ? search_beams(request, rows) : search_one_beam(request, rows);
}
