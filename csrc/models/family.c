/* Readers and initialization rules that several families share. */
#include "models/family.h"

#include <math.h>

#include "base/sizes.h"

void bs_add_name(const char *names[BS_MAX_NAMES], const char *name) {
    int count = 0;
    while (count < BS_MAX_NAMES - 1 && names[count]) count++;
    names[count] = name;
}

void bs_read_lm_head(bs_model *model, bool tied_by_default) {
    bs_config *config = &model->config;
    bs_config_fill(config, BS_FIELDS(BS_FLAG("tie_word_embeddings", tied_by_default)));
    if (!bs_check_flag(config, bs_config_get(config, "tie_word_embeddings")))
        model->untied_by = "tie_word_embeddings is false";
    model->head =
        (bs_head_layer){.name = "lm_head", .classes = model->rules.vocabulary, .scale = 1};
}

/* The fields that describe the classes are in the whole config, and not in its text section. */
static int64_t read_classes(bs_model *model) {
    static const char *const problems[] = {"single_label_classification",
                                           "multi_label_classification", "regression", NULL};
    bs_config *config = &model->config;
    const bs_field section = config->given;
    config->given = model->root;
    const int64_t classes = bs_config_classes(config);
    const bs_field problem = bs_config_get(config, "problem_type");
    config->given = section;
    if (model->task == BS_SEQUENCE_CLASSIFICATION && bs_field_is_given(problem) &&
        bs_check_choice(config, problem, problems) == 0 && classes == 1)
        bs_config_fail(config, "problem_type is '%s', which needs two classes or more",
                       problems[0]);
    return classes;
}

void bs_read_classifier(bs_model *model, const char *name, double dropout) {
    model->head = (bs_head_layer){.name = name,
                                  .classes = read_classes(model),
                                  .scale = 1,
                                  .dropout = {true, dropout},
                                  .biased = true};
    if (model->task == BS_SEQUENCE_CLASSIFICATION) model->rules.pooling = BS_POOL_FIRST;
}

static double read_tagger_dropout(bs_config *config) {
    static const char *const keys[] = {"classifier_dropout", "hidden_dropout"};
    for (int i = 0; i < BS_COUNT_OF(keys); i++)
        if (bs_field_is_given(bs_config_get(config, keys[i])))
            return bs_config_rate(config, keys[i], 0);
    return 0.1;
}

void bs_read_decoder_head(bs_model *model, bool tied_by_default, const char *tagger) {
    bs_config *config = &model->config;
    if (model->task == BS_CAUSAL_LM) {
        bs_read_lm_head(model, tied_by_default);
        return;
    }
    bs_add_name(model->checkpoint.junk, "*lm_head.weight");
    if (model->task == BS_TOKEN_CLASSIFICATION) {
        bs_read_classifier(model, tagger, read_tagger_dropout(config));
        model->head.biased = !bs_field_is_false(bs_config_get(config, "token_classification_bias"));
        return;
    }
    bs_read_classifier(model, "score", 0);
    model->head.biased = model->head.dropout.present = false;
    model->rules.pooling = BS_POOL_LAST;
    model->rules.pad_id = bs_read_padding_id(model);
}

void bs_read_seq2seq_classifier(bs_model *model) {
    bs_config *config = &model->config;
    const double dropout = bs_config_rate(config, "classifier_dropout", 0);
    bs_read_classifier(model, "classification_head.out_proj", dropout);
    model->head.transform = (bs_head_transform){
        .dense = "classification_head.dense", .dropout = {true, dropout}, .activation = BS_TANH};
    model->decodes_source = true;
    model->rules.pooling = BS_POOL_LAST_EOS;
    model->rules.eos_id =
        bs_check_token_id(config, bs_config_get(config, "eos_token_id"), model->rules.vocabulary);
    if (model->rules.eos_id < 0) bs_config_fail(config, "this classifier needs an eos_token_id");
    bs_add_name(model->checkpoint.junk, "*lm_head.weight");
    bs_add_name(model->checkpoint.junk, "*final_logits_bias");
}

void bs_read_untrainable_rate(bs_model *model, const char *key, double fallback) {
    if (bs_config_number(&model->config, key, fallback) > 0) model->untrainable_by = key;
}

bs_attention_layer bs_read_plain_attention(bs_config *config, const char *size_key,
                                           const char *heads_key, int64_t default_heads) {
    const int64_t hidden_size = bs_config_required_size(config, size_key, BS_MAX_WIDTH);
    const int64_t heads = bs_config_size(config, heads_key, default_heads, BS_MAX_HEADS);
    bs_config_check_divides(config, heads_key, size_key);
    return (bs_attention_layer){
        .module = "self_attn.",
        .query = "q_proj",
        .key = "k_proj",
        .value = "v_proj",
        .output = "out_proj",
        .heads = heads,
        .key_heads = heads,
        .head_size = hidden_size / heads,
        .qkv_bias = true,
        .output_bias = true,
        .scale = sqrt((double)heads / (double)hidden_size),
    };
}

void bs_read_decoder_rotary(bs_model *model, bs_rotary_form form) {
    bs_stack *stack = &model->decoder;
    stack->rotary = bs_read_rotary(&model->config, form, stack->attention.head_size);
    stack->weightless = "rotary_emb";
    stack->weightless_unit = "layers.0";
    model->positions = stack->rotary.positions;
    if (stack->rotary.type == BS_ROPE_LONGROPE)
        model->rules.short_positions =
            (int64_t)fmin(stack->rotary.original_length, BS_MAX_POSITIONS);
}

int bs_read_padding_id(bs_model *model) {
    bs_config *config = &model->config;
    const bs_field field = bs_config_get(config, "pad_token_id");
    /* Some published configs write -1 for no padding token. */
    const int id =
        field.number == -1 ? -1 : bs_check_token_id(config, field, model->rules.vocabulary);
    bs_config_note(config, BS_INTEGER("pad_token_id", id));
    return id;
}

void bs_count_positions_after_padding(bs_model *model) {
    bs_batch_rules *rules = &model->rules;
    rules->position_rule = BS_COUNT_NON_PAD;
    rules->pad_id = bs_read_padding_id(model);
    rules->position_offset = rules->pad_id + 1;
    if (rules->pad_id < 0)
        bs_config_fail(&model->config, "this model's positions need a pad_token_id");
}

static void add_rule(bs_model *model, bs_init_rule rule) {
    if (model->config.status == BS_OK) model->config.status = BS_APPEND(model->init_rules, rule);
}

void bs_add_init_rule(bs_model *model, const char *pattern, double mean, double deviation) {
    add_rule(model, (bs_init_rule){.pattern = pattern, .mean = mean, .deviation = deviation});
}

void bs_add_sinusoid_rule(bs_model *model, const char *pattern, bs_sinusoids sinusoids) {
    add_rule(model, (bs_init_rule){.pattern = pattern, .sinusoids = sinusoids});
}

void bs_add_usual_init_rules(bs_model *model, double deviation) {
    bs_add_init_rule(model, "*", 0, deviation);
    bs_add_init_rule(model, "*[Nn]orm*", 1, 0);
    bs_add_init_rule(model, "*bias", 0, 0);
}
