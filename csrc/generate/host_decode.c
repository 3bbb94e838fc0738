/* Runs a round's steps and searches, on a thread for each decoder. */
#include "generate/host_decode.h"

#include "base/sizes.h"
#include "pipeline/state/mesh.h"

/* A round's end drains the pipeline, which wastes under one step. A longer round leaves the places
 * of its ended rows empty for longer. */
enum { SHORT_ROUND = 16 };

bs_status bs_host_decode_open(bs_host_decode *decode, int decoders, const bs_decoder_size *size,
                              const bs_generation *options, int64_t vocabulary) {
    for (int i = 0; i < decoders; i++)
        BS_TRY(bs_search_space_open(&decode->spaces[i], options, vocabulary, size->longest));
    for (; decoders > 1 && decode->started < decoders; decode->started++)
        BS_TRY(bs_worker_start(&decode->threads[decode->started]));
    return BS_OK;
}

static bs_status take_step(bs_decoder *decoder, const bs_search_space *space) {
    float *logits;
    BS_TRY(bs_decoder_step(&logits, decoder));
    for (int i = 0; i < decoder->row_count; i++) {
        bs_token_search *search = &decoder->rows[i]->search;
        const int live = search->live;
        if (live) BS_TRY(bs_search_advance(search, logits, space));
        logits += live * space->vocabulary;
    }
    return bs_interrupt_check();
}

static int live_rows(const bs_decoder *decoder) {
    int count = 0;
    for (int i = 0; i < decoder->row_count; i++) count += decoder->rows[i]->search.live > 0;
    return count;
}

/* A decoder decides from its own rows, so that no thread's timing matters. */
static bool wants_to_end(const bs_round *round, const bs_decoder *decoder, int steps) {
    return steps == round->most_steps || (round->reports_early && steps == SHORT_ROUND) ||
           (round->has_waiting_rows && steps > 0 && 2 * live_rows(decoder) <= decoder->row_count);
}

typedef struct {
    const bs_host_decode *decode;
    const bs_round *round;
} running;

static bs_status run_decoder(bs_worker_group *worker_group, void *context, int index) {
    (void)worker_group;
    const running *run = context;
    const bs_round *round = run->round;
    bs_decoder *decoder = &round->decoders[index];
    for (int steps = 0;; steps++) {
        enum { LIVE, ENDS };
        double any[] = {[LIVE] = live_rows(decoder), [ENDS] = wants_to_end(round, decoder, steps)};
        BS_TRY(bs_mesh_agree_on_forward(&decoder->placed, any, BS_COUNT_OF(any)));
        if (any[LIVE] == 0 || any[ENDS] != 0) return BS_OK;
        const bool has_tokens = live_rows(decoder) > 0;
        BS_TRY(take_step(decoder, &run->decode->spaces[index]));
        if (round->on_step && has_tokens)
            BS_TRY(round->on_step(round->context, decoder->rows, decoder->row_count));
    }
}

/* A single decoder runs on the caller's thread. */
bs_status bs_host_decode_run(bs_host_decode *decode, const bs_round *round) {
    running run = {decode, round};
    if (round->count == 1) return run_decoder(NULL, &run, 0);
    bs_worker *workers[BS_MAX_DEVICES];
    for (int i = 0; i < round->count; i++) workers[i] = &decode->threads[i];
    return bs_worker_group_run(workers, round->count, run_decoder, &run, bs_interrupt_watched());
}

void bs_host_decode_close(bs_host_decode *decode) {
    while (decode->started > 0) bs_worker_stop(&decode->threads[--decode->started]);
    for (int i = 0; i < BS_MAX_DEVICES; i++) bs_search_space_close(&decode->spaces[i]);
}
