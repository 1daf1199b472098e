// The operations of a forward pass and their arguments, stated once for CUDA and, through bindgen, for Rust.
//
// The CPU backend takes the same structures, with pointers into host memory. Arrays are dense and row-major.
// A pointer may be null only where its comment says so. Every width is a multiple of 8.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/// Outputs in one strip of a pack.
static const uint32_t STRIP_ROWS = 16;
/// Inputs in one tile of a strip. As 8-bit activations they form one block or two.
static const uint32_t TILE_WIDTH = 64;
/// Generated rows are multiplied this many at a time. It is also the longest run of one sequence among them.
static const uint32_t ROW_TILE = 8;
/// The most rows in a window of generated rows.
static const uint32_t MAX_GENERATED_ROWS = 256;
/// The most if it goes through [`Place`].
static const uint32_t MAX_PLACED_ROWS = 128;
/// Tokens in a page of keys and values.
static const uint32_t PAGE_TOKENS = 256;
/// Residual streams of a model with hyper-connections.
static const uint32_t STREAMS = 4;
/// The most matrices that one [`Project`] multiplies.
static const uint32_t MAX_PARTS = 5;
/// The most experts that a row may be routed to.
static const uint32_t MAX_ACTIVE_EXPERTS = 16;
/// The most routed experts in a layer.
static const uint32_t MAX_EXPERTS = 1024;
/// The width of every head of a [`Gdn`].
static const uint32_t GDN_HEAD_WIDTH = 128;
/// Taps of the convolutions in a [`Gdn`] and a [`Ple`].
static const uint32_t CONV_TAPS = 4;
/// Rows of f16 inputs that a [`Gdn`] keeps in its state: 15 of an open chunk, 3 before it, two runs' drafts and one
/// row more make 33. The CPU keeps half as many, in f32.
static const uint32_t GDN_RING_ROWS = 34;
/// How long a [`Mailbox`] may show no progress. It is under a display watchdog's two seconds.
static const uint64_t HOST_WAIT_NANOSECONDS = 1500000000;
/// In a [`Mailbox`], a choice that the GPU computes itself.
static const uint16_t NOT_FOR_HOST = 0xFFFF;
/// Set in an entry of [`Place::entries`] if its expert is on the GPU.
static const uint32_t CACHED = 0x80000000;
/// Slots start at multiples of this many bytes.
static const uint32_t SLOT_UNIT = 256;
/// What one recent use makes an expert worth in [`Place::entries`].
static const uint32_t ONE_USE = 1024;
/// In a [`Vacancy`], the owner of an empty slot.
static const uint32_t NO_OWNER = 0xFFFFFFFF;
/// The most vacancies that one [`Place`] looks at.
static const uint32_t PLACE_VACANCIES = 512;
/// In [`Served::way`], an expert that the cache held.
static const uint16_t WAY_CACHED = 0xFFFF;
/// One that the host computed.
static const uint16_t WAY_HOST = 0xFFFE;
/// One that the GPU read over PCIe without keeping it.
static const uint16_t WAY_IN_PLACE = 0xFFFD;
/// In [`Sample::host_tokens`], a row whose logits cannot be sampled.
static const uint32_t NOT_FINITE = 0xFFFFFFFF;
/// The most likely tokens that [`Logprobs`] can list.
static const uint32_t MAX_ALTERNATIVES = 20;

/// How weights are stored. The values are ggml's type ids.
typedef enum Format {
    FORMAT_F32 = 0,
    FORMAT_F16 = 1,
    FORMAT_Q4_0 = 2,
    FORMAT_Q4_1 = 3,
    FORMAT_Q5_0 = 6,
    FORMAT_Q5_1 = 7,
    FORMAT_Q8_0 = 8,
    FORMAT_Q2_K = 10,
    FORMAT_Q3_K = 11,
    FORMAT_Q4_K = 12,
    FORMAT_Q5_K = 13,
    FORMAT_Q6_K = 14,
    FORMAT_IQ2_XXS = 16,
    FORMAT_IQ2_XS = 17,
    FORMAT_IQ3_XXS = 18,
    FORMAT_IQ1_S = 19,
    FORMAT_IQ4_NL = 20,
    FORMAT_IQ3_S = 21,
    FORMAT_IQ2_S = 22,
    FORMAT_IQ4_XS = 23,
    FORMAT_IQ1_M = 29,
    FORMAT_BF16 = 30,
    FORMAT_MXFP4 = 39,
    FORMAT_NVFP4 = 40,
    FORMAT_Q2_0 = 42,
    /// NVFP4 with a factor for each output. It is no type of ggml's, and exists only in packs.
    FORMAT_NVFP4_SCALED = 63,
} Format;

