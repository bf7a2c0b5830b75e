/* Whisper's languages and windows. Long audio is decoded with timestamps, so that a window ends between two segments. */
#include "requests.h"

void neo_copy_window(const NeoRequest* request, float* padded) {
  const neo_speech* speech = &request->batch->model->speech;
  const float* samples = (const float*)request->input + request->window_start;
  int64_t left = request->input_count - request->window_start;
  float* window = padded + speech->margin;
  for (int32_t i = 0; i < speech->window; i++) window[i] = i < left ? samples[i] : 0;
  for (int32_t i = 1; i <= speech->margin; i++) {
    window[-i] = window[i];
    window[speech->window - 1 + i] = window[speech->window - 1 - i];
  }
}

int32_t neo_detect_language(const neo_speech* speech, const neo_logits* logits) {
  int32_t best = speech->languages.ids[0];
  for (int32_t i = 1; i < speech->languages.count; i++)
    if (logits->values[speech->languages.ids[i]] > logits->values[best]) best = speech->languages.ids[i];
  return best;
}

/* A segment is a timestamp, its text and a later timestamp. The next may start at the same time. */
void neo_constrain_timestamps(const NeoRequest* request, const neo_beam* beam, neo_logits* logits) {
  const neo_generation* model = request->batch->model;
  int32_t zero = model->speech.no_timestamps + 1;
  const int32_t* tokens = beam->tokens + request->prompt_length;
  int32_t count = beam->length - request->prompt_length;
  bool after_timestamp = count >= 1 && tokens[count - 1] >= zero;
  bool has_closed = after_timestamp && count >= 2 && tokens[count - 2] < zero;
  int32_t earliest = zero;
  for (int32_t i = 0; i < count; i++)
    if (tokens[i] >= zero) earliest = tokens[i] + !has_closed;

  neo_ban_range(logits, zero - 1, earliest);
  if (has_closed) neo_ban_range(logits, 0, model->defaults.eos_token_id.ids[0]); /* the text tokens */
  if (after_timestamp && !has_closed) neo_ban_range(logits, zero, logits->count);
  if (!count) neo_ban_range(logits, zero + model->speech.latest_start + 1, logits->count);
  if (!count || neo_log_sum(logits, zero, logits->count) > neo_largest_logit(logits, 0, zero)) neo_ban_range(logits, 0, zero);
}

int neo_advance_window(NeoRequest* request) {
  const neo_speech* speech = &request->batch->model->speech;
  const int32_t* tokens = request->ended.tokens;
  int32_t zero = speech->no_timestamps + 1;
  int32_t count = request->ended.length;
  int32_t kept = count;
  int64_t advance = speech->window;
  bool ends_in_silence = count >= 2 && tokens[count - 1] >= zero && tokens[count - 2] < zero;
  for (int32_t i = 1; i < count && !ends_in_silence; i++) {
    if (tokens[i - 1] <= zero || tokens[i] < zero) continue;
    kept = i;
    advance = (int64_t)(tokens[i - 1] - zero) * (speech->window / speech->positions);
  }
  for (int32_t i = 0; i < kept; i++)
    if (tokens[i] < zero && neo_add_result(request, &tokens[i], 1)) return -1;

  request->lost_words |= kept == count && request->ended.finish == NEO_FINISHED_AT_LENGTH;
  request->window_start += advance;
  request->options.target_prefix.count = 0;
  if (request->window_start < request->input_count) {
    neo_start_window(request);
  } else {
    neo_finish_request(request, request->lost_words ? NEO_FINISHED_AT_LENGTH : NEO_FINISHED_AT_END);
  }
  return 0;
}
