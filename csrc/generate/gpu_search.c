/* Lays out the search's state on each GPU, queues its kernels, and reads back the sequences. */
#include "generate/gpu_search.h"

#include <float.h>
#include <math.h>
#include <string.h>

#include "base/sizes.h"
#include "generate/search.h"

static bs_device *head_of(const bs_gpu_search *s) {
    return s->gpus.devices[s->gpus.head];
}

static int64_t next_tokens_bytes(const bs_gpu_search *s) {
    return s->slots * (int64_t)sizeof(bs_next_token);
}

static bs_next_token *report_of(const bs_gpu_search *s, int step) {
    return (bs_next_token *)s->reports->data + (int64_t)(step % BS_MOST_UNREAD) * s->slots;
}

static const int64_t *prompt_of(const bs_gpu_search *s, int slot) {
    return s->prompts->ids[BS_TARGET] + slot / s->slots_per_row * s->prompts->length[BS_TARGET];
}

static bs_batch_slot batch_slot_of(const bs_gpu_search *s, int slot) {
    const int64_t length = s->prompts->length[BS_TARGET], first = slot / s->slots_per_row * length;
    const uint8_t *mask = s->prompts->mask[BS_TARGET];
    bs_batch_slot batch_slot = {.slot = slot,
                                .skipped_positions = bs_skipped_positions(
                                    s->prompts, slot / s->slots_per_row, s->gpus.positionless_id)};
    for (int64_t i = 0; i < length - 1; i++) batch_slot.prompt_tokens += !mask || mask[first + i];
    while (mask && batch_slot.padding < length && !mask[first + batch_slot.padding])
        batch_slot.padding++;
    return batch_slot;
}

static bs_search_arguments settings_for_kernels(const bs_gpu_search *s, int64_t first_row) {
    const bs_generation *o = s->options;
    return (bs_search_arguments){.vocab_size = (int)s->gpus.vocab_size,
                                 .groups = (int)bs_divide_up(s->gpus.vocab_size, BS_VOCAB_GROUP),
                                 .chunks = (int)bs_divide_up(s->gpus.vocab_size, BS_VOCAB_CHUNK),
                                 .prompt_length = (int)s->prompts->length[BS_TARGET],
                                 .max_length = o->max_length,
                                 .min_length = o->min_length,
                                 .end_id_count = o->end_id_count,
                                 .banned_ngram = o->banned_ngram,
                                 .bad_words_length = o->bad_words_length,
                                 .renormalizes = bs_renormalizes(o),
                                 .forced_first = o->forced_first,
                                 .forced_last = o->forced_last,
                                 .repetition_penalty = (float)o->repetition_penalty,
                                 .sample = o->sample,
                                 .top_k = o->top_k,
                                 .temperature = (float)fmin(fmax(o->temperature, FLT_MIN), FLT_MAX),
                                 .top_p = o->top_p,
                                 .seed = o->seed,
                                 .first_slot = first_row * s->slots_per_row,
                                 .beams = o->beams,
                                 .shortlist = bs_shortlist_length(o),
                                 .stops_when_full = o->stopping == BS_STOP_WHEN_FULL,
                                 .longer_is_better = bs_longer_is_better(o)};
}

/* Carves pieces out of one GPU buffer. With a NULL `start` it only counts their bytes. */
typedef struct {
    char *start;
    int64_t bytes;
} bump_allocator;

static void *take(bump_allocator *memory, int64_t count, size_t item_bytes) {
    char *taken = memory->start ? memory->start + memory->bytes : NULL;
    memory->bytes = bs_aligned(
        bs_size_add(memory->bytes, bs_size_multiply(bs_max(1, count), (int64_t)item_bytes)));
    return taken;
}

static bs_pasts take_pasts(bump_allocator *memory, const bs_gpu_search *s) {
    const int pitch = s->options->max_length;
    return (bs_pasts){take(memory, INT64_C(2) * s->slots * pitch, sizeof(int)), s->slots, pitch};
}