/// Which of the two arithmetics a window uses. A row's result depends on its kind, and never on its companions.
typedef enum RowKind {
    /// Consecutive rows of one sequence, any number of them.
    ROW_KIND_PROMPT,
    /// Short runs from several sequences, `MAX_GENERATED_ROWS` at most.
    ROW_KIND_GENERATED,
} RowKind;

/// A value passed between operations: f16 on CUDA, where it saturates, and f32 on the CPU.
#ifdef __CUDACC__
typedef struct __half Activation;
#else
typedef struct Activation Activation;
#endif

/// A matrix in pack layout: strips of `STRIP_ROWS` outputs, one after another.
typedef struct Matrix {
    /// Aligned to 16 bytes.
    const uint8_t* data;
    Format format;
    uint32_t inputs;
    /// Zero stands for no matrix.
    uint32_t outputs;
    uint32_t strip_bytes;
} Matrix;

/// `PAGE_TOKENS` tokens of every attention layer's cache.
typedef struct Page {
    uint8_t* keys_values;
    /// The indexer's pooled keys, which stay on the GPU even if the rest does not.
    uint8_t* pooled_keys;
} Page;

/// One token of a window. The rows of a sequence are adjacent and ascending, and form its *run*.
///
/// Histories are rings addressed by `index`, and a sequence's first row reads no earlier state. So state needs no
/// clearing, and a rejected draft is undone by reading the same indices again.
typedef struct Row {
    /// The sequence's recurrent state. Null marks a padding row, which touches no state and whose results are unused.
    uint8_t* state;
    /// The sequence's page table.
    const Page* pages;
    /// Replaces the token's embedding, for a picture's row. Otherwise null.
    const float* embedding;
    uint32_t token;
    /// The token's place in its sequence.
    uint32_t index;
    /// Time, row and column, for RoPE.
    uint32_t position[3];
    /// How many rows of the run come before this one.
    uint32_t run_offset;
    uint32_t run_length;
    /// How many rows after the first were kept from the sequence's previous generated run. Zero for prompts,
    /// which never follow generated rows.
    uint32_t kept_drafts;
} Row;

/// The rows that an operation works on.
typedef struct Window {
    const Row* rows;
    uint32_t count;
    RowKind kind;
    /// Exceeds every row's index. Exact for prompts; the context length in a recording that is replayed.
    uint32_t depth;
} Window;

/// The first step of a [`Mix`]: the RMS norm of each of the `STREAMS` streams.
typedef struct StreamNorm {
    const float* weight;
    Activation* output;
    float epsilon;
} StreamNorm;

/// Where a block's output `y` is added: `streams[row][c] += gates[row][c] * y[row]`.
typedef struct Residual {
    float* streams;
    /// Null for gates of one.
    const float* gates;
    uint32_t stream_count;
    /// If it has an output, the CUDA kernels for prompt rows also take this norm of the new streams, while they hold
    /// them. All others ignore it.
    StreamNorm next_norm;
} Residual;

/// Copies each row's embedding to all of its streams.
typedef struct Embed {
    Window window;
    Matrix table;
    /// One token a row, used in place of the rows' own tokens and embeddings. May be null.
    const uint32_t* tokens;
    float* streams;
    uint32_t stream_count;
} Embed;

/// RMS norm of each row.
typedef struct Norm {
    const float* input;
    const float* weight;
    Activation* output;
    /// Also receives the result. May be null, or the same as `input`.
    float* floats;
    uint32_t rows;
    uint32_t width;
    float epsilon;
} Norm;

/// The hyper-connection mix: normalises the streams, gates them and averages them into a block's input.
///
/// On CUDA, `down` and `up` must be F16 or Q8_0, and `inject` F16.
typedef struct Mix {
    RowKind kind;
    uint32_t rows;
    const float* streams;
    const float* norm;
    Matrix down;
    /// Absent in a final mixer.
    Matrix inject;
    /// Packed with its outputs interleaved: output `4 i + c` gates value `i` of stream `c`.
    Matrix up;
    Activation* output;
    /// Receives the write gates, if there is an `inject`.
    float* gates;
    float epsilon;
    /// The output of a `Residual::next_norm` that has taken this operation's norm, or null.
    const Activation* normalised;
} Mix;

