// Chooses each row's token as the highest score plus Gumbel noise, among those that the filters keep.
//
// In `survey`, the whole GPU adjusts the logits and notes the *peak*, or highest score, of each group of 128. In
// `choose`, one block a row reads only the groups whose peaks matter. Nothing is sorted but the few tokens that top-k
// keeps.
#include <float.h>

#include "common/block.cuh"
#include "common/launch.cuh"

namespace {

constexpr uint32_t GROUP = 4 * WARP;
constexpr uint32_t SURVEY_THREADS = 256, SURVEY_LOADS = 4, SLICE = SURVEY_THREADS * SURVEY_LOADS * 4;
constexpr uint32_t THREADS = WARP * WARP;

/// Sorts as a score does, with ties going to the lower token. Zero stands for a token that is not allowed.
using Key = unsigned long long;

DEVICE Key key_of(float score, uint32_t token) {
    return score > -INFINITY ? Key(ordered_bits(score + 0.f)) << 32 | ~token : 0;
}

DEVICE uint32_t token_of(Key key) { return ~uint32_t(key); }

DEVICE float score_of(Key key) {
    const uint32_t bits = key >> 32;
    return __uint_as_float(bits >> 31 ? bits ^ 0x80000000u : ~bits);
}

/// Tokens further below the best than this, in units of the temperature, are left out of sums of probability. A whole
/// vocabulary of them weighs under a millionth.
constexpr float REACH = 27.f;

/// SplitMix64's finaliser.
DEVICE uint64_t scramble(uint64_t bits) {
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
}

/// A token's key with its Gumbel noise added. Floats are most precise near zero, so small random fractions are made to
/// give the large values, which decide the draw.
DEVICE Key with_noise(const Sampling& entry, Key key) {
    constexpr uint64_t GOLDEN = 0x9E3779B97F4A7C15;
    const uint64_t counter = uint64_t(entry.position) << 32 | token_of(key);
    const uint32_t bits = scramble(scramble(entry.seed) + counter * GOLDEN) >> 32;
    const float fraction = fminf((float(bits) + 0.5f) * 0x1p-32f, 1.f - 0x1p-24f);
    const float noisy = fmaf(entry.temperature, -logf(-log1pf(-fraction)), score_of(key));
    // Even at an absurd temperature an allowed token must keep a key, or a draw could have no winner.
    return key ? key_of(fmaxf(noisy, -FLT_MAX), token_of(key)) : 0;
}

DEVICE Key larger(Key a, Key b) { return a > b ? a : b; }

/// Stands in for a peak to mark a row whose raw logits hold a NaN or plus infinity. It is above that of any key.
constexpr uint32_t NOT_FINITE_PEAK = ~0u;

/// What the survey notes of each group of each row.
struct Notes {
    uint32_t groups;
    /// The upper half of the highest key, or `NOT_FINITE_PEAK`.
    uint32_t* peaks;
    /// The highest key with noise. Only for rows that draw from the whole vocabulary.
    Key* winners;
};

DEVICE bool draws_from_all(const Sampling& entry) { return entry.temperature != 0.f && entry.top_k == 0; }

/// Set in the count of a token that the repetition penalty applies to. The other bits count its uses in the answer.
constexpr uint32_t SEEN = 1u << 31;

/// Applies penalties, bias and mask to a block's slice of a row, which starts at token `first`.
DEVICE void adjust(const Sampling* own, uint32_t first, uint32_t vocabulary, float (&logits)[SURVEY_LOADS][4]) {
    __shared__ uint32_t counts[SLICE];
    __shared__ float biases[SLICE];
    const Sampling entry = *own;
    for (uint32_t at = threadIdx.x; at < SLICE; at += SURVEY_THREADS) counts[at] = 0, biases[at] = 0.f;
    __syncthreads();  // Both tables are zero before other threads fill them in.
    if (entry.history) {
        // Other rows of the run are storing their tokens in the history now, so those come from the entries.
        const uint32_t last = entry.position - 1, run_start = last - entry.run_offset;
        if (blockIdx.x + threadIdx.x == 0) entry.history[last] = entry.token;
#pragma unroll 8
        for (uint32_t index = entry.repetition_start + threadIdx.x; index <= last; index += SURVEY_THREADS) {
            const uint32_t at = *(index < run_start ? entry.history + index : &(own - (last - index))->token) - first;
            if (at >= SLICE) continue;
            atomicOr(&counts[at], SEEN);
            if (index >= entry.answer_start) atomicAdd(&counts[at], 1u);
        }
    }
    for (uint32_t i = threadIdx.x; i < entry.bias_count; i += SURVEY_THREADS)
        if (const TokenBias bias = entry.bias[i]; bias.token - first < SLICE) biases[bias.token - first] = bias.bias;
    __syncthreads();  // All counts and biases are in before any is read.
#pragma unroll
    for (uint32_t load = 0; load < SURVEY_LOADS; ++load) {
        const uint32_t at = 4 * (load * SURVEY_THREADS + threadIdx.x), token = first + at;
        const uint32_t allowed = entry.mask && token < vocabulary ? entry.mask[token / 32] >> token % 32 : ~0u;
#pragma unroll
        for (uint32_t i = 0; i < 4; ++i) {
            float& logit = logits[load][i];
            if (const uint32_t count = counts[at + i]) {
                logit = logit > 0.f ? logit / entry.repetition_penalty : logit * entry.repetition_penalty;
                if (count > SEEN) logit -= entry.presence_penalty + float(count - SEEN) * entry.frequency_penalty;
            }
            logit = allowed >> i & 1 ? logit + biases[at + i] : -INFINITY;
        }
    }
}

/// A block takes a slice of one row, and a warp one group for each load.
__global__ __launch_bounds__(SURVEY_THREADS) void survey(Sample op, Notes notes) {
    wait_for_inputs();
    const uint32_t row = blockIdx.y, first = blockIdx.x * SLICE;
    const auto token_at = [&](uint32_t load) { return first + 4 * (load * SURVEY_THREADS + threadIdx.x); };
    float4* logits = reinterpret_cast<float4*>(op.logits + size_t(row) * op.width);
    float own[SURVEY_LOADS][4];
#pragma unroll
    for (uint32_t load = 0; load < SURVEY_LOADS; ++load) {
        const float4 four = token_at(load) < op.vocabulary ? logits[token_at(load) / 4] : float4{};
        own[load][0] = four.x, own[load][1] = four.y, own[load][2] = four.z, own[load][3] = four.w;
    }
    const Sampling entry = op.sampling[row];
    if (entry.position == 0) return;

    // Check the raw logits, since a mask could hide a fault and a bias could fake one. Then adjust them.
    bool is_finite = true;
#pragma unroll
    for (uint32_t i = 0; i < 4 * SURVEY_LOADS; ++i)
        is_finite &= own[i / 4][i % 4] < INFINITY || token_at(i / 4) + i % 4 >= op.vocabulary;
    const bool is_adjusted = entry.history || entry.bias_count || entry.mask;
    if (is_adjusted) adjust(op.sampling + row, first, op.vocabulary, own);

    // Take each group's notes.
#pragma unroll
    for (uint32_t load = 0; load < SURVEY_LOADS; ++load) {
        const uint32_t token = token_at(load);
        const float(&four)[4] = own[load];
        if (is_adjusted && token < op.vocabulary) logits[token / 4] = {four[0], four[1], four[2], four[3]};
        Key keys[4], highest = 0;
#pragma unroll
        for (uint32_t i = 0; i < 4; ++i) {
            keys[i] = token + i < op.vocabulary ? key_of(four[i], token + i) : 0;
            highest = larger(highest, keys[i]);
        }
        const bool takes_notes = threadIdx.x % WARP == 0 && token < op.vocabulary;
        const uint32_t group = row * notes.groups + token / GROUP;
        const uint32_t peak = warp_max(is_finite ? uint32_t(highest >> 32) : NOT_FINITE_PEAK);
        if (takes_notes) notes.peaks[group] = peak;
        if (!draws_from_all(entry)) continue;
        Key winner = 0;
#pragma unroll
        for (const Key key : keys) winner = larger(winner, with_noise(entry, key));
        const uint32_t upper = warp_max(uint32_t(winner >> 32));
        const uint32_t lower = warp_max(winner >> 32 == upper ? uint32_t(winner) : 0);
        if (takes_notes) notes.winners[group] = Key(upper) << 32 | lower;
    }
}

/// The keys of one row, as seen by a whole block. Every thread makes the same calls and gets the same results.
struct Keys {
    const float* logits;
    const uint32_t* peaks;
    uint32_t groups, vocabulary;
    /// The highest peak of this thread's groups.
    uint32_t own_peak = 0;