/* A dry run knows only a workload's sizes. So the layout takes the same bytes for samples as for
 * beams, and for any usual number of end ids and bad words. */
static int64_t lay_out(bs_gpu_search *s, int gpu, void *start) {
    enum { USUAL_END_IDS = 7, USUAL_BAD_WORDS_LENGTH = 256 };
    const int64_t slots = s->slots;
    bump_allocator memory = {.start = start};
    bs_feed_arguments *feed = &s->feeds[gpu];
    bs_next_token *next_tokens = take(&memory, slots, sizeof *next_tokens);
    *feed = (bs_feed_arguments){.next_tokens = next_tokens,
                                .prompt_length = s->choice.prompt_length,
                                .position_offset = s->gpus.position_offset,
                                .positionless_id = s->gpus.positionless_id,
                                .rings = bs_rings_make(s->gpus.window, s->slots_per_row,
                                                       s->options->max_length, s->most_steps),
                                .first_new_row = (int)bs_first_new_row(s->prompts),
                                .most_steps = s->most_steps};
    feed->batch_slots = take(&memory, slots, sizeof *feed->batch_slots);
    feed->histories = take_pasts(&memory, s);
    if (gpu != s->gpus.head) return memory.bytes;

    bs_search_arguments *a = &s->choice;
    const int64_t end_ids = bs_max(USUAL_END_IDS, a->end_id_count);
    a->next_tokens = next_tokens;
    a->batch_slots = feed->batch_slots;
    a->tokens = feed->tokens = take_pasts(&memory, s);
    a->ended = take(&memory, slots, sizeof *a->ended);
    a->end_ids = take(&memory, end_ids, sizeof *a->end_ids);
    a->bad_words =
        take(&memory, bs_max(USUAL_BAD_WORDS_LENGTH, a->bad_words_length), sizeof *a->bad_words);
    a->divisors = take(&memory, s->most_steps + 1, sizeof *a->divisors);
    a->chunk_sums = take(&memory, slots * a->chunks, sizeof *a->chunk_sums);
    a->maxima = take(&memory, slots * a->groups, sizeof *a->maxima);
    a->shortlists = take(&memory, 2 * slots * (1 + end_ids), sizeof *a->shortlists);
    return memory.bytes;
}

/* Translates an address in a GPU buffer to the same offset in the host's image of that buffer. */
static void *in_image(char *image, const bs_buffer *memory, const void *on_gpu) {
    return image + ((const char *)on_gpu - (const char *)memory->data);
}

static void write_start(char *image, const bs_gpu_search *s, int gpu) {
    const bs_buffer *memory = s->memory[gpu];
    const bs_feed_arguments *feed = &s->feeds[gpu];
    const int length = feed->prompt_length, pitch = feed->histories.pitch;
    memcpy(in_image(image, memory, feed->next_tokens), s->next_tokens,
           (size_t)next_tokens_bytes(s));
    for (int slot = 0; slot < s->slots; slot++) {
        const int64_t past = ((int64_t)s->slots + slot) * pitch; /* in the half that step 0 reads */
        int *history = (int *)in_image(image, memory, feed->histories.data) + past;
        for (int i = 0; i < length; i++)
            history[i] = (int)bs_first_prompt_row(s->prompts, slot / s->slots_per_row) + i;
        if (gpu != s->gpus.head) continue;
        int *tokens = (int *)in_image(image, memory, feed->tokens.data) + past;
        for (int i = 0; i < length; i++) tokens[i] = (int)prompt_of(s, slot)[i];
    }
    if (gpu != s->gpus.head) return;
    int *end_ids = in_image(image, memory, s->choice.end_ids);
    for (int i = 0; i < s->options->end_id_count; i++)
        end_ids[i] = (int)bs_max(-1, bs_min(s->options->end_ids[i], INT32_MAX));
    int *bad_words = in_image(image, memory, s->choice.bad_words);
    for (int i = 0; i < s->options->bad_words_length; i++)
        bad_words[i] = (int)s->options->bad_words[i];
    float *divisors = in_image(image, memory, s->choice.divisors);
    for (int steps = 1; steps <= s->most_steps; steps++)
        divisors[steps] = bs_length_divisor(steps, s->options);
}

