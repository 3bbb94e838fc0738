/* Reads the rotary settings, and computes the frequencies. */
#include "models/rotary.h"

#include <math.h>
#include <string.h>

#include "base/sizes.h"

static const char *const TYPES[] = {"default", "linear", "llama3", "yarn", "longrope", NULL};
static const char ORIGINAL_LENGTH[] = "original_max_position_embeddings";

/* Where a table's settings are: in `first`, or else in `second`. Either may be absent. */
typedef struct {
    bs_config *config;
    bs_field first, second;
} rope_fields;

/* The setting `key`. If it is not given, `fallback` under that key. */
static bs_field setting(const rope_fields *rope, const char *key, bs_field fallback) {
    bs_field field = bs_field_member(rope->first, key);
    if (!bs_field_is_given(field)) field = bs_field_member(rope->second, key);
    fallback.key = key;
    return bs_field_is_given(field) ? field : fallback;
}

static double check_positive(bs_config *config, bs_field field) {
    const double number = bs_check_number(config, field);
    if (number >= 1 / BS_MAX_NUMBER) return number;
    bs_config_fail(config, "%s must be positive, not %g", field.key, number);
    return 1;
}

static double required(const rope_fields *rope, const char *key) {
    return check_positive(rope->config, setting(rope, key, (bs_field){0}));
}

static double optional(const rope_fields *rope, const char *key, double fallback) {
    const bs_field field = setting(rope, key, (bs_field){0});
    return bs_field_is_given(field) ? check_positive(rope->config, field) : fallback;
}

/* transformers 4 wrote rope_scaling, and 5 writes rope_parameters. */
static rope_fields find_fields(bs_config *config, const bs_rotary_form *form) {
    rope_fields rope = {config, bs_config_get(config, "rope_scaling"),
                        bs_config_get(config, "rope_parameters")};
    if (form->ignores_rope_scaling) rope.first = (bs_field){0};
    if (bs_field_is_set(rope.first)) bs_check_object(config, rope.first);
    if (bs_field_is_set(rope.first) && !form->layer_type) rope.second = (bs_field){0};
    if (bs_field_is_set(rope.second)) bs_check_object(config, rope.second);
    if (form->layer_type) rope.second = bs_field_member(rope.second, form->layer_type);
    if (bs_field_is_set(rope.second)) bs_check_object(config, rope.second);
    return rope;
}

static bs_rope_type read_type(const rope_fields *rope, const bs_rotary_form *form) {
    const bs_field name =
        setting(rope, "rope_type", setting(rope, "type", BS_TEXT(NULL, "default")));
    if (form->yarn_means_longrope && name.kind == BS_FIELD_TEXT &&
        (strcmp(name.text, "su") == 0 || strcmp(name.text, "yarn") == 0))
        return BS_ROPE_LONGROPE;
    return (bs_rope_type)bs_check_choice(rope->config, name, TYPES);
}

static double read_fraction(const rope_fields *rope, const bs_rotary_form *form) {
    const bs_field field =
        setting(rope, "partial_rotary_factor", bs_config_get(rope->config, form->fraction_key));
    if (!bs_field_is_given(field)) return form->fraction > 0 ? form->fraction : 1;
    if (form->fraction == 0 && field.number != 1)
        bs_config_fail(rope->config, "a partial_rotary_factor is set, which blockspread does not "
                                     "compute for this model_type");
    return check_positive(rope->config, field);
}