    DEVICE Keys(const Sample& op, const Notes& notes, uint32_t row)
        : logits(op.logits + size_t(row) * op.width),
          peaks(notes.peaks + row * notes.groups),
          groups(notes.groups),
          vocabulary(op.vocabulary) {
#pragma unroll 2
        for (uint32_t group = group_of(threadIdx.x % WARP); group < groups; group += THREADS)
            own_peak = max(own_peak, peaks[group]);
    }

    /// The barrier is there for its vote, and prevents no race. No other method may be called if it fails.
    DEVICE bool is_finite() const { return __syncthreads_and(own_peak != NOT_FINITE_PEAK); }

    /// Common tokens have neighbouring ids, so neighbouring groups go to different warps.
    DEVICE static uint32_t group_of(uint32_t lane) { return lane * WARP + threadIdx.x / WARP; }

    DEVICE Key at(uint32_t token) const { return key_of(logits[token], token); }

    /// Calls `visit` in some thread with each allowed key from `floor` up, and its score.
    template <typename Visit>
    DEVICE void for_each(Key floor, Visit visit) const {
        constexpr int IN_FLIGHT = 4;
        const uint32_t lane = threadIdx.x % WARP;
        floor = larger(floor, Key(1) << 32);
        for (uint32_t base = 0; base < groups; base += THREADS) {
            const uint32_t own = base + group_of(lane);
            uint32_t wanted = __ballot_sync(~0u, own < groups && peaks[own] >= floor >> 32);
            while (wanted) {
                uint32_t tokens[IN_FLIGHT];
                float4 loaded[IN_FLIGHT] = {};
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i, wanted &= wanted - 1) {
                    tokens[i] = wanted ? (base + group_of(__ffs(wanted) - 1)) * GROUP + 4 * lane : vocabulary;
                    if (tokens[i] < vocabulary) loaded[i] = *reinterpret_cast<const float4*>(logits + tokens[i]);
                }
#pragma unroll
                for (int i = 0; i < IN_FLIGHT; ++i) {
                    if (tokens[i] >= vocabulary) break;
                    const float four[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
                    for (uint32_t j = 0; j < 4; ++j)
                        if (const Key key = key_of(four[j], tokens[i] + j); key >= floor && tokens[i] + j < vocabulary)
                            visit(key, four[j]);
                }
            }
        }
    }