static bs_status open_gpu(bs_gpu_search *s, int gpu) {
    bs_device *device = s->gpus.devices[gpu];
    const int64_t bytes = lay_out(s, gpu, NULL);
    BS_TRY(bs_device_allocate(&s->memory[gpu], device, bytes, "the search"));
    if (device->is_meta) return BS_OK; /* a meta device has no real addresses */
    lay_out(s, gpu, s->memory[gpu]->data);
    char *image;
    BS_TRY(BS_NEW(image, bytes));
    write_start(image, s, gpu);
    const bs_status status = bs_upload((bs_place){device, s->memory[gpu]->data}, image, bytes);
    free(image);
    return status;
}

static bs_status open_reports(bs_gpu_search *s) {
    const bs_device *head = head_of(s);
    BS_TRY(head->backend->create_event(&s->chosen, head->context, false));
    BS_TRY(head->backend->create_event(&s->passed, head->context, false));
    for (int i = 0; i < BS_MOST_UNREAD; i++)
        BS_TRY(head->backend->create_event(&s->reported[i], head->context, false));
    return bs_buffer_create(&s->reports, head->memory, BS_STAGING_MEMORY,
                            BS_MOST_UNREAD * next_tokens_bytes(s));
}

bs_status bs_gpu_search_open(bs_gpu_search *s, int64_t *sequences, const bs_padded_batch *prompts,
                             int64_t first_row, const bs_generation *options,
                             const bs_search_gpus *gpus) {
    const int length = (int)prompts->length[BS_TARGET];
    *s = (bs_gpu_search){.gpus = *gpus,
                         .options = options,
                         .prompts = prompts,
                         .slots_per_row = bs_slots_per_row(options),
                         .most_steps = options->max_length - length};
    s->sequences = sequences;
    BS_TRY(bs_check_token_count(prompts->rows * s->slots_per_row, options));
    s->slots = (int)prompts->rows * s->slots_per_row;
    s->choice = settings_for_kernels(s, first_row);
    BS_TRY(BS_NEW(s->next_tokens, s->slots));
    BS_TRY(BS_NEW(s->batch_slots, s->slots));
    if (options->beams > 1) BS_TRY(BS_NEW(s->trail, (int64_t)s->most_steps * s->slots));
    for (int slot = 0; slot < s->slots; slot++) /* a row starts with one live beam */
        s->next_tokens[slot] =
            (bs_next_token){.token = (int)prompt_of(s, slot)[length - 1],
                            .parent = slot % options->beams ? BS_SLOT_ENDED : slot};
    for (int gpu = 0; gpu < gpus->count; gpu++)
        if (gpus->devices[gpu]) BS_TRY(open_gpu(s, gpu));
    return open_reports(s);
}

/* A row's beams fill its slots from the first, and may take any of them in the next step. */
static bool is_needed(const bs_gpu_search *s, int slot) {
    return s->next_tokens[slot - slot % s->options->beams].parent >= 0;
}

int bs_gpu_search_needed(const bs_gpu_search *s) {
    int count = 0;
    for (int slot = 0; slot < s->slots; slot++) count += is_needed(s, slot);
    return count;
}

bs_status bs_gpu_search_rebatch(bs_gpu_search *s) {
    s->batch_size = 0;
    for (int slot = 0, tokens = 0; slot < s->slots; slot++) {
        if (!is_needed(s, slot)) continue;
        bs_batch_slot *batch_slot = &s->batch_slots[s->batch_size++];
        *batch_slot = batch_slot_of(s, slot);
        batch_slot->earlier_tokens = tokens;
        tokens += batch_slot->prompt_tokens;
    }
    for (int gpu = 0; gpu < s->gpus.count; gpu++)
        if (s->gpus.devices[gpu])
            BS_TRY(bs_upload((bs_place){s->gpus.devices[gpu], (void *)s->feeds[gpu].batch_slots},
                             s->batch_slots, s->batch_size * (int64_t)sizeof(bs_batch_slot)));
    return BS_OK;
}

