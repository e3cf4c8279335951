// For each row of logits, picks the token at an index of a sequence and appends it to the
// sequence's history. An index inside the prompt is only scored. Appending is a stage of its own,
// since a row's penalties count the drafts that earlier rows replace.
//
// Layout: Settings and Result mirror ir/sampling.py. Scratch is two rows for each worker.
// Reduction order: see scores.h. One thread handles a whole row.
#include "kernels/attention/scores.h"
#include "kernels/views.h"

namespace ritorno::RITORNO_ISA {
namespace {

constexpr int kMaxTopLogprobs = 20;
constexpr int kMaxLogprobTokens = 256;
constexpr float kMaxMargin = 3;

struct Settings {
  uint32_t noise_key[2];
  int32_t prompt_tokens;
  int32_t min_length;  // Stop tokens are barred below this index.
  int32_t top_k;       // 0 for all.
  int32_t logprobs;    // Best tokens to list; -1 for no log probabilities at all.
  int32_t prompt_logprobs;
  int32_t bias_count;
  int32_t stop_count;
  int32_t named_count;  // Tokens whose log probabilities the request asks for by id.
  float temperature;
  float top_p;
  float min_p;
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;

  struct Bias {
    int32_t token;
    float value;
  };
  const Bias* biases() const { return reinterpret_cast<const Bias*>(this + 1); }
  const int32_t* stops() const { return reinterpret_cast<const int32_t*>(biases() + bias_count); }
  const int32_t* named_tokens() const { return stops() + stop_count; }
};

struct Result {
  int32_t token;
  int32_t rank;
  float logprob;
  int32_t top_tokens[kMaxTopLogprobs];
  float top_logprobs[kMaxTopLogprobs];
  int32_t is_finite;  // Whether every logit was. If not, the other fields mean nothing.
  float named_logprobs[kMaxLogprobTokens];
  float margin;  // In logits: how far the token was ahead of the next best, noise and all.
};

struct Arguments {
  LiveRows rows;
  Rows<const float> logits;
  int64_t vocabulary;
  const int32_t* table_rows;
  const int32_t* indices;
  Rows<const int32_t> settings;
  Rows<int32_t> history;
  Rows<int32_t> results;
  const int32_t* mask_rows;    // Where one is not negative, the row takes that row of `masks`.
  Rows<const uint32_t> masks;  // A bit for each token that a grammar allows.
  int64_t reports_margin;
  int64_t reports_processed;  // For a token that is drawn: the scores that it was drawn from.
  int64_t reports_logits;     // And not log probabilities.
  int64_t first_timestamp;    // 0 for a model that has none.
  float* scratch;
  RITORNO_FIELDS(rows, logits, vocabulary, table_rows, indices, settings, history, results,
                 mask_rows, masks, reports_margin, reports_processed, reports_logits,
                 first_timestamp, scratch)
};

int64_t scratch_row_floats(const Arguments& arguments) {
  return round_up(arguments.vocabulary, 16);
}

int64_t scratch_bytes(const Arguments& arguments, int threads) {
  return 2 * threads * scratch_row_floats(arguments) * sizeof(float);
}

void penalize(const Settings& settings, const int32_t* history, int32_t length, float* scores,
              int32_t* counts) {
  constexpr int32_t kDone = -1;
  for (int32_t at = 0; at < length; ++at) counts[history[at]] = 0;
  for (int32_t at = settings.prompt_tokens; at < length; ++at) ++counts[history[at]];
  for (int32_t at = 0; at < length; ++at) {
    int32_t& count = counts[history[at]];
    if (count == kDone) continue;
    float& score = scores[history[at]];
    score = score > 0 ? score / settings.repetition_penalty : score * settings.repetition_penalty;
    if (count > 0) score -= settings.frequency_penalty * float(count) + settings.presence_penalty;
    count = kDone;
  }
}

// The logits after bias, barred stop tokens and penalties: `adjusted`, or themselves if none apply.
Scores adjust(const Settings& settings, Scores logits, const int32_t* history, int32_t index,
              float* adjusted, float* spare) {
  const bool too_short = index < settings.min_length;
  const bool penalized = settings.repetition_penalty != 1 || settings.presence_penalty != 0 ||
                         settings.frequency_penalty != 0;
  if (!too_short && !penalized && settings.bias_count == 0) return logits;
  std::copy_n(logits.data, logits.size, adjusted);
  for (int32_t at = 0; at < settings.bias_count; ++at) {
    adjusted[settings.biases()[at].token] += settings.biases()[at].value;
  }
  for (int32_t at = 0; too_short && at < settings.stop_count; ++at) {
    adjusted[settings.stops()[at]] = -kInfinity;
  }
  if (penalized) penalize(settings, history, index, adjusted, reinterpret_cast<int32_t*>(spare));
  return {adjusted, logits.size};
}

// An allowed token outranks every other, even if it is a barred stop token.
Scores apply_mask(Scores scores, const uint32_t* mask, float* masked) {
  const Floats lowest = broadcast(-1e37f);
  scores.each([&](int64_t token, Floats values) {
    const Words bits = (Words{} + (mask[token / 32] >> token % 32)) >> Words(lane_numbers());
    store(masked + token,
          (bits & 1) != 0 ? (values > lowest ? values : lowest) : broadcast(-kInfinity));
  });
  return {masked, scores.size};
}

// Bars all other tokens if the timestamps together are more probable than each of them.
void prefer_timestamps(float* scores, int64_t size, int64_t first_timestamp) {
  const Scores texts{scores, first_timestamp}, times{scores + texts.size, size - texts.size};
  const float peak = times.peak();
  if (peak > -kInfinity && peak + std::log(times.mass_above(-kInfinity, peak)) > texts.peak()) {
    std::fill_n(scores, texts.size, -kInfinity);
  }
}

// MurmurHash3's 32-bit finaliser.
Words scramble(Words bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6bu;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
  return bits ^ bits >> 16;
}

// Gumbel noise as a pure function of (request, index in the sequence, token).
class Noise {
 public:
  Noise(const Settings& settings, uint32_t index)
      : inner_(scramble(scramble(Words{} + index) ^ settings.noise_key[0])),
        outer_(scramble(inner_ + index) ^ settings.noise_key[1]) {}