    /// The probability of the keys from `floor` up, as a multiple of the best one's.
    DEVICE float mass_from(Key floor, float best, float temperature) const {
        const float sharpness = fminf(1.f / temperature, FLT_MAX);
        float sum = 0.f;
        floor = larger(floor, key_of(best - REACH * temperature, ~0u));
        for_each(floor, [&](Key, float score) { sum += fast_exp((score - best) * sharpness); });
        return block_sum(sum);
    }

    /// The floor that keeps `count` keys, by bisection. Slow, but needed only for a huge top-k or a mass of ties.
    DEVICE Key exact_floor(uint32_t count) const {
        Key floor = 0;
        for (Key bit = Key(1) << 63; bit; bit >>= 1) {
            uint32_t found = 0;
            for_each(floor | bit, [&](Key, float) { ++found; });
            found = block_sum(found);
            if (found >= count) floor |= bit;
            if (found == count) break;
        }
        return floor;
    }

    /// A floor that keeps at least `count` keys and not many more, from the peaks alone. Each warp offers the `depth`th
    /// highest of its threads' peaks. An offer is low enough if the warps that reach it hold `count` such peaks between
    /// them, and the highest of those offers wins.
    DEVICE Key rough_floor(uint32_t count) const {
        __shared__ uint32_t by_warp[WARP], floor;
        const uint32_t lane = threadIdx.x % WARP, depth = divide_up(count, WARP);
        uint32_t own = own_peak, reached = warp_max(own);
        for (uint32_t rank = 1; rank < depth; ++rank) {
            if (lane + 1 == __ffs(__ballot_sync(~0u, own == reached))) own = 0;
            reached = warp_max(own);
        }
        if (lane == 0) by_warp[threadIdx.x / WARP] = reached;
        if (threadIdx.x == 0) floor = 0;
        __syncthreads();  // Every offer is written, and `floor` is zero, before the offers are compared.
        const uint32_t warps = __popc(__ballot_sync(~0u, by_warp[lane] >= reached));
        if (lane == 0 && warps * depth >= count) atomicMax(&floor, reached);
        __syncthreads();  // `floor` is final before it is read.
        return Key(floor) << 32;
    }