static bs_address next_tokens_on(const bs_gpu_search *s, int gpu) {
    return bs_place_address((bs_place){s->gpus.devices[gpu], (void *)s->feeds[gpu].next_tokens});
}

/* A GPU that the head's GPU cannot copy to reads the next tokens from the host's staging memory. */
static bs_status receive_next_tokens(const bs_gpu_search *s, int gpu) {
    const bs_device *device = s->gpus.devices[gpu];
    const int step = s->queued - 1;
    if (s->gpus.is_direct[gpu])
        return device->backend->wait(device->context, BS_QUEUE_COMPUTE, s->passed);
    BS_TRY(device->backend->wait(device->context, BS_QUEUE_COMPUTE,
                                 s->reported[step % BS_MOST_UNREAD]));
    return device->backend->copy(device->context, BS_QUEUE_COMPUTE, next_tokens_on(s, gpu),
                                 (bs_address){.data = report_of(s, step)}, next_tokens_bytes(s));
}

bs_status bs_gpu_search_feed(const bs_gpu_search *s, int gpu, bs_step_inputs inputs) {
    if (gpu != s->gpus.head && s->queued > 0) BS_TRY(receive_next_tokens(s, gpu));
    bs_feed_arguments feed = s->feeds[gpu];
    feed.ids = inputs.ids;
    feed.positions = inputs.positions;
    feed.new_rows = inputs.new_rows;
    feed.new_window_rows = inputs.new_window_rows;
    feed.history = inputs.history;
    feed.window = inputs.window;
    feed.count = s->batch_size;
    feed.spans = (int)bs_divide_up(inputs.longest, BS_FEED_SPAN);
    return bs_cuda_search_feed(s->gpus.devices[gpu]->context, &feed);
}

/* The other GPUs have finished reading the previous tokens, since this step's logits depend on
 * them. */
static bs_status send_next_tokens(const bs_gpu_search *s) {
    const bs_backend *backend = head_of(s)->backend;
    bs_device_context *context = head_of(s)->context;
    const bs_address from = next_tokens_on(s, s->gpus.head);
    BS_TRY(backend->record(context, BS_QUEUE_COMPUTE, s->chosen));
    BS_TRY(backend->wait(context, BS_QUEUE_SEND, s->chosen));
    for (int gpu = 0; gpu < s->gpus.count; gpu++)
        if (gpu != s->gpus.head && s->gpus.devices[gpu] && s->gpus.is_direct[gpu])
            BS_TRY(backend->copy(context, BS_QUEUE_SEND, next_tokens_on(s, gpu), from,
                                 next_tokens_bytes(s)));
    BS_TRY(backend->record(context, BS_QUEUE_SEND, s->passed));
    BS_TRY(backend->copy(context, BS_QUEUE_SEND, (bs_address){.data = report_of(s, s->queued)},
                         from, next_tokens_bytes(s)));
    return backend->record(context, BS_QUEUE_SEND, s->reported[s->queued % BS_MOST_UNREAD]);
}

bs_status bs_gpu_search_choose(const bs_gpu_search *s, float *logits) {
    const bs_device *head = head_of(s);
    if (s->queued > 0) /* the previous tokens may still be in transit */
        BS_TRY(head->backend->wait(head->context, BS_QUEUE_COMPUTE,
                                   s->reported[(s->queued - 1) % BS_MOST_UNREAD]));
    bs_search_arguments choice = s->choice;
    choice.scores = logits;
    choice.count = s->batch_size;
    BS_TRY(bs_cuda_search_choose(head->context, &choice));
    return send_next_tokens(s);
}

