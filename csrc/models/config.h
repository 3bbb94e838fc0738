/* A typed view of a model's config.json, and the readers that check its fields.
 *
 * The caller need not check each call. The first failure is kept in `status`, with a message that
 * names the field, and each later reader returns a harmless value: a size is never below 1.
 *
 * No string is copied. Keys and texts must be literals, or come from the config itself. */
#ifndef BS_MODELS_CONFIG_H
#define BS_MODELS_CONFIG_H

#include <stdbool.h>

#include "base/heap.h"
#include "graph/ops.h"

/* The most that a config may ask for, all far above real use. docs/limits.md lists them. */
enum {
    BS_MAX_LAYERS = 512,         /* in one stack */
    BS_MAX_VOCABULARY = 1 << 26, /* also the rows of a position embedding */
    BS_MAX_WIDTH = 1 << 24,
    BS_MAX_HEADS = 1 << 12,    /* also a head's size, and the buckets of a position bias */
    BS_MAX_DISTANCE = 1 << 20, /* of a position bias */
    BS_MAX_CLASSES = 1 << 20,
};
#define BS_MAX_POSITIONS (INT64_C(1) << 31) /* where no embedding holds them */
#define BS_MAX_NUMBER 0x1p80                /* leaves float32 range for what it multiplies */

typedef enum {
    BS_FIELD_ABSENT,
    BS_FIELD_NULL,
    BS_FIELD_FLAG,
    BS_FIELD_INTEGER,
    BS_FIELD_REAL,
    BS_FIELD_TEXT,
    BS_FIELD_LIST,
    BS_FIELD_OBJECT,
    BS_FIELD_OTHER, /* a value that JSON cannot hold; `text` names its type */
} bs_field_kind;

/* One JSON value, with its key if it is a member of an object. */
typedef struct bs_field {
    const char *key;
    bs_field_kind kind;
    double number; /* of a flag, an integer or a real; otherwise 0 */
    const char *text;
    const struct bs_field *items; /* [count], of a list or an object */
    int64_t count;
} bs_field;

#define BS_FLAG(name, x) ((bs_field){.key = (name), .kind = BS_FIELD_FLAG, .number = (bool)(x)})
#define BS_INTEGER(name, x)                                                                        \
    ((bs_field){.key = (name), .kind = BS_FIELD_INTEGER, .number = (double)(x)})
#define BS_REAL(name, x) ((bs_field){.key = (name), .kind = BS_FIELD_REAL, .number = (x)})
#define BS_TEXT(name, x) ((bs_field){.key = (name), .kind = BS_FIELD_TEXT, .text = (x)})

/* A list of fields, which ends with a field that has no key. */
#define BS_FIELDS(...) ((const bs_field[]){__VA_ARGS__, {0}})

/* A member of an object. It is absent if there is none, or if `object` is of another kind. */
bs_field bs_field_member(bs_field object, const char *key);

/* An item of a list, under the list's key. */
static inline bs_field bs_field_item(bs_field list, int64_t index) {
    bs_field item = list.items[index];
    item.key = list.key;
    return item;
}

/* Whether the field is neither absent nor null. */
static inline bool bs_field_is_given(bs_field field) {
    return field.kind != BS_FIELD_ABSENT && field.kind != BS_FIELD_NULL;
}

/* Whether the field is given, and is not false, zero or empty. */
bool bs_field_is_set(bs_field field);

/* Whether the field is exactly `false`. */
static inline bool bs_field_is_false(bs_field field) {
    return field.kind == BS_FIELD_FLAG && field.number == 0;
}

/* A change to make when the config is saved. The key "a.b" is the member b of the object a. */
typedef struct {
    bs_field field;      /* a scalar; if it is absent, the key is removed */
    const char *copy_of; /* if this is not NULL, the key takes that field's value instead */
} bs_config_edit;

typedef BS_LIST(bs_field) bs_field_list;

