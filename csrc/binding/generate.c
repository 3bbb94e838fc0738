/* PlacedModel.generate and generate_batch, which call back after each token or prompt. */
#include "binding/generation_options.h"

#include "base/sizes.h"
#include "generate/generate.h"
#include "generate/record.h"
#include "generate/search.h"

/* What both calls have. */
typedef struct {
    PyObject *fields, *callback;
    int trace;
    bs_py_generation generation;
    bs_py_unlocked unlocked;
} call;

/* Runs `body` with the model entered and the options read, and returns the traced spans. */
static PyObject *run_call(PyObject *self, call *c, bs_status (*body)(call *, bs_placed_model *)) {
    bs_placed_model *placed = bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    bs_trace traces[BS_MAX_DEVICES];
    bs_status status = bs_py_generation_open(&c->generation, c->fields, placed);
    c->generation.options.traces = bs_py_open_traces(traces, c->trace);
    if (status == BS_OK) status = body(c, placed);
    for (int device = 0; device < placed->device_count && status == BS_OK; device++)
        status = bs_trace_finish(&traces[device]);
    bs_py_generation_close(&c->generation);
    PyObject *spans = bs_py_collect_spans(traces, placed, bs_py_warn_of_fallbacks(status));
    bs_py_placed_model_leave(self);
    return spans;
}

static bs_status out_of_range(void) {
    return bs_fail(BS_INVALID, "the generation's arrays or limits are out of range");
}

/* The arrays of a bs_record. */
typedef struct {
    bs_py_array scores, logits, steps, beam_scores, beam_indices;
} record_arrays;

/* An "O&" converter from a tuple in that order, or from None. */
static int to_record_arrays(PyObject *object, void *result) {
    record_arrays *to = result;
    to->scores.type = to->logits.type = to->beam_scores.type = NPY_FLOAT32;
    to->steps.type = to->beam_indices.type = NPY_INT32;
    return Py_IsNone(object) ||
           PyArg_Parse(object, "(O&O&O&O&O&)", bs_py_to_array, &to->scores, bs_py_to_array,
                       &to->logits, bs_py_to_array, &to->steps, bs_py_to_array, &to->beam_scores,
                       bs_py_to_array, &to->beam_indices);
}

typedef struct {
    call call; /* first, so that its address is this struct's */
    bs_padded_prompts batch;
    bs_py_array sequences;
    record_arrays recorded;
    bs_record record;
    int length;
} padded_call;

static bool pass_token(void *context, int length) {
    call *c = context;
    const bs_interrupt *watched = bs_py_enter_python(&c->unlocked);
    PyObject *result = PyObject_CallFunction(c->callback, "i", length);
    const bool succeeded = result != NULL;
    Py_XDECREF(result);
    bs_py_leave_python(&c->unlocked, watched);
    return succeeded;
}

/* Returns whether the record's arrays have the right sizes, or were not given. */
static bool attach_record(padded_call *c, int64_t vocabulary) {
    bs_generation *options = &c->call.generation.options;
    const record_arrays *r = &c->recorded;
    if (!r->steps.data) return true;
    const int64_t slots = c->batch.prompts.rows * bs_slots_per_row(options),
                  sequences = c->batch.prompts.rows * options->returned;
    const int steps = c->batch.most_steps;
    const int64_t values = bs_size_multiply(bs_size_multiply(steps, slots), vocabulary);
    c->record = (bs_record){.slots = slots,
                            .vocabulary = vocabulary,
                            .most_steps = steps,
                            .scores = r->scores.data,
                            .logits = r->logits.data,
                            .steps = r->steps.data,
                            .beam_scores = r->beam_scores.data,
                            .beam_indices = r->beam_indices.data};
    options->record = &c->record;
    return (!r->scores.data || r->scores.count == values) &&
           (!r->logits.data || r->logits.count == values) && r->steps.count == slots &&
           r->beam_scores.count == sequences && r->beam_indices.count == sequences * steps;
}

static bs_status generate_padded(call *base, bs_placed_model *placed) {
    padded_call *c = (padded_call *)base;
    const bs_generation *options = &base->generation.options;
    const bs_padded_batch *prompts = &c->batch.prompts;
    const int64_t width = prompts->length[BS_TARGET] + c->batch.most_steps;
    if (c->batch.most_steps < 1 || width > INT32_MAX || (c->batch.on_token && options->beams > 1) ||
        c->sequences.count != bs_size_multiply(prompts->rows * options->returned, width) ||
        !attach_record(c, placed->graph->rules.classes))
        return out_of_range();
    bs_py_unlock(&base->unlocked);
    const bs_status status = bs_generate(c->sequences.data, &c->length, placed, &c->batch, options);
    bs_py_lock(&base->unlocked);
    return status;
}