/// What becomes of a product.
typedef enum Sink {
    SINK_ACTIVATIONS,
    SINK_FLOATS,
    /// Added to the operation's residual.
    SINK_RESIDUAL,
} Sink;

/// One matrix of a [`Project`].
typedef struct Part {
    Matrix weights;
    Sink sink;
    /// One row of `weights.outputs` values for each input row. Unused by a residual sink.
    void* output;
} Part;

/// Multiplies the same rows by several matrices, whose formats may differ.
typedef struct Project {
    RowKind kind;
    /// Any number, of either kind.
    uint32_t rows;
    const Activation* input;
    Part parts[MAX_PARTS];
    uint32_t part_count;
    Residual residual;
} Project;

/// `output = silu(gate) * up`, value by value.
typedef struct Swiglu {
    const Activation* gate;
    const Activation* up;
    Activation* output;
    size_t count;
} Swiglu;

/// One of the three matrices in every expert's blob.
typedef struct ExpertMatrix {
    /// Bytes from the start of the blob.
    uint32_t offset;
    Format format;
    uint32_t strip_bytes;
} ExpertMatrix;

/// Host memory through which the GPU asks the CPU for one layer's experts.
typedef struct Mailbox {
    /// Changes when the other fields and the inputs are ready.
    uint32_t request;
    uint32_t layer;
    uint32_t rows;
    /// The expert of each rank of each row, or `NOT_FOR_HOST`.
    uint16_t choices[MAX_PLACED_ROWS * MAX_ACTIVE_EXPERTS];
    /// Set to `request` when the outputs are ready.
    uint32_t answer;
    /// Changes whenever a slow request has got further.
    uint32_t progress;
    /// Set by the GPU if it stopped waiting.
    uint32_t timed_out;
} Mailbox;

/// An expert on its way to the GPU.
typedef struct Fetch {
    const uint8_t* from;
    uint8_t* to;
} Fetch;

/// Who computes the current layer's experts, in device memory. It starts as zeros.
typedef struct TierPlan {
    /// The latest [`Mailbox::request`].
    uint32_t request;
    /// Nonzero if the current layer made it.
    uint32_t is_waiting;
    /// Nonzero after a wait has timed out, so that no later one is begun.
    uint32_t gave_up;
    uint32_t fetch_count;
    uint32_t blob_bytes;
    /// The warps that have brought their share of the fetches' `gate` and `up`.
    uint32_t warps_arrived;
    /// The GPU's clock when the fetches were asked for, and when their last piece came.
    uint64_t fetch_start;
    uint64_t fetch_end;
    /// For each row, a bit for each rank that the host computes. Only while `is_waiting`.
    uint32_t host_ranks[MAX_PLACED_ROWS];
    Fetch fetches[PLACE_VACANCIES];
    /// The table for [`Experts::blobs`]. Null for an expert that the host computes, or that no row chose.
    const uint8_t* blobs[MAX_EXPERTS];
} TierPlan;

/// How the host takes part in [`Experts`]. Generated rows ask it through a [`Place`], and a prompt has asked already.
typedef struct Tiers {
    /// Null if no [`Place`] comes before the experts, and then so are the next three.
    TierPlan* plan;
    /// In host memory. Null if the host computes nothing.
    Mailbox* mailbox;
    /// The layer's input rows in f16, in host memory.
    Activation* host_inputs;
    /// Device memory for a copy of `host_outputs`.
    Activation* collected;
    /// Rows of f16 in host memory: one for each rank of each generated row. Null if the host computes nothing.
    const Activation* host_outputs;
    /// For each rank of each prompt row whose expert has no blob, its row of `host_outputs`. Otherwise null.
    const uint16_t* host_places;
    /// Nonzero to leave the plan's fetches to [`Experts`], which runs the cached experts meanwhile. Only the kernels
    /// for up to [`ROW_TILE`] rows can do that.
    uint32_t defers_fetches;
} Tiers;

