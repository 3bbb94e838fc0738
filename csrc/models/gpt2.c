/* GPT-2. Its checkpoints store the blocks' matrices transposed; Python turns them round. */
#include <math.h>

#include "models/layers.h"
#include "models/models.h"

typedef struct {
    bs_builder *builder;
    int64_t width, feed_forward;
    bs_activation activation;
    double epsilon, dropout;
} gpt2;

static bs_operand dense(const gpt2 *model, bs_operand x, const char *module, int64_t rows) {
    return bs_project(model->builder, x, module, BS_PARTS({"", rows}), true);
}

static bs_operand block(const gpt2 *model, bs_operand x, bs_attention_inputs inputs) {
    bs_builder *builder = model->builder;
    bs_operand inner = bs_layer_norm(builder, x, "ln_1", model->epsilon);
    bs_split_qkv(&inputs, dense(model, inner, "attn.c_attn", 3 * model->width), model->width);
    inner = dense(model, bs_attention(builder, inputs), "attn.c_proj", model->width);
    x = bs_dropout_add(builder, inner, x, model->dropout);

    bs_begin_half(builder, "mlp");
    inner = dense(model, bs_layer_norm(builder, x, "ln_2", model->epsilon), "mlp.c_fc",
                  model->feed_forward);
    inner = bs_activate(builder, inner, BS_ABSENT, model->activation, 0);
    return bs_dropout_add(builder, dense(model, inner, "mlp.c_proj", model->width), x,
                          model->dropout);
}

void bs_build_gpt2(bs_builder *builder, const bs_model_description *description) {
    const gpt2 model = {
        .builder = builder,
        .width = (int64_t)BS_SETTING("n_embd"),
        .feed_forward = (int64_t)BS_SETTING("n_inner"),
        .activation = (bs_activation)BS_SETTING("activation"),
        .epsilon = BS_SETTING("layer_norm_epsilon"),
        .dropout = BS_SETTING("resid_pdrop"),
    };
    const int64_t words = (int64_t)BS_SETTING("vocab_size"),
                  positions = (int64_t)BS_SETTING("n_positions");
    builder->graph->rules = (bs_batch_rules){
        .vocabulary = words, .positions = positions, .causal = true, .shifts_labels = true};

    bs_begin_unit(builder, BS_UNIT_EMBEDDING, "transformer.wte");
    bs_operand x = bs_embed(builder, BS_TARGET, BS_INPUT_IDS,
                            bs_matrix_weight(builder, "", words, model.width), 1, -1);
    bs_begin_unit(builder, BS_UNIT_EMBEDDING, "transformer.wpe");
    const bs_operand places =
        bs_embed(builder, BS_TARGET, BS_INPUT_POSITIONS,
                 bs_matrix_weight(builder, "", positions, model.width), 1, -1);
    bs_begin_unit(builder, BS_UNIT_LEAD, "transformer.drop");
    x = bs_dropout_add(builder, bs_dropout_add(builder, x, places, 0), BS_ABSENT,
                       BS_SETTING("embd_pdrop"));

    bs_attention_inputs inputs = {
        .heads = (int)BS_SETTING("n_head"), .causal = true, .dropout = BS_SETTING("attn_pdrop")};
    const double scale =
        BS_SETTING("scale_attn_weights") != 0 ? sqrt(inputs.heads / (double)model.width) : 1;
    for (int index = 0; index < (int)BS_SETTING("n_layer"); index++) {
        bs_begin_unit(builder, BS_UNIT_BLOCK, "transformer.h.%d", index);
        inputs.scale =
            BS_SETTING("scale_attn_by_inverse_layer_idx") != 0 ? scale / (index + 1) : scale;
        x = block(&model, bs_offer_state(builder, BS_TARGET, x), inputs);
    }

    bs_begin_unit(builder, BS_UNIT_TAIL, "transformer.ln_f");
    x = bs_offer_last_state(builder, BS_TARGET, bs_layer_norm(builder, x, "", model.epsilon));
    bs_begin_unit(builder, BS_UNIT_HEAD, "lm_head");
    bs_finish_with_loss(builder, bs_project(builder, x, "", BS_PARTS({"", words}), false));
}
