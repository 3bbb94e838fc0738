/* Looks up, defaults and checks a config's fields, and writes the error messages. */
#include "models/config.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/random.h"

static bs_field find(const bs_field *fields, int64_t count, const char *key) {
    for (int64_t i = 0; i < count; i++)
        if (strcmp(fields[i].key, key) == 0) return fields[i];
    return (bs_field){.key = key};
}

bs_field bs_field_member(bs_field object, const char *key) {
    return find(object.items, object.kind == BS_FIELD_OBJECT ? object.count : 0, key);
}

bool bs_field_is_set(bs_field field) {
    return field.number != 0 || field.count > 0 || (field.text && *field.text);
}

typedef struct {
    char text[128];
} quotation;

/* The shortest text that parses back to the number. A whole number keeps a decimal point. */
static quotation quote_real(double number) {
    quotation quoted;
    const bool is_whole = number == floor(number) && fabs(number) < 1e16;
    (void)snprintf(quoted.text, sizeof quoted.text, "%.1f", number);
    for (int digits = 1; !is_whole && digits <= 17; digits++) {
        (void)snprintf(quoted.text, sizeof quoted.text, "%.*g", digits, number);
        if (strtod(quoted.text, NULL) == number) break;
    }
    return quoted;
}

/* A value for a message, spelled as Python spells it. */
static quotation quote(bs_field field) {
    quotation quoted;
    char *text = quoted.text;
    const size_t size = sizeof quoted.text;
    switch (field.kind) {
    case BS_FIELD_FLAG: return field.number != 0 ? (quotation){"True"} : (quotation){"False"};
    case BS_FIELD_REAL: return quote_real(field.number);
    case BS_FIELD_LIST: return (quotation){"a list"};
    case BS_FIELD_OBJECT: return (quotation){"a dict"};
    case BS_FIELD_INTEGER: (void)snprintf(text, size, "%.16g", field.number); return quoted;
    case BS_FIELD_TEXT: (void)snprintf(text, size, "'%.100s'", field.text); return quoted;
    case BS_FIELD_OTHER: (void)snprintf(text, size, "of type %.100s", field.text); return quoted;
    default: return (quotation){"None"};
    }
}