/// What one of a layer's experts costs if the GPU lacks it, in nanoseconds.
typedef struct MissTimes {
    /// To fetch it. Zero gives all misses to the host.
    uint32_t fetch;
    /// For the host to compute it for one row. Zero gives it only those that cannot be fetched.
    uint32_t host;
    /// What each further row adds to that.
    uint32_t host_row;
} MissTimes;

/// A slot that a fetch may take. Until one does, it still serves its owner.
typedef struct Vacancy {
    /// The entry of an expert that is in it.
    uint32_t entry;
    /// An index into [`Place::entries`], or `NO_OWNER`.
    uint32_t owner;
} Vacancy;

/// The vacancies that are left for blobs of one size.
typedef struct VacancyQueue {
    uint32_t next;
    uint32_t end;
} VacancyQueue;

/// What became of an expert that a layer's rows chose.
typedef struct Served {
    /// Its index in [`Place::entries`].
    uint32_t expert;
    uint16_t rows;
    /// The index of the vacancy that it was fetched into, or one of the `WAY_` values.
    uint16_t way;
} Served;

/// The sums over a window's [`Place`]s so far.
typedef struct Totals {
    /// Entries in [`Place::journal`].
    uint64_t served;
    /// The fetches that are known to have ended, and the time that they took.
    uint64_t fetched_bytes;
    uint64_t fetch_nanoseconds;
} Totals;

/// Decides who computes each expert that a layer's generated rows choose, and fetches the GPU's share of the misses.
///
/// The misses that are worth most are fetched, and the host takes the others while that shortens the wait for PCIe.
/// The host has chosen beforehand which slots they may take, and learns from the journal what happened.
typedef struct Place {
    uint32_t rows;
    /// Final before the launch just before began.
    const Activation* input;
    const float* logits;
    uint32_t count;
    uint32_t active;
    uint32_t width;
    /// Passed on in the mailbox.
    uint32_t layer;
    /// A multiple of 16.
    uint32_t blob_bytes;
    /// The layer's first expert in `entries` and `sources`, which have all layers'.
    uint32_t first;
    /// `CACHED` plus the expert's slot in units of `SLOT_UNIT` from `slots`, or else what it is worth.
    uint32_t* entries;
    /// The expert's blob in pinned host memory, or null if only the host can reach it.
    const uint8_t* const* sources;
    uint8_t* slots;
    const Vacancy* vacancies;
    VacancyQueue* queue;
    const MissTimes* times;
    Totals* totals;
    /// In host memory: a copy of `totals`, and room for every expert that the window's layers choose.
    Totals* host_totals;
    Served* journal;
    Tiers tiers;
} Place;

/// Tells the host which experts some rows choose, and gives it the rows so that it can compute some.
typedef struct Route {
    uint32_t rows;
    const float* logits;
    uint32_t count;
    uint32_t active;
    /// The expert of each rank of each row.
    uint16_t* choices;
    const Activation* input;
    uint32_t width;
    /// Receives the input in f16. May be null.
    Activation* host_inputs;
} Route;

/// Routes each row, runs its experts, and adds them and the shared expert to the residual.
///
/// A routed expert of quantised formats gives the same bits for both kinds of row, on the CPU and on CUDA. The
/// operation just before, which is usually the router, must not write the input.
typedef struct Experts {
    RowKind kind;
    uint32_t rows;
    const Activation* input;
    /// The router's logits, `count` a row.
    const float* logits;
    uint32_t count;
    uint32_t active;
    uint32_t width;
    uint32_t hidden;
    /// Where each expert's blob is.
    const uint8_t* const* blobs;
    ExpertMatrix gate;
    ExpertMatrix up;
    ExpertMatrix down;
    /// The logit of the shared expert's weight, one a row.
    const float* shared_logit;
    Matrix shared_gate;
    Matrix shared_up;
    Matrix shared_down;
    Residual residual;
    /// With a plan, the operation just before must be a [`Place`] of the same generated rows. The host can take part
    /// only if the routed experts are quantised and, in a prompt, `gate` and `up` take the same blocks of input.
    Tiers tiers;
} Experts;