static double yarn_scale(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

/* A setting in which 0 also stands for the default. */
static double nonzero(const rope_fields *rope, const char *key, double fallback) {
    return bs_field_is_set(setting(rope, key, (bs_field){0})) ? required(rope, key) : fallback;
}

static void read_yarn(bs_rotary_table *table, const rope_fields *rope) {
    const double weight = nonzero(rope, "mscale", 0), divisor = nonzero(rope, "mscale_all_dim", 0);
    const double implied = weight > 0 && divisor > 0 ? yarn_scale(table->factor, weight) /
                                                           yarn_scale(table->factor, divisor)
                                                     : yarn_scale(table->factor, 1);
    table->scale = optional(rope, "attention_factor", implied);
    table->low_turns = nonzero(rope, "beta_slow", 1);
    table->high_turns = nonzero(rope, "beta_fast", 32);
    table->truncates = bs_check_flag(rope->config, setting(rope, "truncate", BS_FLAG(NULL, true)));
    table->positions = fmax(table->positions, floor(table->original_length * table->factor));
    if (table->theta <= 1) bs_config_fail(rope->config, "yarn needs a rope_theta above 1");
}

static bs_field read_factors(const rope_fields *rope, const char *key, int64_t count) {
    const bs_field list = setting(rope, key, (bs_field){0});
    if (list.kind != BS_FIELD_LIST || list.count != count)
        bs_config_fail(rope->config, "%s must be a list of %lld numbers, one for each rotated pair",
                       key, (long long)count);
    for (int64_t i = 0; i < list.count; i++) check_positive(rope->config, bs_field_item(list, i));
    return list;
}

static void read_longrope(bs_rotary_table *table, const rope_fields *rope) {
    table->short_factors = read_factors(rope, "short_factor", table->size / 2);
    table->long_factors = read_factors(rope, "long_factor", table->size / 2);
    if (table->original_length < 2)
        bs_config_fail(rope->config, "%s must be at least 2", ORIGINAL_LENGTH);
    const double implied = sqrt(1 + log(fmax(1, table->factor)) / log(table->original_length));
    table->scale = optional(rope, "attention_factor", implied);
}

static void read_stretching(bs_rotary_table *table, const rope_fields *rope,
                            const bs_rotary_form *form) {
    if (table->type == BS_ROPE_DEFAULT) return;
    if (table->type == BS_ROPE_LINEAR) {
        table->factor = required(rope, "factor");
        /* Configs often keep the length from before it was stretched. */
        table->positions = floor(table->positions * fmax(1, table->factor));
        return;
    }
    const bs_field outer = bs_config_get(rope->config, ORIGINAL_LENGTH);
    table->original_length = bs_field_is_given(outer) && !form->layer_type
                                 ? check_positive(rope->config, outer)
                                 : optional(rope, ORIGINAL_LENGTH, table->positions);
    if (table->type == BS_ROPE_LLAMA3) {
        table->factor = required(rope, "factor");
        table->low_turns = required(rope, "low_freq_factor");
        table->high_turns = required(rope, "high_freq_factor");
        return;
    }
    table->factor = optional(rope, "factor", table->positions / table->original_length);
    (table->type == BS_ROPE_YARN ? read_yarn : read_longrope)(table, rope);
}

static void note_settings(bs_config *config, const bs_rotary_table *table,
                          const bs_rotary_form *form) {
    bs_config_note(config, BS_REAL(form->theta_key, table->theta));
    const double numbers[] = {(double)table->size,    table->type,      table->factor,
                              table->original_length, table->low_turns, table->high_turns,
                              table->truncates,       table->scale};
    const char *key = "the rotary scaling's checksum";
    for (int i = 0; i < BS_COUNT_OF(numbers); i++) bs_config_note_more(config, key, numbers[i]);
    for (int64_t i = 0; config->status == BS_OK && i < table->short_factors.count; i++) {
        bs_config_note_more(config, key, table->short_factors.items[i].number);
        bs_config_note_more(config, key, table->long_factors.items[i].number);
    }
}

static void save_in_both_forms(const rope_fields *rope, const bs_rotary_table *table,
                               const bs_rotary_form *form, double fraction) {
    bs_config *config = rope->config;
    const bool is_old = bs_field_is_set(rope->first);
    bs_config_save(config, BS_REAL(form->theta_key, table->theta));
    if (form->fraction > 0) bs_config_save(config, BS_REAL(form->fraction_key, fraction));
    if (form->layer_type) {
        if (!is_old && !form->ignores_rope_scaling && table->type != BS_ROPE_DEFAULT)
            bs_config_save_copy(config, "rope_scaling", "rope_parameters.full_attention");
        return;
    }
    if (is_old) bs_config_save_copy(config, "rope_parameters", "rope_scaling");
    bs_config_save(config, BS_TEXT("rope_parameters.rope_type", TYPES[table->type]));
    bs_config_save(config, BS_REAL("rope_parameters.rope_theta", table->theta));
    if (table->type == BS_ROPE_DEFAULT)
        bs_config_save(config, (bs_field){.key = "rope_scaling", .kind = BS_FIELD_NULL});
    else if (!is_old ||
             table->type != BS_ROPE_LONGROPE) /* transformers 4 takes no more keys there */
        bs_config_save_copy(config, "rope_scaling", "rope_parameters");
}

bs_rotary_table bs_read_rotary(bs_config *config, bs_rotary_form form, int64_t head_size) {
    if (!form.theta_key) form.theta_key = "rope_theta";
    if (!form.fraction_key) form.fraction_key = "partial_rotary_factor";
    const rope_fields rope = find_fields(config, &form);
    bs_field old_theta = bs_config_get(config, form.theta_key);
    if (!bs_field_is_set(old_theta)) old_theta = BS_REAL(NULL, form.theta > 0 ? form.theta : 10000);
    const double fraction = read_fraction(&rope, &form);
    bs_rotary_table table = {
        .size = (int64_t)((double)head_size * fmin(fraction, 1)),
        .type = read_type(&rope, &form),
        .theta = check_positive(config, setting(&rope, "rope_theta", old_theta)),
        .factor = 1,
        .scale = 1,
        .positions =
            (double)bs_config_size(config, "max_position_embeddings", 2048, BS_MAX_POSITIONS),
    };
    if (fraction == 1 && head_size % 2)
        bs_config_fail(config, "head_dim must be even, to be rotated, not %d", (int)head_size);
    if (fraction > 1 || table.size % 2 || table.size == 0)
        bs_config_fail(config, "%s (%g) must give an even part of a head's %d elements to rotate",
                       form.fraction_key, fraction, (int)head_size);
    read_stretching(&table, &rope, &form);
    note_settings(config, &table, &form);
    save_in_both_forms(&rope, &table, &form, fraction);
    return table;
}

/* The index, not rounded, of the frequency that turns this often in the original length. */
static double index_with_turns(const bs_rotary_table *table, double turns) {
    return (double)table->size * log(table->original_length / (turns * 2 * M_PI)) /
           (2 * log(table->theta));
}

/* How much of frequency `index` is not slowed, from 0 to 1. */
static float kept_share(const bs_rotary_table *table, int64_t index, float frequency) {
    if (table->type == BS_ROPE_LLAMA3) {
        const double turns = table->original_length * frequency / (2 * M_PI);
        return (float)fmin(
            1, fmax(0, (turns - table->low_turns) / (table->high_turns - table->low_turns)));
    }
    if (table->type != BS_ROPE_YARN) return 0;
    double first = index_with_turns(table, table->high_turns),
           last = index_with_turns(table, table->low_turns);
    first = fmax(table->truncates ? floor(first) : first, 0);
    last = fmin(table->truncates ? ceil(last) : last, (double)table->size - 1);
    const double span = last == first ? 0.001 : last - first;
    return 1 - (float)fmin(1, fmax(0, ((double)index - first) / span));
}

/* The frequencies are computed in float32, as in transformers, since at large positions the
 * rounding shows in the angle. */
static bs_operand make_frequencies(bs_builder *builder, const bs_rotary_table *table,
                                   bs_field factors) {
    bs_operand column;
    float *frequencies = bs_constant(&column, builder, table->size / 2, 1, BS_FLOAT32);
    for (int64_t i = 0; frequencies && i < table->size / 2; i++) {
        const float exponent = (float)(2 * i) / (float)table->size;
        const float period = (float)pow(table->theta, (double)exponent), plain = 1 / period;
        const float kept = kept_share(table, i, plain);
        frequencies[i] = factors.count ? 1 / ((float)factors.items[i].number * period)
                                       : (1 - kept) * plain / (float)table->factor + kept * plain;
    }
    return column;
}

bs_rotation bs_make_rotation(bs_builder *builder, const bs_rotary_table *table) {
    bs_rotation rotation = {.scale = table->scale};
    if (table->size) rotation.frequencies = make_frequencies(builder, table, table->short_factors);
    if (table->type == BS_ROPE_LONGROPE)
        rotation.long_frequencies = make_frequencies(builder, table, table->long_factors);
    return rotation;
}
