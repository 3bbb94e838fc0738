/* PlacedModel.step and PlacedModel.update: the calls that run on all the devices at once. */
#include "binding/binding.h"

#include "pipeline/state/param_buffers.h"
#include "pipeline/step/balance.h"
#include "train/optimizer.h"

/* The data of an array of [rows, length], or NULL for None. A size of 0 is set from the array. */
static const void *batch_array(int64_t *rows, int64_t *length, PyObject *object, int type) {
    if (Py_IsNone(object) || PyErr_Occurred()) return NULL;
    PyArrayObject *array = bs_py_plain_array(object, type);
    if (!array) return NULL;
    if (PyArray_NDIM(array) == 2 && PyArray_SIZE(array) > 0) {
        if (!*rows) *rows = PyArray_DIM(array, 0);
        if (!*length) *length = PyArray_DIM(array, 1);
        if (PyArray_DIM(array, 0) == *rows && PyArray_DIM(array, 1) == *length)
            return PyArray_DATA(array);
    }
    PyErr_SetString(PyExc_ValueError, "the batch's arrays differ in shape");
    return NULL;
}

static bool read_batch(bs_padded_batch *padded, PyObject *tuple, const bs_batch_rules *rules) {
    PyObject *ids[2], *masks[2], *positions, *token_types, *languages, *labels, *weights, *targets;
    if (!PyArg_ParseTuple(tuple, "OOO!OOOOOOO", &ids[BS_SOURCE], &masks[BS_SOURCE], &PyArray_Type,
                          &ids[BS_TARGET], &masks[BS_TARGET], &positions, &token_types, &languages,
                          &labels, &weights, &targets))
        return false;
    int64_t *rows = &padded->rows, *length = padded->length, classes = rules->classes;
    for (bs_side side = 0; side <= BS_TARGET; side++) {
        padded->ids[side] = batch_array(rows, &length[side], ids[side], NPY_INT64);
        padded->mask[side] = batch_array(rows, &length[side], masks[side], NPY_BOOL);
    }
    padded->positions = batch_array(rows, &length[BS_TARGET], positions, NPY_INT64);
    padded->token_types = batch_array(rows, &length[BS_TARGET], token_types, NPY_INT64);
    padded->languages = batch_array(rows, &length[BS_TARGET], languages, NPY_INT64);
    length[BS_POOLED] = rules->pooling != BS_NO_POOLING;
    padded->labels = batch_array(rows, &length[bs_label_side(rules)], labels, NPY_INT64);
    padded->label_weights = batch_array(rows, &length[bs_label_side(rules)], weights, NPY_FLOAT32);
    if (length[BS_POOLED]) padded->targets = batch_array(rows, &classes, targets, NPY_FLOAT32);
    return !PyErr_Occurred();
}

int bs_py_to_batch(PyObject *tuple, void *result) {
    return read_batch(result, tuple, &(bs_batch_rules){0});
}

/* The arguments of PlacedModel.step. */
typedef struct {
    bs_padded_batch padded;
    bs_step_options options;
    int trace, explain, routers;
    double balance_scale;
} step_call;