/// A gated delta net, from its input projections to its gated and normalised heads.
///
/// Generated rows read their table and state early, so the operation just before must write neither.
typedef struct Gdn {
    Window window;
    const Activation* qkv;
    const Activation* gate;
    const Activation* alpha;
    const Activation* beta;
    /// Four taps a channel, oldest first.
    const float* conv;
    /// The negative rate of each value head's decay.
    const float* decay;
    const float* decay_bias;
    const float* norm;
    uint32_t key_heads;
    uint32_t value_heads;
    /// Nonzero if the output gate is silu; otherwise it is a sigmoid.
    uint32_t silu_gate;
    float epsilon;
    /// Bytes from `Row::state` to this layer's state.
    size_t state_offset;
    Activation* output;
} Gdn;

/// Adds the n-gram embedding to the streams, given its two projections.
typedef struct Ple {
    Window window;
    const Activation* key;
    const Activation* value;
    const float* key_norm;
    const float* query_norm;
    const float* conv_norm;
    /// Four taps a channel, oldest first.
    const float* conv;
    uint32_t width;
    uint32_t dilation;
    float epsilon;
    /// Bytes from `Row::state` to this layer's history.
    size_t state_offset;
    float* streams;
} Ple;

/// Rotates values `j` and `j + pairs` of a head by `position[j % 3] * frequencies[j]`.
typedef struct Rope {
    const float* frequencies;
    uint32_t pairs;
    /// Multiplies the cosines and sines.
    float gain;
} Rope;

/// Tokens in a block, the unit that an indexer pools and chooses.
static const uint32_t BLOCK_TOKENS = 4;
/// Values in an indexer's head.
static const uint32_t INDEXER_WIDTH = 128;
/// The most query heads in an indexer.
static const uint32_t MAX_INDEXER_HEADS = 8;
/// The most blocks that an indexer may choose.
static const uint32_t MAX_BUDGET_BLOCKS = 1024;
/// The most tokens that an indexer may choose from.
static const uint32_t MAX_SPARSE_DEPTH = 1048576;
/// Entries in an indexer's ring: enough for a run of drafts that is then undone, and the open block before it.
static const uint32_t RECENT_KEYS = 16;

/// What an indexer keeps of a token until its block is pooled.
typedef struct RecentKey {
    /// In f16.
    uint16_t key[INDEXER_WIDTH];
    uint32_t position[3];
    uint32_t unused;
} RecentKey;

/// Chooses the blocks of four tokens that a row attends to.
typedef struct Indexer {
    /// Zero for dense attention, which ignores the other fields.
    uint32_t heads;
    uint32_t budget_blocks;
    const Activation* query;
    const Activation* key;
    const float* query_norm;
    const float* key_norm;
    /// Bytes from `Row::state` to this layer's recent raw keys.
    size_t state_offset;
    /// Bytes from `Page::pooled_keys` to this layer's.
    size_t page_offset;
} Indexer;

/// How keys and values are stored. An indexer's keys are always f16.
typedef enum CacheFormat {
    CACHE_FORMAT_F16,
    /// Signed bytes, with an f16 scale for each `CACHE_GROUP` values.
    CACHE_FORMAT_INT8,
} CacheFormat;

/// Values of a head that share a scale in an 8-bit cache.
static const uint32_t CACHE_GROUP = 64;
/// The room for a head's scales in an 8-bit cache, whatever its width.
static const uint32_t CACHE_SCALE_BYTES = 8;
/// The largest scale that leaves every value finite in f16.
static const float MAX_CACHE_SCALE = 515.5f;

/// Causal attention, dense or sparse, from its input projections to its gated heads. Appends to the cache.
///
/// The launch just before it must not write rows, page tables or this layer's cache and state. A prompt window has no
/// padding rows.
typedef struct Attention {
    Window window;
    /// If `gated`, each head's query is followed by as many gate values.
    const Activation* query;
    const Activation* key;
    const Activation* value;
    /// Both null if heads are not normalised.
    const float* query_norm;
    const float* key_norm;
    uint32_t heads;
    uint32_t kv_heads;
    uint32_t head_width;
    uint32_t gated;
    float epsilon;
    Rope rope;
    Indexer indexer;
    CacheFormat cache;
    /// Bytes from `Page::keys_values` to this layer's.
    size_t page_offset;
    /// Null to fill the cache only, which reads no queries.
    Activation* output;
} Attention;

/// Turns estimates of a product into exact values for its most promising outputs, and minus infinity for the rest.
///
/// Strip `s` belongs to group `s % groups`. Each group keeps the strip with its highest estimate, the first of equals.
typedef struct Refine {
    const Activation* input;
    Matrix weights;
    /// `weights.outputs` a row.
    float* logits;
    uint32_t rows;
    /// At most the number of strips.
    uint32_t groups;
} Refine;