/* Copies the prompt to a sequence, and returns where its new tokens go. */
static int64_t *begin_sequence(const bs_gpu_search *s, int64_t sequence, int slot) {
    int64_t *tokens = s->sequences + sequence * s->options->max_length;
    memcpy(tokens, prompt_of(s, slot), (size_t)s->choice.prompt_length * sizeof *tokens);
    return tokens + s->choice.prompt_length;
}

bs_status bs_gpu_search_read(bs_gpu_search *s) {
    const bs_device *head = head_of(s);
    const int step = s->read++, place = s->choice.prompt_length + step;
    BS_TRY(head->backend->wait_on_host(head->context, s->reported[step % BS_MOST_UNREAD]));
    const bs_next_token *report = report_of(s, step);
    if (s->trail) memcpy(s->trail + (int64_t)step * s->slots, report, (size_t)next_tokens_bytes(s));
    for (int slot = 0; slot < s->slots && !s->trail; slot++) {
        if (s->next_tokens[slot].parent < 0) continue;
        if (report[slot].parent == BS_SLOT_STUCK) return bs_nothing_to_choose();
        if (step == 0) begin_sequence(s, slot, slot);
        s->sequences[(int64_t)slot * s->options->max_length + place] = report[slot].token;
        s->longest = place + 1;
    }
    memcpy(s->next_tokens, report, (size_t)next_tokens_bytes(s));
    return BS_OK;
}

bs_status bs_gpu_search_drain(const bs_gpu_search *s) {
    bs_error error = {.status = BS_OK};
    for (int gpu = 0; gpu < s->gpus.count; gpu++) {
        const bs_device *device = s->gpus.devices[gpu];
        if (device) bs_error_keep_first(&error, device->backend->synchronize(device->context));
    }
    return bs_error_raise(&error);
}

/* An ended beam records only its last token. Following its parents gives the other tokens, so none
 * is copied during the search. */
static void write_beam(bs_gpu_search *s, int64_t sequence, bs_ended_beam beam) {
    int64_t *tokens = begin_sequence(s, sequence, beam.parent);
    tokens[beam.steps - 1] = beam.token;
    for (int step = beam.steps - 1, slot = beam.parent; step-- > 0;) {
        const bs_next_token next_token = s->trail[(int64_t)step * s->slots + slot];
        tokens[step] = next_token.token;
        slot = next_token.parent;
    }
    s->longest = (int)bs_max(s->longest, s->choice.prompt_length + beam.steps);
}

static bs_status write_beams(bs_gpu_search *s, bs_ended_beam *ended) {
    const int returned = s->options->returned;
    BS_TRY(bs_download(ended, (bs_place){head_of(s), s->choice.ended},
                       s->slots * (int64_t)sizeof *ended));
    for (int64_t row = 0; row < s->prompts->rows; row++, ended += s->slots_per_row) {
        if (!ended->steps) return bs_nothing_to_choose();
        for (int i = 0; i < returned; i++) /* bans may leave too few beams */
            write_beam(s, row * returned + i, ended[i].steps ? ended[i] : *ended);
    }
    return BS_OK;
}

bs_status bs_gpu_search_finish(bs_gpu_search *s) {
    if (!s->trail) return BS_OK;
    bs_ended_beam *ended;
    BS_TRY(BS_NEW(ended, s->slots));
    const bs_status status = write_beams(s, ended);
    free(ended);
    return status;
}

void bs_gpu_search_close(bs_gpu_search *s) {
    for (int gpu = 0; gpu < s->gpus.count; gpu++)
        bs_device_release(s->gpus.devices[gpu], &s->memory[gpu]);
    bs_device_destroy_event(head_of(s), s->chosen);
    bs_device_destroy_event(head_of(s), s->passed);
    for (int i = 0; i < BS_MOST_UNREAD; i++) bs_device_destroy_event(head_of(s), s->reported[i]);
    bs_buffer_release(s->reports);
    free(s->next_tokens);
    free(s->trail);
    free(s->batch_slots);
}
