/* What a family's file provides, and the helpers that families share.
 *
 * A family reads a config into a bs_model, which describes its layers and its checkpoints. The
 * model's graph is then built from that description, by models/stack.h and models/head.h. gpt2.c is
 * a whole family, and qwen3.c is a relative of another. */
#ifndef BS_MODELS_FAMILY_H
#define BS_MODELS_FAMILY_H

#include "models/head.h"
#include "models/positions.h"
#include "models/stack.h"

/* A family's usual task is the first of these that it has. */
typedef enum {
    BS_SEQ2SEQ,
    BS_CAUSAL_LM,
    BS_MASKED_LM,
    BS_ENCODER,
    BS_TOKEN_CLASSIFICATION,
    BS_SEQUENCE_CLASSIFICATION,
    BS_MODEL_TASK_COUNT
} bs_model_task;

/* The length of a list of names. A NULL ends a shorter one. In a pattern, * matches any text. */
enum { BS_MAX_NAMES = 8 };

/* A part of a name that files spell differently from transformers' modules. */
typedef struct {
    const char *stored, *own;
    bool is_obsolete; /* the stored spelling is read, but never written */
} bs_rename;

/* Files store each expert's projections apart, as "<experts>.<number>.<part>.weight". */
typedef struct {
    const char *gate, *up, *down;
} bs_expert_parts;

/* How the family's checkpoints name and store their tensors. */
typedef struct {
    const char *prefix;         /* what a checkpoint of the base model leaves off its names */
    const char *foreign_prefix; /* what another task's checkpoint puts before them; may be NULL */
    /* The module that holds the token embedding of all stacks; NULL if the only stack does. */
    const char *shared_embedding;
    const char *junk[BS_MAX_NAMES]; /* patterns of tensors that mean nothing to us */
    const char
        *carried[BS_MAX_NAMES]; /* patterns of tensors that we only pass on to a saved model */
    bs_rename renames[BS_MAX_NAMES];
    bs_expert_parts expert_parts;
    const char *transposed[BS_MAX_NAMES];   /* patterns of matrices that are stored as [in, out] */
    const char *lora_targets[BS_MAX_NAMES]; /* the layers that PEFT adapts by default */
    const char *unquantized[BS_MAX_NAMES];  /* patterns of the projections that transformers never
                                               quantizes */
    /* If the config's tie_word_embeddings cannot be trusted, the stored tensors decide them. In a
     * fresh model the stacks then always share their embedding. */
    bool tensors_decide_ties;
} bs_checkpoint_layout;

/* Fresh weights whose names match `pattern` are normal, with this mean and standard deviation;
 * or they are sinusoids. */
typedef struct {
    const char *pattern;
    double mean, deviation;
    bs_sinusoids sinusoids;
} bs_init_rule;

typedef struct bs_family bs_family;

/* One config, read for one task. It holds no weights. */
typedef struct {
    const bs_family *family;
    bs_model_task task;
    bs_field root;    /* the whole config */
    bs_config config; /* its text section */

    /* `has_source`, `causal`, `shifts_labels` and `classes` follow from the task, stacks and head.
     */
    bs_batch_rules rules;
    bs_stack encoder, decoder; /* a stack with no name is left out */
    bs_head_layer head;        /* a head with no name is left out */

    bs_checkpoint_layout checkpoint;
    /* What in the config says that the head is not tied to the embedding, or NULL if it is tied. */
    const char *untied_by;
    BS_LIST(bs_init_rule) init_rules; /* the last that matches a name applies */

    /* With neither labels nor decoder ids, the decoder reads the source, shifted right. */
    bool decodes_source;
    /* The shift moves each row's last token to the front, in place of a start token. */
    bool starts_with_last;
    /* Without a mask, a row's padding is as long as its count of pad ids. */
    bool masks_by_length;
    /* transformers adds an embedding for token types, but we do not. Otherwise a model that has no
     * token types ignores them. */
    bool refuses_token_types;
    bool token_types_mark_images; /* so all must be 0 */
    bool has_relative_positions;  /* only, so it takes no position_ids */
    /* A field that is set and that changes training mode in a way that we lack; or NULL. */
    const char *untrainable_by;
    /* The most positions that generation may use. It starts as infinity. */
    double positions;
} bs_model;

struct bs_family {
    const char *model_type;
    /* transformers' class for a task is the stem and then the task's ending. A NULL ending means
     * that the family lacks the task. */
    const char *class_stem, *class_endings[BS_MODEL_TASK_COUNT];
    /* The member of the config that describes the text model, or NULL if the whole config does. */
    const char *section;
    /* Fills in the model. `config` is `&model->config`, and records any failure. */
    void (*read)(bs_model *model, bs_config *config);
};

/* The classes that most decoders have. */
#define BS_DECODER_CLASSES                                                                         \
    {[BS_CAUSAL_LM] = "ForCausalLM",                                                               \
     [BS_TOKEN_CLASSIFICATION] = "ForTokenClassification",                                         \
     [BS_SEQUENCE_CLASSIFICATION] = "ForSequenceClassification"}

/* Appends to one of bs_checkpoint_layout's lists. */
void bs_add_name(const char *names[BS_MAX_NAMES], const char *name);

/* The heads' readers come after the vocabulary and `checkpoint` are set. */

/* Reads tie_word_embeddings, and sets a language-model head "lm_head" over the vocabulary. */
void bs_read_lm_head(bs_model *model, bool tied_by_default);

/* Reads the classes, and sets a head with a bias and this dropout. A sequence classifier pools the
 * first token, unless the caller then says otherwise. */
void bs_read_classifier(bs_model *model, const char *name, double dropout);

/* Sets the head that a decoder has for its task. `tagger` is the token classifier's name. */
void bs_read_decoder_head(bs_model *model, bool tied_by_default, const char *tagger);

/* Sets the sequence classifier of an encoder-decoder, which reads at the last end token. */
void bs_read_seq2seq_classifier(bs_model *model);

/* Reads a rate that only training mode uses, and that we cannot train with unless it is 0. */
void bs_read_untrainable_rate(bs_model *model, const char *key, double fallback);

/* Reads attention whose heads divide the hidden size, which has been read. It has biases and BART's
 * names, and no dropout. */
bs_attention_layer bs_read_plain_attention(bs_config *config, const char *size_key,
                                           const char *heads_key, int64_t default_heads);

/* Sets the decoder's rotary table, and the limits that follow from it. */
void bs_read_decoder_rotary(bs_model *model, bs_rotary_form form);

/* Reads pad_token_id, for an embedding in which that row gets no gradient. -1 means none. */
int bs_read_padding_id(bs_model *model);

/* Makes positions skip the pad ids, and start in the row after the pad id's own. */
void bs_count_positions_after_padding(bs_model *model);

void bs_add_init_rule(bs_model *model, const char *pattern, double mean, double deviation);

void bs_add_sinusoid_rule(bs_model *model, const char *pattern, bs_sinusoids sinusoids);

/* transformers' usual rules: biases are 0, the weights of modules with "norm" in their names are 1,
 * and all other weights have this deviation. */
void bs_add_usual_init_rules(bs_model *model, double deviation);

#endif