/// Added to one token's logit. Minus infinity forbids the token.
typedef struct TokenBias {
    uint32_t token;
    float bias;
} TokenBias;

/// How one row's token is chosen: penalties, bias, mask, temperature, top-k, top-p and min-p, in that order.
typedef struct Sampling {
    /// The sequence's tokens by index, with room for `position` of them. Null turns the penalties off.
    ///
    /// [`Sample`] stores each row's `token` here, so only a prompt that is penalised needs writing, and a rejected
    /// draft needs no undoing.
    uint32_t* history;
    /// `bias_count` distinct tokens.
    const TokenBias* bias;
    /// Bit `t % 32` of word `t / 32` allows token `t`. Null allows all.
    const uint32_t* mask;
    /// With `position` and a token's id, decides that token's noise.
    uint64_t seed;
    /// The index of the token to choose. Zero marks a padding row, whose token is 0.
    uint32_t position;
    /// The token at `position - 1`.
    uint32_t token;
    /// How many entries before this one belong to its run.
    uint32_t run_offset;
    /// The first index that the repetition penalty counts. At most `answer_start`.
    uint32_t repetition_start;
    /// The first index that the presence and frequency penalties count.
    uint32_t answer_start;
    uint32_t bias_count;
    /// Zero is greedy.
    float temperature;
    /// Zero is off.
    uint32_t top_k;
    /// One is off.
    float top_p;
    /// Zero is off.
    float min_p;
    float presence_penalty;
    float frequency_penalty;
    /// Divides positive logits and multiplies negative ones. One is off.
    float repetition_penalty;
    /// Nonzero to fill in the row's [`Logprobs`].
    uint32_t logprobs;
} Sampling;

/// Natural logarithms of probabilities, after penalties, bias and mask but before temperature.
typedef struct Logprobs {
    float chosen;
    /// How many alternatives follow: `MAX_ALTERNATIVES`, unless fewer tokens are allowed.
    uint32_t count;
    /// The most likely first.
    uint32_t tokens[MAX_ALTERNATIVES];
    float values[MAX_ALTERNATIVES];
} Logprobs;

/// Chooses a token from each row of logits. Ties go to the lower id, and a row that allows nothing gets token 0.
typedef struct Sample {
    /// Penalties, bias and mask are applied in place.
    float* logits;
    /// One entry a row.
    const Sampling* sampling;
    uint32_t rows;
    /// Logits in a row.
    uint32_t width;
    /// Ids from here up are never chosen. At most `width`.
    uint32_t vocabulary;
    uint32_t* tokens;
    /// A second copy, for mapped host memory. A row's is stored after its `logprobs`. May be null.
    ///
    /// A row whose logits hold a NaN or plus infinity before any penalty has `NOT_FINITE` here, and 0 in `tokens`.
    uint32_t* host_tokens;
    /// One a row. May be null, and then no row's request is heeded.
    Logprobs* logprobs;
} Sample;

/// Starts a draft chain: turns each run's last kept row into a run of one row for the draft layer.
///
/// A row is kept if it is its run's first, or if the row before it is kept and sampled this row's token.
typedef struct Pick {
    Window window;
    /// One entry, one sampled token and `width` floats for each row of `window`.
    const Sampling* sampling;
    const uint32_t* samples;
    const float* streams;
    uint32_t width;
    /// Entries in each output: one a run, in order, and then padding. Runs beyond these are left out.
    uint32_t count;
    /// The kept row, with its sample as its token.
    Row* chain_rows;
    /// The kept row's entry at the next position, with no mask, and asking for logprobs.
    Sampling* chain_sampling;
    /// The kept row's streams, or zeros for padding.
    float* chain_streams;
} Pick;

/// Moves the rows and entries of a draft chain on to the next index, whose token is the draft just sampled.
typedef struct Advance {
    Row* rows;
    Sampling* sampling;
    const uint32_t* samples;
    uint32_t count;
    /// Receives the draft for index `i` of a row's sequence at `row * ROW_TILE + i % ROW_TILE`.
    uint32_t* drafts;
    /// What the sampler reported of each row.
    const Logprobs* logprobs;
    /// Receives each draft's log probability, at the same place as the draft.
    float* draft_logprobs;
} Advance;

