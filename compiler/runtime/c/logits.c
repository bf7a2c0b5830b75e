#include "logits.h"

#include "libc.h"

#define NEGLIGIBLE 20.0f /* a logit this far below the largest adds nothing to a sum */
#define LEAST_MASS 0.1   /* below this, too many of the sum's digits have cancelled */

void neo_set_logit(neo_logits* logits, int32_t id, float value) {
  if (logits->mass) logits->mass += (double)expf(value - logits->log_sum) - expf(logits->values[id] - logits->log_sum);
  logits->values[id] = value;
  if (value > logits->peaks[id / NEO_LOGIT_BLOCK]) logits->peaks[id / NEO_LOGIT_BLOCK] = value;
}

void neo_ban_range(neo_logits* logits, int32_t start, int32_t stop) {
  for (int32_t id = start; id < stop && id < logits->count; id++) logits->values[id] = NEO_BANNED;
  logits->mass = 0;
}

float neo_largest_logit(const neo_logits* logits, int32_t start, int32_t stop) {
  float largest = NEO_BANNED;
  for (int32_t id = start; id < stop; id++) largest = logits->values[id] > largest ? logits->values[id] : largest;
  return largest;
}

float neo_log_sum(const neo_logits* logits, int32_t start, int32_t stop) {
  float largest = neo_largest_logit(logits, start, stop);
  double sum = 0;
  for (int32_t id = start; id < stop; id++)
    if (logits->values[id] > largest - NEGLIGIBLE) sum += expf(logits->values[id] - largest);
  return sum ? largest + log(sum) : largest;
}

void neo_renormalise(neo_logits* logits) {
  bool is_usable = logits->mass >= LEAST_MASS && logits->mass <= 1 / LEAST_MASS;
  logits->log_sum = is_usable ? logits->log_sum + log(logits->mass) : neo_log_sum(logits, 0, logits->count);
  logits->mass = 1;
}

/* A ranking is a heap, with its worst candidate first. */

static bool is_worse(neo_candidate a, neo_candidate b) {
  if (a.score != b.score) return a.score < b.score;
  return a.beam != b.beam ? a.beam > b.beam : a.id > b.id;
}

static void replace_worst(neo_candidate* heap, int32_t count, neo_candidate candidate) {
  int32_t at = 0;
  for (int32_t child; (child = 2 * at + 1) < count; at = child) {
    if (child + 1 < count && is_worse(heap[child + 1], heap[child])) child++;
    if (!is_worse(heap[child], candidate)) break;
    heap[at] = heap[child];
  }
  heap[at] = candidate;
}

static float score_to_beat(const neo_ranking* ranking) {
  return ranking->count < ranking->most ? NEO_BANNED : ranking->items[0].score;
}

void neo_offer(neo_ranking* ranking, neo_candidate candidate) {
  neo_candidate* heap = ranking->items;
  if (!(candidate.score > score_to_beat(ranking))) return;
  if (ranking->count == ranking->most) return replace_worst(heap, ranking->count, candidate);
  int32_t at = ranking->count++;
  for (; at && is_worse(candidate, heap[(at - 1) / 2]); at = (at - 1) / 2) heap[at] = heap[(at - 1) / 2];
  heap[at] = candidate;
}

static void offer_shifted(neo_ranking* ranking, const neo_logits* logits, int32_t beam, float shift, float score) {
  float least = score_to_beat(ranking);
  for (int32_t start = 0; start < logits->count; start += NEO_LOGIT_BLOCK) {
    if (logits->peaks[start / NEO_LOGIT_BLOCK] - shift + score <= least) continue;
    for (int32_t id = start; id < start + NEO_LOGIT_BLOCK && id < logits->count; id++) {
      float total = logits->values[id] - shift + score;
      if (!(total > least)) continue;
      neo_offer(ranking, (neo_candidate){total, beam, id});
      least = score_to_beat(ranking);
    }
  }
}

void neo_offer_logits(neo_ranking* ranking, const neo_logits* logits, int32_t beam, float score) {
  offer_shifted(ranking, logits, beam, logits->log_sum, score);
}

void neo_sort_ranking(neo_ranking* ranking) {
  for (int32_t last = ranking->count - 1; last > 0; last--) {
    neo_candidate worst = ranking->items[0];
    replace_worst(ranking->items, last, ranking->items[last]);
    ranking->items[last] = worst;
  }
}

int32_t neo_best_token(const neo_logits* logits) {
  neo_candidate best = {.id = NEO_UNSET};
  offer_shifted(&(neo_ranking){&best, 0, 1}, logits, 0, 0, 0);
  return best.id;
}

/* Sampling. A candidate's score becomes its weight, of which the best token's is 1. */

/* SplitMix64, from 0 up to 1. */
static double next_uniform(uint64_t* state) {
  uint64_t bits = *state += 0x9E3779B97F4A7C15u;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9u;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EBu;
  return ((bits ^ bits >> 31) >> 11) * 0x1p-53;
}

static double total_weight(const neo_ranking* ranking) {
  double total = 0;
  for (int32_t i = 0; i < ranking->count; i++) total += ranking->items[i].score;
  return total;
}

/* Keeps the fewest best candidates that have `share` of the weight. */
static void keep_nucleus(neo_ranking* ranking, float share) {
  double total = total_weight(ranking);
  float least = (1 - share) * total / ranking->count / 2; /* all lighter ones together are outside it, and need no sorting */
  neo_ranking heavy = {ranking->items, 0, ranking->count};
  for (int32_t i = 0; i < ranking->count; i++)
    if (ranking->items[i].score >= least) neo_offer(&heavy, ranking->items[i]);
  neo_sort_ranking(&heavy);
  double kept = heavy.items[0].score;
  for (ranking->count = 1; ranking->count < heavy.count && kept < share * total;) kept += heavy.items[ranking->count++].score;
}

int32_t neo_sample_token(const neo_logits* logits, const NeoOptions* options, uint64_t* random, neo_candidate* room) {
  int32_t best = neo_best_token(logits);
  if (best == NEO_UNSET) return best;
  neo_ranking ranking = {room, 0, options->top_k};
  if (options->top_k && options->top_k < logits->count) {
    offer_shifted(&ranking, logits, 0, 0, 0);
  } else {
    for (int32_t id = 0; id < logits->count; id++) room[ranking.count++] = (neo_candidate){logits->values[id], 0, id};
  }
  for (int32_t i = 0; i < ranking.count; i++) room[i].score = expf((room[i].score - logits->values[best]) / options->temperature);
  if (options->top_p < 1) keep_nucleus(&ranking, options->top_p);
  for (int32_t i = 0; i < ranking.count; i++)
    if (room[i].score < options->min_p) room[i].score = 0;

  double left = next_uniform(random) * total_weight(&ranking);
  for (int32_t i = 0; i < ranking.count; i++)
    if ((left -= room[i].score) < 0) return room[i].id;
  return best;
}