/* Zero-initialise it, and set `given`. */
typedef struct {
    bs_field given;         /* an object, which is borrowed */
    bs_field_list filled;   /* scalars that take the place of its members: defaults and aliases */
    bs_field_list settings; /* the values that decide the results, for comparing two models */
    BS_LIST(bs_config_edit) edits; /* in order */
    bs_status status;
} bs_config;

void bs_config_free(bs_config *config);

/* A field as it now stands, unchecked. */
bs_field bs_config_get(const bs_config *config, const char *key);

/* Defaults and aliases. The first default for a key wins, so a relative gives its own before it
 * calls its parent's reader. */

/* Replaces a field with a scalar. */
void bs_config_set(bs_config *config, bs_field field);

/* Defaults for fields that are absent or null. */
void bs_config_fill(bs_config *config, const bs_field *defaults);

/* Defaults for fields in which null has a meaning of its own, such as a token's id. */
void bs_config_fill_absent(bs_config *config, const bs_field *defaults);

/* If the config has the field `alias`, its value replaces the value of `key`. */
void bs_config_alias(bs_config *config, const char *alias, const char *key);

/* Readers. Each fills in its `fallback`, checks the field, and notes it in `settings`. */

/* An integer from 1 to `most`. */
int64_t bs_config_size(bs_config *config, const char *key, int64_t fallback, int64_t most);

/* Like bs_config_size, for a field that has no default. */
int64_t bs_config_required_size(bs_config *config, const char *key, int64_t most);

/* A number from 0 to BS_MAX_NUMBER. */
double bs_config_number(bs_config *config, const char *key, double fallback);

/* Likewise, but not 0. */
double bs_config_divisor(bs_config *config, const char *key, double fallback);

/* A number that is at least 0 and below 1, such as a dropout rate. */
double bs_config_rate(bs_config *config, const char *key, double fallback);

bool bs_config_flag(bs_config *config, const char *key, bool fallback);

/* A flag that counts as false, and is not filled in, if it is absent or null. */
bool bs_config_option(bs_config *config, const char *key);

bs_activation bs_config_activation(bs_config *config, const char *key, const char *fallback);

/* The number of a classifier's classes, from id2label or else num_labels. */
int64_t bs_config_classes(bs_config *config);

/* Checks that work on any field, even a nested field. An error names the field by its key, and
 * nothing is noted in `settings`. */

double bs_check_number(bs_config *config, bs_field field);
bool bs_check_flag(bs_config *config, bs_field field);
const char *bs_check_text(bs_config *config, bs_field field);
bool bs_check_object(bs_config *config, bs_field field);

/* Whether the field is a list with an item for each of `count` layers, or more. */
bool bs_check_layers(bs_config *config, bs_field field, int64_t count);

/* The index of the field's text in `choices`, which ends with NULL. */
int bs_check_choice(bs_config *config, bs_field field, const char *const *choices);

/* A token's id, or -1 if the field is absent or null. */
int bs_check_token_id(bs_config *config, bs_field field, int64_t vocabulary);

/* Notes a scalar in `settings`. */
void bs_config_note(bs_config *config, bs_field field);

/* Adds a number to a checksum in `settings`, for a setting that is many numbers. */
void bs_config_note_more(bs_config *config, const char *key, double number);

/* The activation that a field names. It is noted as the setting "activation". */
bs_activation bs_config_activation_of(bs_config *config, bs_field field);

/* Refusals. */

void bs_config_fail(bs_config *config, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Fails if an option that we do not compute is on. Null, false and 0 count as off, so a field whose
 * neutral value is 1 needs its own test. */
void bs_config_refuse(bs_config *config, const char *key);

/* Fails unless one size divides another. Both must have been read. */
void bs_config_check_divides(bs_config *config, const char *part, const char *whole);

/* Edits for when the config is saved; see bs_config_edit. */

void bs_config_save(bs_config *config, bs_field field);
void bs_config_save_copy(bs_config *config, const char *key, const char *copy_of);

#endif
