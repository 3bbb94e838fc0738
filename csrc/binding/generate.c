/* PlacedModel.generate: parses its options, and calls back to Python after each token. */
#include "binding/binding.h"

#include "generate/generate.h"
#include "pipeline/state/param_buffers.h"

typedef struct {
    bs_py_unlocked unlocked;
    PyObject *callback;
} streaming;

static bool call_back(void *context, int length) {
    streaming *stream = context;
    const bs_interrupt *watched = bs_py_enter_python(&stream->unlocked);
    PyObject *result = PyObject_CallFunction(stream->callback, "i", length);
    const bool succeeded = result != NULL;
    Py_XDECREF(result);
    bs_py_leave_python(&stream->unlocked, watched);
    return succeeded;
}

/* Each word has an id, each id is in the vocabulary, and the last word is closed. */
static bool are_bad_words_sound(const bs_generation *o, int64_t vocabulary) {
    int64_t previous = -1;
    for (int i = 0; i < o->bad_words_length; previous = o->bad_words[i++])
        if (o->bad_words[i] >= vocabulary || o->bad_words[i] < (previous < 0 ? 0 : -1))
            return false;
    return previous < 0;
}

static bool is_sound(const bs_generation *o, const bs_padded_batch *prompts,
                     PyArrayObject *sequences, const bs_placed_model *placed) {
    const bs_batch_rules *rules = &placed->graph->rules;
    return rules->causal && bs_param_buffer_exists(placed, BS_BUFFER_WEIGHTS) && o->beams >= 1 &&
           o->returned >= 1 && (o->beams == 1 || o->returned <= o->beams) &&
           are_bad_words_sound(o, rules->classes) && o->max_length > prompts->length[BS_TARGET] &&
           PyArray_SIZE(sequences) == prompts->rows * o->returned * o->max_length;
}

PyObject *bs_py_placed_model_generate(PyObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"sequences",
                            "batch",
                            "beams",
                            "returned",
                            "max_length",
                            "min_length",
                            "end_ids",
                            "repetition_penalty",
                            "banned_ngram",
                            "bad_words",
                            "renormalizes",
                            "forced_first",
                            "forced_last",
                            "sample",
                            "temperature",
                            "top_p",
                            "top_k",
                            "seed",
                            "length_penalty",
                            "stopping",
                            "on_token",
                            "first_row",
                            "without_adapters",
                            NULL};
    bs_padded_batch prompts = {0};
    bs_generation o = {0};
    streaming stream;
    PyObject *sequence_object, *end_object, *bad_object;
    int renormalizes, sample, stopping, without_adapters;
    unsigned long long seed;
    long long first_row;
    if (!PyArg_ParseTupleAndKeywords(
            arguments, keywords, "OO&iiiiOdiOpiipddiKdiOLp", names, &sequence_object,
            bs_py_to_batch, &prompts, &o.beams, &o.returned, &o.max_length, &o.min_length,
            &end_object, &o.repetition_penalty, &o.banned_ngram, &bad_object, &renormalizes,
            &o.forced_first, &o.forced_last, &sample, &o.temperature, &o.top_p, &o.top_k, &seed,
            &o.length_penalty, &stopping, &stream.callback, &first_row, &without_adapters))
        return NULL;
    PyArrayObject *sequences = bs_py_plain_array(sequence_object, NPY_INT64);
    PyArrayObject *end_ids = sequences ? bs_py_plain_array(end_object, NPY_INT64) : NULL;
    PyArrayObject *bad_words = end_ids ? bs_py_plain_array(bad_object, NPY_INT64) : NULL;
    bs_placed_model *placed = bad_words ? bs_py_placed_model_enter(self) : NULL;
    if (!placed) return NULL;
    o.end_ids = PyArray_DATA(end_ids);
    o.end_id_count = (int)PyArray_SIZE(end_ids);
    o.bad_words = PyArray_DATA(bad_words);
    o.bad_words_length = (int)PyArray_SIZE(bad_words);
    o.renormalizes = renormalizes;
    o.sample = sample;
    o.seed = seed;
    o.without_adapters = without_adapters;
    o.first_row = first_row;
    o.stopping = (bs_beam_stopping)stopping;
    o.on_token = Py_IsNone(stream.callback) ? NULL : call_back;
    o.context = &stream;

    int length = 0;
    bs_status status;
    if (is_sound(&o, &prompts, sequences, placed)) {
        bs_py_unlock(&stream.unlocked);
        status = bs_generate(PyArray_DATA(sequences), &length, placed, &prompts, &o);
        bs_py_lock(&stream.unlocked);
    } else {
        status = bs_fail(BS_INVALID, "the generation's options are out of range");
    }
    bs_py_placed_model_leave(self);
    status = bs_py_warn_of_fallbacks(status);
    return status == BS_OK ? PyLong_FromLong(length) : bs_py_raise(status);
}
