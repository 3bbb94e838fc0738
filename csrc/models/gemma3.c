/* Gemma 3: Gemma 2 with norms over each head of Q and K in place of the caps. Five blocks in six
 * have the window, and their own rotary table. A "gemma3" has a vision model beside it. */
#include "models/gemma.h"

static void read_gemma3_text(bs_model *model, bs_config *config) {
    bs_config_fill(config, BS_FIELDS(BS_INTEGER("vocab_size", 262208),
                                     BS_INTEGER("max_position_embeddings", 131072)));
    bs_config_refuse(config, "attn_logit_softcapping");
    const bs_rotary_form full = {.theta = 1e6, .layer_type = "full_attention"};
    const bs_rotary_form sliding = {.theta_key = "rope_local_base_freq",
                                    .layer_type = "sliding_attention",
                                    .ignores_rope_scaling = true};
    bs_read_gemma2_base(model, config, full,
                        bs_config_size(config, "sliding_window_pattern", 6, BS_MAX_LAYERS));

    bs_stack *stack = &model->decoder;
    stack->attention.qk_norm = BS_NORM_EACH_HEAD;
    stack->window_rotary = bs_read_rotary(config, sliding, stack->attention.head_size);
    if (stack->window_rotary.type == BS_ROPE_LONGROPE)
        bs_config_fail(
            config,
            "the sliding layers' rope_type is 'longrope', which blockspread does not compute");
}

/* The vision model is never run. It is carried along, so that a saved model is whole. */
static void read_gemma3(bs_model *model, bs_config *config) {
    const bs_field tie = bs_field_member(model->root, "tie_word_embeddings");
    bs_config_set(config, BS_FLAG("tie_word_embeddings",
                                  bs_check_flag(config, tie) || !bs_field_is_given(tie)));
    bs_config_refuse(config, "final_logit_softcapping");
    read_gemma3_text(model, config);
    model->decoder.name = "model.language_model";
    model->token_types_mark_images = true;

    bs_checkpoint_layout *checkpoint = &model->checkpoint;
    bs_add_name(checkpoint->carried, "model.vision_tower.*");
    bs_add_name(checkpoint->carried, "model.multi_modal_projector.*");
    checkpoint->renames[0] =
        (bs_rename){.stored = "language_model.model.", .own = "model.language_model."};
    checkpoint->renames[1] = (bs_rename){.stored = "language_model.lm_head.", .own = "lm_head."};
    checkpoint->renames[2] = (bs_rename){.stored = "vision_tower.", .own = "model.vision_tower."};
    checkpoint->renames[3] =
        (bs_rename){.stored = "multi_modal_projector.", .own = "model.multi_modal_projector."};
}

const bs_family bs_gemma3_text_family = {
    .model_type = "gemma3_text",
    .class_stem = "Gemma3",
    .class_endings = {[BS_CAUSAL_LM] = "ForCausalLM",
                      [BS_SEQUENCE_CLASSIFICATION] = "TextForSequenceClassification"},
    .read = read_gemma3_text,
};

const bs_family bs_gemma3_family = {
    .model_type = "gemma3",
    .class_stem = "Gemma3",
    .class_endings = {[BS_CAUSAL_LM] = "ForConditionalGeneration",
                      [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"},
    .section = "text_config",
    .read = read_gemma3,
};
