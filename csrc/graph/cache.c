/* Sizes an attention op's cache, and replaces the op with its cache write and its prefill or decode
 * form. */
#include "graph/cache.h"

int64_t bs_op_cache_rows(const bs_op *attention, bs_cached_tokens tokens) {
    const int window = attention->settings.window;
    if (attention->key_side == BS_SOURCE) return tokens.source_length;
    if (!window) return tokens.prompt_length + (int64_t)tokens.slots * tokens.steps;
    return bs_ring_rows_per_prompt(
        bs_rings_make(window, tokens.slots, tokens.prompt_length + tokens.steps, tokens.steps));
}

void bs_append_cached_attention(bs_op_list *list, const bs_op *attention, int index,
                                bs_cache_use use) {
    const bs_operand *in = attention->in;
    const bool is_cross = attention->key_side == BS_SOURCE;
    const bool is_windowed = attention->settings.window > 0;
    const int64_t width = bs_op_cache_width(attention);
    const bs_operand cache = bs_op_list_add_value(
        list, (bs_value){.role = BS_ROLE_CACHE, .index = index, .rows = 1, .width = width});

    if (use == BS_PREFILL || !is_cross) {
        /* Keys and values come side by side from one GEMM. */
        const bs_operand both = {.value = in[1].value, .column = in[1].column, .width = width};
        const bs_operand places = bs_op_list_add_input(
            list, attention->key_side, is_windowed ? BS_INPUT_WINDOW_ROWS : BS_INPUT_CACHE_ROWS);
        bs_op_list_add_op(list, &(bs_op){.kind = BS_OP_CACHE_WRITE,
                                         .out = {cache},
                                         .in = {both, places},
                                         .unit = attention->unit,
                                         .side = attention->key_side});
    }
    if (use == BS_PREFILL) {
        bs_op_list_add_op(list, attention);
        return;
    }
    const bs_side keys = is_cross ? BS_SOURCE : is_windowed ? BS_WINDOW : BS_HISTORY;
    const bs_operand places = bs_op_list_add_input(list, keys, BS_INPUT_CACHE_ROWS);
    bs_op_list_add_op(list, &(bs_op){.kind = BS_OP_CACHED_ATTENTION,
                                     .settings = attention->settings,
                                     .out = {attention->out[0]},
                                     .in = {in[0], cache, places, in[3], in[4]},
                                     .unit = attention->unit,
                                     .side = BS_TARGET,
                                     .key_side = keys});
}