/// The widest head of a vision tower.
static const uint32_t MAX_PATCH_HEAD_WIDTH = 96;

/// A picture's patches, which are ordered as row-major groups of 2 x 2, each row-major inside. Both counts are even.
typedef struct PatchGrid {
    uint32_t rows;
    uint32_t columns;
} PatchGrid;

/// Cuts a picture into patches, and starts each patch's stream with its position's embedding.
typedef struct Patches {
    PatchGrid grid;
    /// Pixels along a patch's side.
    uint32_t side;
    /// Red, green and blue of each pixel of the whole picture.
    const uint8_t* pixels;
    /// Each colour becomes `scale * byte + offset`.
    float scale[3];
    float offset[3];
    /// For each patch, its three colours' squares.
    Activation* output;
    /// A square of embeddings, which is stretched bilinearly so that its corners meet the grid's.
    const float* positions;
    uint32_t position_side;
    uint32_t width;
    float* stream;
} Patches;

/// Adds the bias of the product last added to the stream, and then takes the layer norm of each row.
typedef struct LayerNorm {
    float* stream;
    const float* stream_bias;
    const float* weight;
    const float* bias;
    Activation* output;
    uint32_t rows;
    uint32_t width;
    float epsilon;
} LayerNorm;

/// `values = gelu(values + bias)`, row by row.
typedef struct Gelu {
    Activation* values;
    const float* bias;
    uint32_t rows;
    uint32_t width;
    /// Nonzero for the form with the error function; otherwise it is the one with tanh.
    uint32_t exact;
} Gelu;

/// Attention from every patch of a picture to every other, with RoPE by row and column.
typedef struct PatchAttention {
    PatchGrid grid;
    /// For each patch, all heads' queries, then keys, then values, without their bias.
    const Activation* qkv;
    const float* bias;
    uint32_t heads;
    uint32_t head_width;
    /// Values `i` and `i + head_width / 2` turn together. The first half of the pairs turn with the row and the second
    /// with the column, and the `j`th of each half's `n` does so at the frequency `rope_base^(-j / n)`.
    float rope_base;
    Activation* output;
} PatchAttention;

/// What a launcher is given, and what it reports.
typedef struct Launch {
    /// A `CUstream`.
    void* queue;
    /// Memory that an operation may use until it ends.
    uint8_t* scratch;
    /// 4,096 integers that are zero between launches, for blocks that count each other.
    uint32_t* counters;
    uint32_t multiprocessors;
    /// The compute capability that the running code was compiled for, such as 90.
    uint32_t architecture;
    /// Nonzero to launch nothing, and only count launches and scratch bytes.
    uint32_t dry_run;
    uint32_t launches;
    size_t scratch_bytes;
    /// The first `cudaError_t` met.
    int32_t error;
    /// The most shared memory that the blocks of one launch count on having in a multiprocessor.
    uint32_t shared_bytes;
    /// The launches that have been queued. After an error, a launcher that is given this count goes on from there.
    uint32_t queued;
} Launch;

/// Sets `architecture`, or `error` if the build has no code for the current GPU.
void strata_probe(Launch* launch);
void strata_embed(const Embed* op, Launch* launch);
void strata_norm(const Norm* op, Launch* launch);
void strata_mix(const Mix* op, Launch* launch);
void strata_project(const Project* op, Launch* launch);
void strata_swiglu(const Swiglu* op, Launch* launch);
void strata_place(const Place* op, Launch* launch);
void strata_route(const Route* op, Launch* launch);
void strata_experts(const Experts* op, Launch* launch);
void strata_gdn(const Gdn* op, Launch* launch);
void strata_ple(const Ple* op, Launch* launch);
void strata_attention(const Attention* op, Launch* launch);
void strata_refine(const Refine* op, Launch* launch);
void strata_patches(const Patches* op, Launch* launch);
void strata_layer_norm(const LayerNorm* op, Launch* launch);
void strata_gelu(const Gelu* op, Launch* launch);
void strata_patch_attention(const PatchAttention* op, Launch* launch);
void strata_sample(const Sample* op, Launch* launch);
void strata_pick(const Pick* op, Launch* launch);
void strata_advance(const Advance* op, Launch* launch);

#ifdef __cplusplus
}
#endif