static bool read_step(step_call *call, const bs_batch_rules *rules, PyObject *arguments,
                      PyObject *keywords) {
    static char *names[] = {"batch",
                            "backward",
                            "logits",
                            "states",
                            "routers",
                            "dropout",
                            "schedule",
                            "micro_batches",
                            "seed",
                            "loss",
                            "label_smoothing",
                            "z_loss",
                            "gradient_scale",
                            "balance_scale",
                            "output_device",
                            "trace",
                            "explain",
                            "first_sample",
                            "leaves_results",
                            "hidden",
                            "without_adapters",
                            NULL};
    const bs_padded_batch *padded = &call->padded;
    bs_step_options *options = &call->options;
    PyObject *batch;
    int backward, logits, states, dropout, schedule, loss;
    int leaves_results = 0, hidden = 1, without_adapters = 0;
    long long micro_batches;
    unsigned long long seed;
    if (!PyArg_ParseTupleAndKeywords(
            arguments, keywords, "O!pppppiLKiddddiip|ippp", names, &PyTuple_Type, &batch, &backward,
            &logits, &states, &call->routers, &dropout, &schedule, &micro_batches, &seed, &loss,
            &options->label_smoothing, &options->z_loss, &options->gradient_scale,
            &call->balance_scale, &options->output_device, &call->trace, &call->explain,
            &options->first_sample, &leaves_results, &hidden, &without_adapters) ||
        !read_batch(&call->padded, batch, rules))
        return false;
    if (schedule < BS_PY_AUTO || schedule >= BS_SCHEDULE_KIND_COUNT || micro_batches < 0 ||
        loss < 0 || loss >= BS_LOSS_COUNT || (loss == BS_CROSS_ENTROPY) != !padded->targets ||
        (backward && (!padded->labels || without_adapters)) || (call->routers && !rules->experts)) {
        PyErr_SetString(PyExc_ValueError, "the step's options are out of range");
        return false;
    }
    options->request =
        (bs_request){.results = {[BS_RESULT_LOSSES] = padded->labels != NULL,
                                 [BS_RESULT_LOGITS] = logits && !backward,
                                 [BS_RESULT_HIDDEN] = hidden && !backward,
                                 [BS_RESULT_ENCODER_HIDDEN] = hidden && !backward,
                                 [BS_RESULT_STATES] = states && !backward,
                                 [BS_RESULT_ENCODER_STATES] = states && !backward,
                                 [BS_RESULT_ROUTER_LOGITS] = call->routers && !backward},
                     .dropout = dropout,
                     .backward = backward,
                     .balances = call->routers && backward,
                     .is_long = bs_padded_is_long(padded, rules),
                     .without_adapters = without_adapters,
                     .lacks_token_types = rules->adds_only_given && !padded->token_types,
                     .lacks_languages = rules->adds_only_given && !padded->languages,
                     .loss = (uint8_t)loss};
    options->schedule = bs_py_schedule_kind(schedule);
    options->chooses_schedule = schedule == BS_PY_AUTO;
    options->micro_batches = micro_batches;
    options->seed = seed;
    options->leaves_results = leaves_results;
    return true;
}

/* A pair of the result's kind and its tensor. */
static PyObject *result_pair(PyObject *self, const bs_padded_batch *padded, int index,
                             bs_buffer *buffer) {
    static const char *const kinds[BS_RESULT_KIND_COUNT] = {
        [BS_RESULT_LOGITS] = "logits",
        [BS_RESULT_HIDDEN] = "hidden",
        [BS_RESULT_ENCODER_HIDDEN] = "encoder_hidden",
        [BS_RESULT_STATES] = "states",
        [BS_RESULT_ENCODER_STATES] = "encoder_states",
        [BS_RESULT_ROUTER_LOGITS] = "router_logits"};
    const bs_graph *graph = ((bs_py_placed_model *)self)->placed->graph;
    const bs_result result = graph->results.items[index];
    const bs_value value = graph->list.values.items[result.value];
    bs_view view = {.data = buffer->data,
                    .memory = buffer->memory,
                    .dtype = value.dtype,
                    .rank = 3,
                    .shape = {padded->rows, padded->length[value.side], value.width}};
    /* These have transformers' shapes. */
    if (value.side == BS_POOLED || result.kind == BS_RESULT_ROUTER_LOGITS) {
        view.shape[0] *= view.shape[1];
        view.shape[1] = value.width;
        view.rank = 2;
    }
    bs_view_make_compact(&view);
    return Py_BuildValue("sN", kinds[result.kind],
                         bs_py_tensor_new(bs_py_state_of(self), &view, buffer, NULL));
}

/* Returns a list of the spans, the losses, the balancing loss, and then a pair for each other
 * result. */