  // Never 0 or 1.
  Floats uniform(int64_t first_token) const {
    const Words tokens = Words(lane_numbers() + int32_t(first_token));
    const Ints bits = Ints(scramble(scramble(tokens ^ inner_) + outer_) >> 9);
    return (__builtin_convertvector(bits, Floats) + 0.5f) * 0x1p-23f;
  }

  static Floats of(Floats uniform) { return -log(-log(uniform)); }

  // At least the noise, with room for its rounding. It follows from the exponent of 1 - uniform,
  // since -log(u) >= 1 - u.
  static Floats ceiling(Floats uniform) {
    return __builtin_convertvector(127 - (Ints(1.0f - uniform) >> 23), Floats) * 0.6932f + 0.1f;
  }

 private:
  Words inner_, outer_;
};

// Of scores that are at most 0, min_p and top_k keep those above this.
float floor_before_top_p(const Settings& settings, Scores logs) {
  // Just under log(min_p), since a token that reaches min_p exactly stays.
  const float floor = settings.min_p > 0 ? std::log(settings.min_p) - 1e-6f : -kInfinity;
  return settings.top_k > 0 ? std::max(floor, logs.floor_of_best(settings.top_k)) : floor;
}

// Turns what `draw` left in `scaled` into the logits of the tokens that it could have drawn.
void filter(const Settings& settings, float scaled_peak, float* scaled, int64_t size) {
  const Scores logs{scaled, size};
  float floor = floor_before_top_p(settings, logs);
  if (settings.top_p < 1) {
    floor = std::max(floor, logs.floor_of_mass(settings.top_p * logs.mass_above(floor)));
  }
  logs.each([&](int64_t token, Floats values) {
    store(scaled + token, values > floor ? values + scaled_peak : broadcast(-kInfinity));
  });
}

// Gumbel-max over the tokens that min_p, top_k and top_p keep, in that order. Most of its time
// would go to the noise of tokens that cannot come within `reach` logits of the winner.
int32_t draw(const Settings& settings, Scores scores, int32_t index, float reach, float* scaled,
             float* noisy) {
  const int32_t best = scores.best([](int64_t, Floats values) { return values; });
  const float peak = scores.data[best], sharpness = 1 / settings.temperature;
  const Noise noise(settings, index);
  // No filter drops the best token, so no winner draws less.
  const float hopeless = Noise::of(noise.uniform(best))[0] - reach * sharpness;
  scores.each([&](int64_t token, Floats values) {
    const Floats logs = values == peak ? Floats{} : (values - peak) * sharpness;
    store(scaled + token, logs);
    const Floats uniform = noise.uniform(token);
    const bool has_hope = any_lane(logs + Noise::ceiling(uniform) >= hopeless);
    store(noisy + token, has_hope ? logs + Noise::of(uniform) : broadcast(-kInfinity));
  });
  const Scores logs{scaled, scores.size};
  float floor = floor_before_top_p(settings, logs);
  const float nucleus_mass = settings.top_p < 1 ? settings.top_p * logs.mass_above(floor) : 0;

  // A winner outside the nucleus shows that the nucleus lies above it. Raising the floor and
  // choosing again under the same noise ends, after 1 / top_p rounds at most on average, on the
  // token that would have won among the nucleus alone.
  while (true) {
    const int32_t winner = logs.best([&](int64_t token, Floats values) {
      return values > floor ? load(noisy + token) : broadcast(-kInfinity);
    });
    if (settings.top_p >= 1 || !(scaled[winner] < 0 && scaled[winner] > floor)) return winner;
    floor = scaled[winner];
    if (logs.mass_above(floor) < nucleus_mass) return winner;
  }
}

float margin_of(Scores scores, int32_t winner) {
  Floats others = broadcast(-kInfinity);
  scores.each([&](int64_t token, Floats values) {
    others = lane_numbers() + int32_t(token) == winner ? others : maximum(values, others);
  });
  return scores.data[winner] - max_lanes(others);
}

void report_logprobs(const Settings& settings, Scores logits, int32_t listed, bool as_logits,
                     Result& result) {
  const float peak = as_logits ? 0 : logits.peak();
  const float log_mass = as_logits ? 0 : std::log(logits.mass_above(-kInfinity, peak));
  result.logprob = logits.data[result.token] - peak - log_mass;
  result.rank = logits.count_above(logits.data[result.token]) + 1;
  logits.list_best(listed, result.top_tokens, result.top_logprobs);
  for (int32_t at = 0; at < listed; ++at) {
    result.top_logprobs[at] = result.top_logprobs[at] - peak - log_mass;
  }
  for (int32_t at = 0; at < settings.named_count; ++at) {
    result.named_logprobs[at] = logits.data[settings.named_tokens()[at]] - peak - log_mass;
  }
}

void sample_row(const Arguments& arguments, int64_t row, const Worker& worker) {
  const int32_t table_row = arguments.table_rows[row], index = arguments.indices[row];
  const auto& settings = *reinterpret_cast<const Settings*>(arguments.settings[table_row]);
  auto& result = *reinterpret_cast<Result*>(arguments.results[row]);
  const int32_t* history = arguments.history[table_row];
  const Scores logits{arguments.logits[row], arguments.vocabulary};

  const bool in_prompt = index < settings.prompt_tokens;
  int32_t token = history[index];
  float margin = 0;
  const int32_t listed = in_prompt ? settings.prompt_logprobs : settings.logprobs;
  Scores reported = logits;
  if (!in_prompt) {
    float* first = arguments.scratch + 2 * worker.index * scratch_row_floats(arguments);
    float* second = first + scratch_row_floats(arguments);
    Scores scores = adjust(settings, logits, history, index, first, second);
    if (arguments.mask_rows && arguments.mask_rows[row] >= 0) {
      scores = apply_mask(scores, arguments.masks[arguments.mask_rows[row]], first);
      if (arguments.first_timestamp)
        prefer_timestamps(first, scores.size, arguments.first_timestamp);
    }
    const bool is_processed = arguments.reports_processed && listed >= 0;
    const float peak = is_processed ? scores.peak() : 0;
    const float reach = arguments.reports_margin ? kMaxMargin : 0;
    token = settings.temperature == 0 ? scores.best([](int64_t, Floats values) { return values; })
                                      : draw(settings, scores, index, reach, first, second);
    if (arguments.reports_margin) {
      margin = settings.temperature == 0
                   ? margin_of(scores, token)
                   : margin_of({second, scores.size}, token) * settings.temperature;
    }
    if (is_processed && settings.temperature > 0) {
      filter(settings, peak / settings.temperature, first, scores.size);
      scores.data = first;
    }
    if (is_processed) reported = scores;
  }
  result = {};
  result.margin = std::min(margin, kMaxMargin);
  result.token = token;
  result.is_finite = logits.is_finite();
  if (listed >= 0) report_logprobs(settings, reported, listed, arguments.reports_logits, result);
}

Tiles open(const Arguments& arguments, int) { return {arguments.rows.count()}; }

void run(const Arguments& arguments, int64_t begin, int64_t end, const Worker& worker) {
  for (int64_t row = begin; row < end; ++row) sample_row(arguments, row, worker);
}

Tiles open_appending(const Arguments&, int) { return {1}; }

void append(const Arguments& arguments, int64_t, int64_t, const Worker&) {
  for (int64_t row = 0; row < arguments.rows.count(); ++row) {
    const auto& result = *reinterpret_cast<const Result*>(arguments.results[row]);
    arguments.history[arguments.table_rows[row]][arguments.indices[row]] = result.token;
  }
}

}  // namespace

extern constinit const Kernel kSample{
    "sample",
    &kFieldType<Arguments>,
    {kStage<Arguments, open, run>, kStage<Arguments, open_appending, append>},
    scratch_of<Arguments, scratch_bytes>};

}  // namespace ritorno::RITORNO_ISA