void bs_config_fail(bs_config *config, const char *format, ...) {
    if (config->status != BS_OK) return;
    char message[BS_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    config->status = bs_fail(BS_INVALID, "%s", message);
}

/* Returns `holds`. If that is false, it fails with "<key> must be <wanted>, not <value>". */
__attribute__((format(printf, 4, 5))) static bool require(bs_config *config, bs_field field,
                                                          bool holds, const char *wanted, ...) {
    if (holds) return true;
    char text[512];
    va_list arguments;
    va_start(arguments, wanted);
    (void)vsnprintf(text, sizeof text, wanted, arguments);
    va_end(arguments);
    bs_config_fail(config, "%s must be %s, not %s", field.key, text, quote(field).text);
    return false;
}

void bs_config_free(bs_config *config) {
    free(config->filled.items);
    free(config->settings.items);
    free(config->edits.items);
}

bs_field bs_config_get(const bs_config *config, const char *key) {
    const bs_field filled = find(config->filled.items, config->filled.count, key);
    return filled.kind != BS_FIELD_ABSENT ? filled : bs_field_member(config->given, key);
}

static void put(bs_config *config, bs_field_list *list, bs_field field) {
    for (int i = 0; i < list->count; i++) {
        if (strcmp(list->items[i].key, field.key) != 0) continue;
        list->items[i] = field;
        return;
    }
    if (config->status == BS_OK) config->status = BS_APPEND(*list, field);
}

void bs_config_set(bs_config *config, bs_field field) {
    put(config, &config->filled, field);
}

void bs_config_note(bs_config *config, bs_field field) {
    put(config, &config->settings, field);
}

void bs_config_note_more(bs_config *config, const char *key, double number) {
    uint64_t bits;
    memcpy(&bits, &number, sizeof bits);
    const bs_field before = find(config->settings.items, config->settings.count, key);
    bs_config_note(config, BS_INTEGER(key, bs_random_fold((uint64_t)before.number, bits) >> 32));
}

static void add_edit(bs_config *config, bs_config_edit edit) {
    if (config->status == BS_OK) config->status = BS_APPEND(config->edits, edit);
}

void bs_config_save(bs_config *config, bs_field field) {
    add_edit(config, (bs_config_edit){.field = field});
}

void bs_config_save_copy(bs_config *config, const char *key, const char *copy_of) {
    add_edit(config, (bs_config_edit){.field.key = key, .copy_of = copy_of});
}

/* The field, after its default has been filled in. */
static bs_field get_or(bs_config *config, bs_field fallback) {
    const bs_field field = bs_config_get(config, fallback.key);
    if (bs_field_is_given(field)) return field;
    bs_config_set(config, fallback);
    return fallback;
}

void bs_config_fill(bs_config *config, const bs_field *defaults) {
    for (; defaults->key; defaults++) get_or(config, *defaults);
}

void bs_config_fill_absent(bs_config *config, const bs_field *defaults) {
    for (; defaults->key; defaults++)
        if (bs_config_get(config, defaults->key).kind == BS_FIELD_ABSENT)
            bs_config_set(config, *defaults);
}

void bs_config_alias(bs_config *config, const char *alias, const char *key) {
    bs_field field = bs_config_get(config, alias);
    if (field.kind == BS_FIELD_ABSENT) return;
    require(config, field, field.kind != BS_FIELD_NULL, "a value for %s", key);
    field.key = key;
    bs_config_set(config, field);
}

static int64_t check_integer(bs_config *config, bs_field field, int64_t least, int64_t most) {
    const bool valid =
        require(config, field, field.kind == BS_FIELD_INTEGER, "an integer") &&
        require(config, field, field.number >= (double)least && field.number <= (double)most,
                "from %lld to %lld", (long long)least, (long long)most);
    return valid ? (int64_t)field.number : least;
}

static bool is_number(bs_field field) {
    return field.kind == BS_FIELD_INTEGER || field.kind == BS_FIELD_REAL;
}

double bs_check_number(bs_config *config, bs_field field) {
    const bool valid = require(config, field, is_number(field), "a number") &&
                       require(config, field, field.number >= 0 && field.number <= BS_MAX_NUMBER,
                               "at least 0 and at most %.0f", BS_MAX_NUMBER);
    return valid ? field.number : 1;
}

/* Text is refused, since "false" would count as true. */
bool bs_check_flag(bs_config *config, bs_field field) {
    const bool is_bit = is_number(field) && (field.number == 0 || field.number == 1);
    require(config, field, !bs_field_is_given(field) || field.kind == BS_FIELD_FLAG || is_bit,
            "true or false");
    return field.number == 1;
}

const char *bs_check_text(bs_config *config, bs_field field) {
    return require(config, field, field.kind == BS_FIELD_TEXT, "a string") ? field.text : "";
}

bool bs_check_object(bs_config *config, bs_field field) {
    return require(config, field, field.kind == BS_FIELD_OBJECT, "a dict");
}

bool bs_check_layers(bs_config *config, bs_field field, int64_t count) {
    const bool is_list = require(config, field, field.kind == BS_FIELD_LIST, "a list");
    if (is_list && field.count < count)
        bs_config_fail(config, "%s has %lld items, but there are %lld layers", field.key,
                       (long long)field.count, (long long)count);
    return is_list && field.count >= count;
}

int bs_check_choice(bs_config *config, bs_field field, const char *const *choices) {
    char listed[400] = "";
    for (int i = 0; choices[i]; i++) {
        if (field.kind == BS_FIELD_TEXT && strcmp(field.text, choices[i]) == 0) return i;
        const size_t used = strlen(listed);
        (void)snprintf(listed + used, sizeof listed - used, "%s'%s'", i ? ", " : "", choices[i]);
    }
    require(config, field, false, "one of %s", listed);
    return 0;
}

int bs_check_token_id(bs_config *config, bs_field field, int64_t vocabulary) {
    return bs_field_is_given(field) ? (int)check_integer(config, field, 0, vocabulary - 1) : -1;
}

int64_t bs_config_required_size(bs_config *config, const char *key, int64_t most) {
    const int64_t size = check_integer(config, bs_config_get(config, key), 1, most);
    bs_config_set(config, BS_INTEGER(key, size)); /* JSON could not save NumPy's integers */
    bs_config_note(config, BS_INTEGER(key, size));
    return size;
}

int64_t bs_config_size(bs_config *config, const char *key, int64_t fallback, int64_t most) {
    get_or(config, BS_INTEGER(key, fallback));
    return bs_config_required_size(config, key, most);
}

double bs_config_number(bs_config *config, const char *key, double fallback) {
    const double number = bs_check_number(config, get_or(config, BS_REAL(key, fallback)));
    bs_config_note(config, BS_REAL(key, number));
    return number;
}

double bs_config_divisor(bs_config *config, const char *key, double fallback) {
    const double number = bs_config_number(config, key, fallback);
    return require(config, bs_config_get(config, key), number >= 1 / BS_MAX_NUMBER, "positive")
               ? number
               : 1;
}

double bs_config_rate(bs_config *config, const char *key, double fallback) {
    const bs_field field = get_or(config, BS_REAL(key, fallback));
    require(config, field, field.number >= 0 && field.number < 1, "at least 0 and below 1");
    return bs_config_number(config, key, fallback);
}

bool bs_config_option(bs_config *config, const char *key) {
    const bool flag = bs_check_flag(config, bs_config_get(config, key));
    bs_config_note(config, BS_FLAG(key, flag));
    return flag;
}

bool bs_config_flag(bs_config *config, const char *key, bool fallback) {
    get_or(config, BS_FLAG(key, fallback));
    return bs_config_option(config, key);
}

bs_activation bs_config_activation_of(bs_config *config, bs_field field) {
    static const char *const names[] = {
        "relu", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "silu", "swish", NULL};
    static const bs_activation meanings[] = {BS_RELU,      BS_GELU_ERF, BS_GELU_TANH, BS_GELU_TANH,
                                             BS_GELU_TANH, BS_SILU,     BS_SILU};
    int index = bs_check_choice(config, field, names);
    /* Synonyms are noted under one name, so that they compare equal. */
    while (index > 0 && meanings[index - 1] == meanings[index]) index--;
    bs_config_note(config, BS_TEXT("activation", names[index]));
    return meanings[index];
}

bs_activation bs_config_activation(bs_config *config, const char *key, const char *fallback) {
    return bs_config_activation_of(config, get_or(config, BS_TEXT(key, fallback)));
}

static bool names_classes(bs_field id2label) {
    if (id2label.kind != BS_FIELD_OBJECT) return false;
    for (int64_t i = 0; i < id2label.count; i++) {
        const bs_field label = id2label.items[i];
        if (!*label.key || label.key[strspn(label.key, "0123456789")]) return false;
        if (label.kind != BS_FIELD_TEXT && label.kind != BS_FIELD_INTEGER &&
            label.kind != BS_FIELD_FLAG)
            return false;
    }
    return true;
}

int64_t bs_config_classes(bs_config *config) {
    const bs_field id2label = bs_config_get(config, "id2label");
    if (bs_field_is_set(id2label)) {
        if (!names_classes(id2label))
            bs_config_fail(config, "id2label must map each class's number to its name");
        bs_config_set(config, BS_INTEGER("num_labels", id2label.count));
    }
    bs_config_fill_absent(config, BS_FIELDS(BS_INTEGER("num_labels", 2)));
    return bs_config_required_size(config, "num_labels", BS_MAX_CLASSES);
}

void bs_config_refuse(bs_config *config, const char *key) {
    const bs_field field = bs_config_get(config, key);
    if (bs_field_is_set(field))
        bs_config_fail(config, "%s is %s, which blockspread does not compute", key,
                       quote(field).text);
}

void bs_config_check_divides(bs_config *config, const char *part, const char *whole) {
    const double divisor = bs_config_get(config, part).number;
    const double dividend = bs_config_get(config, whole).number;
    if (fmod(dividend, divisor) != 0)
        bs_config_fail(config, "%s (%.0f) must divide %s (%.0f)", part, divisor, whole, dividend);
}