    /// Puts the highest keys in `top`, in order, and says how many: `count`, unless fewer are allowed.
    DEVICE uint32_t highest(uint32_t count, Key (&top)[THREADS]) const {
        __shared__ Key found[THREADS];
        __shared__ uint32_t found_count;
        if (threadIdx.x == 0) found_count = 0;
        // The barriers in `rough_floor` put that reset before the additions.
        for (Key floor = rough_floor(count);;) {
            for_each(floor, [&](Key key, float) {
                if (const uint32_t at = atomicAdd(&found_count, 1u); at < THREADS) found[at] = key;
            });
            __syncthreads();  // All keys are listed before they are counted or ranked.
            if (found_count <= THREADS) break;
            floor = exact_floor(count);
            if (threadIdx.x == 0) found_count = 0;
            __syncthreads();  // The count is zero again before any thread adds to it.
        }
        const uint32_t total = found_count;
        if (threadIdx.x < total) {
            const Key own = found[threadIdx.x];
            uint32_t rank = 0;
            for (uint32_t other = 0; other < total; ++other) rank += found[other] > own;
            top[rank] = own;
        }
        __syncthreads();  // `top` is whole before other threads read it.
        return min(count, total);
    }
};

DEVICE bool passes_top_p(const Sampling& entry, float above, float total) {
    return entry.top_p >= 1.f || above < entry.top_p * total;
}

DEVICE bool passes_min_p(const Sampling& entry, float score) { return fast_exp(score) >= entry.min_p; }

/// Draws from the first `count` of `top`, which has a thread for each.
DEVICE uint32_t draw_listed(const Sampling& entry, const Key* top, uint32_t count) {
    __shared__ float masses[THREADS];
    const uint32_t rank = threadIdx.x;
    Key noisy = 0;
    float score = 0.f;
    if (rank < count) {
        score = (score_of(top[rank]) - score_of(top[0])) / entry.temperature;
        masses[rank] = fast_exp(score);
        noisy = with_noise(entry, top[rank]);
    }
    __syncthreads();  // Every mass is written before the threads sum them.
    if (rank > 0 && rank < count) {
        float above = 0.f, total = 0.f;
        for (uint32_t other = 0; other < count; ++other)
            total += masses[other], above += other < rank ? masses[other] : 0.f;
        if (!passes_top_p(entry, above, total) || !passes_min_p(entry, score)) noisy = 0;
    }
    return token_of(block_max(noisy));
}

/// Draws from more tokens than can be listed, without sorting. Top-p and min-p keep the best tokens down to some point,
/// so the winner of a draw that ignores them is the answer if they keep it. If not, the draw is repeated, with the same
/// noise, among the tokens that score above that winner.
DEVICE uint32_t draw_widely(const Sampling& entry, const Keys& keys, const Key* winners, Key best) {
    Key floor = entry.top_k ? keys.exact_floor(entry.top_k) : 0;
    const auto mass_from = [&](Key from) {
        return entry.top_p < 1.f ? keys.mass_from(from, score_of(best), entry.temperature) : 0.f;
    };
    const float total = mass_from(floor);
    for (bool is_noted = draws_from_all(entry);; is_noted = false) {
        Key winner = 0;
        if (is_noted)
            for (uint32_t group = threadIdx.x; group < keys.groups; group += THREADS)
                winner = larger(winner, winners[group]);
        else
            keys.for_each(floor, [&](Key key, float) { winner = larger(winner, with_noise(entry, key)); });
        const Key key = keys.at(token_of(block_max(winner)));
        const float score = (score_of(key) - score_of(best)) / entry.temperature;
        if (key == best || (passes_min_p(entry, score) && passes_top_p(entry, mass_from(key + 1), total)))
            return token_of(key);
        floor = key + 1;
    }
}

/// Fills in a row's logprobs.
DEVICE void report(const Keys& keys, const Key* top, uint32_t count, uint32_t token, Logprobs& logprobs) {
    const float best = count ? score_of(top[0]) : 0.f, total = logf(keys.mass_from(0, best, 1.f));
    if (const uint32_t rank = threadIdx.x; rank < MAX_ALTERNATIVES) {
        logprobs.tokens[rank] = rank < count ? token_of(top[rank]) : 0;
        logprobs.values[rank] = rank < count ? score_of(top[rank]) - best - total : 0.f;
        if (rank == 0) logprobs.chosen = count ? keys.logits[token] - best - total : 0.f, logprobs.count = count;
        __threadfence_system();
    }
    __syncthreads();  // The logprobs are written and fenced before the token, which tells the host that they are ready.
}

__global__ __launch_bounds__(THREADS) void choose(Sample op, Notes notes) {
    __shared__ Key top[THREADS];
    const uint32_t row = blockIdx.x;
    const Sampling entry = op.sampling[row];
    const auto store = [&](uint32_t token, uint32_t host_token) {
        if (threadIdx.x != 0) return;
        op.tokens[row] = token;
        if (op.host_tokens) op.host_tokens[row] = host_token;
    };
    wait_for_inputs();
    uint32_t token = 0;
    if (entry.position != 0) {
        const Keys keys(op, notes, row);
        if (!keys.is_finite()) return store(0, NOT_FINITE);
        const uint32_t kept = entry.temperature == 0.f ? 1 : entry.top_k;
        const bool is_listed = kept != 0 && kept <= THREADS, reports = entry.logprobs && op.logprobs;
        const uint32_t count = keys.highest(max(is_listed ? kept : 1, reports ? MAX_ALTERNATIVES : 1), top);
        if (count != 0) {
            // A penalty or bias can still overflow to infinity.
            if (kept == 1 || score_of(top[0]) == INFINITY)
                token = token_of(top[0]);
            else if (is_listed)
                token = draw_listed(entry, top, min(kept, count));
            else
                token = draw_widely(entry, keys, notes.winners + row * notes.groups, top[0]);
        }
        if (reports) report(keys, top, min(count, MAX_ALTERNATIVES), token, op.logprobs[row]);
    }
    store(token, token);
}

}  // namespace

void strata_sample(const Sample* op, Launch* launch) {
    const uint32_t groups = divide_up(op->vocabulary, GROUP);
    const Notes notes{groups, take_scratch<uint32_t>(*launch, groups * op->rows),
                      take_scratch<Key>(*launch, groups * op->rows)};
    start(*launch, survey, {dim3(divide_up(op->vocabulary, SLICE), op->rows), SURVEY_THREADS}, *op, notes);
    start(*launch, choose, {op->rows, THREADS}, *op, notes);
}