static PyObject *run_step(PyObject *self, bs_placed_model *placed, const step_call *call) {
    const bs_padded_batch *padded = &call->padded;
    bs_step_options options = call->options;
    if (!bs_placed_model_is_own(placed, options.output_device) ||
        !bs_param_buffer_exists(placed, BS_BUFFER_WEIGHTS))
        return PyErr_Format(PyExc_ValueError, "the model has no such device, or no weights");
    npy_intp shape[] = {padded->rows, padded->length[bs_label_side(&placed->graph->rules)]};
    PyObject *losses =
        padded->labels ? PyArray_ZEROS(2, shape, NPY_FLOAT32, 0) : Py_NewRef(Py_None);
    if (!losses) return NULL;
    bs_step_results results = {.losses =
                                   padded->labels ? PyArray_DATA((PyArrayObject *)losses) : NULL};
    const int result_count = placed->graph->results.count;
    bs_status status = BS_NEW(results.buffers, result_count);
    if (status != BS_OK) {
        Py_DECREF(losses);
        return bs_py_raise(status);
    }
    bs_trace traces[BS_MAX_DEVICES];
    options.traces = bs_py_open_traces(traces, call->trace);
    double balance_loss = 0;

    bs_py_unlocked unlocked;
    bs_py_unlock(&unlocked);
    options.interrupt = unlocked.interrupt;
    status = call->routers && !call->explain
                 ? bs_balanced_step_run(&results, &balance_loss, placed, padded, &options,
                                        call->balance_scale)
                 : bs_step_run(&results, placed, padded, &options);
    bs_py_lock(&unlocked);
    status = bs_py_warn_of_fallbacks(status);

    PyObject *spans = bs_py_collect_spans(traces, placed, status);
    PyObject *list = spans ? PyList_New(0) : NULL;
    bs_py_append(&list, spans);
    bs_py_append(&list, losses);
    if (list) bs_py_append(&list, PyFloat_FromDouble(balance_loss));
    for (int i = 0; i < result_count; i++) {
        if (list && results.buffers[i])
            bs_py_append(&list, result_pair(self, padded, i, results.buffers[i]));
        bs_buffer_release(results.buffers[i]);
    }
    free((void *)results.buffers);
    return list;
}

PyObject *bs_py_placed_model_step(PyObject *self, PyObject *arguments, PyObject *keywords) {
    bs_placed_model *placed = bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    step_call call = {0};
    bs_text text = {0};
    PyObject *result = NULL;
    if (read_step(&call, &placed->graph->rules, arguments, keywords)) {
        call.options.explanation = call.explain ? &text : NULL;
        result = run_step(self, placed, &call);
    }
    if (result && call.explain) Py_SETREF(result, PyUnicode_FromString(text.data ? text.data : ""));
    free(text.data);
    bs_py_placed_model_leave(self);
    return result;
}

PyObject *bs_py_placed_model_update(PyObject *self, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {
        "op",    "settings",   "max_norm",      "weight_decay", "steps", "param_buffers",
        "trace", "decay_rate", "relative_step", "warmup_init",  NULL};
    bs_optimizer options = {0};
    PyObject *decay_object, *steps_object;
    int trace, relative_step = 0, warmup_init = 0;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O&O&dOO(ii)i|dpp", names,
                                     bs_py_to_op_kind, &options.kind, bs_py_to_settings,
                                     &options.settings, &options.max_norm, &decay_object,
                                     &steps_object, &options.mean_buffer, &options.square_buffer,
                                     &trace, &options.decay_rate, &relative_step, &warmup_init))
        return NULL;
    options.relative_step = relative_step;
    options.warmup_init = warmup_init;
    PyArrayObject *decay = bs_py_plain_array(decay_object, NPY_FLOAT64);
    PyArrayObject *steps = decay ? bs_py_plain_array(steps_object, NPY_INT64) : NULL;
    bs_placed_model *placed = steps ? bs_py_placed_model_enter(self) : NULL;
    if (!placed) return NULL;
    bs_trace traces[BS_MAX_DEVICES];
    options.traces = bs_py_open_traces(traces, trace);
    options.weight_decay = PyArray_DATA(decay);
    options.steps = PyArray_DATA(steps);

    double norm = 0;
    bs_status status;
    if (PyArray_SIZE(steps) != 1 || PyArray_SIZE(decay) != placed->graph->weights.count ||
        options.kind < BS_OP_ADAMW)
        status = bs_fail(BS_INVALID, "the optimizer is not this model's");
    else
        BS_PY_WITHOUT_GIL(status, bs_optimizer_step(&norm, placed, &options));
    PyObject *spans = bs_py_collect_spans(traces, placed, status);
    bs_py_placed_model_leave(self);
    return spans ? Py_BuildValue("dN", norm, spans) : NULL;
}