PyObject *bs_py_placed_model_generate(PyObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"sequences", "batch",    "options", "steps", "first_row",
                            "record",    "on_token", "trace",   NULL};
    padded_call c = {.sequences.type = NPY_INT64};
    long long first_row;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O&O&O!(ii)LO&Oi", names, bs_py_to_array,
                                     &c.sequences, bs_py_to_batch, &c.batch.prompts, &PyDict_Type,
                                     &c.call.fields, &c.batch.fewest_steps, &c.batch.most_steps,
                                     &first_row, to_record_arrays, &c.recorded, &c.call.callback,
                                     &c.call.trace))
        return NULL;
    c.batch.first_row = first_row;
    c.batch.on_token = Py_IsNone(c.call.callback) ? NULL : pass_token;
    c.batch.context = &c.call;
    PyObject *spans = run_call(self, &c.call, generate_padded);
    return spans ? Py_BuildValue("iN", c.length, spans) : NULL;
}

typedef struct {
    call call; /* first, so that its address is this struct's */
    bs_ragged_prompts batch;
    bs_py_array ids, starts, fewest_steps, most_steps;
} ragged_call;

static PyObject *answers_of(const int64_t *tokens, const int *lengths, int count) {
    PyObject *answers = PyList_New(0);
    for (int i = 0; answers && i < count; i++) {
        PyObject *answer = PyList_New(0);
        for (int place = 0; answer && place < lengths[i]; place++)
            bs_py_append(&answer, PyLong_FromLongLong(*tokens++));
        bs_py_append(&answers, answer);
    }
    return answers;
}

/* Prompts are still reported after Ctrl-C, whose exception is set aside meanwhile and then wins. */
static bool pass_result(void *context, int64_t index, const int64_t *tokens, const int *lengths) {
    call *c = context;
    const bs_interrupt *watched = bs_py_enter_python(&c->unlocked);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *answers = answers_of(tokens, lengths, c->generation.options.returned);
    PyObject *result =
        answers ? PyObject_CallFunction(c->callback, "LO", (long long)index, answers) : NULL;
    const bool succeeded = result != NULL;
    Py_XDECREF(result);
    Py_XDECREF(answers);
    if (type) PyErr_Restore(type, value, traceback);
    bs_py_leave_python(&c->unlocked, watched);
    return succeeded;
}

static bool are_prompts_sound(const ragged_call *c) {
    const bs_ragged_prompts *batch = &c->batch;
    if (c->starts.count != batch->count + 1 || c->fewest_steps.count != batch->count ||
        batch->starts[0] != 0 || batch->starts[batch->count] != c->ids.count)
        return false;
    for (int64_t i = 0; i < batch->count; i++)
        if (batch->starts[i + 1] < batch->starts[i] || batch->most_steps[i] < 0 ||
            batch->starts[i + 1] - batch->starts[i] > INT32_MAX)
            return false;
    return batch->bounds.rows >= 0 && batch->bounds.rows <= INT32_MAX &&
           batch->bounds.cache_tokens >= 0 && batch->bounds.cache_tokens <= BS_SIZE_LIMIT;
}

static bs_status generate_ragged(call *base, bs_placed_model *placed) {
    const ragged_call *c = (const ragged_call *)base;
    if (!are_prompts_sound(c)) return out_of_range();
    bs_py_unlock(&base->unlocked);
    const bs_status status = bs_generate_batch(placed, &c->batch, &base->generation.options);
    bs_py_lock(&base->unlocked);
    return status;
}

PyObject *bs_py_placed_model_generate_batch(PyObject *self, PyObject *arguments,
                                            PyObject *keywords) {
    static char *names[] = {"prompts", "options",   "steps", "decoder_start",
                            "bounds",  "on_result", "trace", NULL};
    ragged_call c = {.ids.type = NPY_INT64,
                     .starts.type = NPY_INT64,
                     .fewest_steps.type = NPY_INT32,
                     .most_steps.type = NPY_INT32};
    long long decoder_start, rows, cache_tokens;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "(O&O&)O!(O&O&)L(LL)Oi", names,
                                     bs_py_to_array, &c.ids, bs_py_to_array, &c.starts,
                                     &PyDict_Type, &c.call.fields, bs_py_to_array, &c.fewest_steps,
                                     bs_py_to_array, &c.most_steps, &decoder_start, &rows,
                                     &cache_tokens, &c.call.callback, &c.call.trace))
        return NULL;
    c.batch = (bs_ragged_prompts){.count = c.most_steps.count,
                                  .ids = c.ids.data,
                                  .starts = c.starts.data,
                                  .decoder_start = decoder_start,
                                  .fewest_steps = c.fewest_steps.data,
                                  .most_steps = c.most_steps.data,
                                  .bounds = {rows, cache_tokens},
                                  .on_result = pass_result,
                                  .context = &c.call};
    return run_call(self, &c.call, generate_ragged);
}
