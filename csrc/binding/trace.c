/* What a traced call passes in and gets back, and PlacedModel.measure_peaks. */
#include "binding/binding.h"

#include "pipeline/step/peak.h"

bs_trace *bs_py_open_traces(bs_trace traces[BS_MAX_DEVICES], int detail) {
    for (int device = 0; device < BS_MAX_DEVICES; device++)
        traces[device] = (bs_trace){.times_ops = detail == BS_PY_TRACE_OPS};
    return detail == BS_PY_TRACE_NOTHING ? NULL : traces;
}

static PyObject *op_tuple(const char *device, const bs_trace_span *span, const bs_graph *graph) {
    const bs_traced_op *op = &span->op;
    return Py_BuildValue("ssNszi(LL)dddd", device, op->name, PyBool_FromLong(op->is_on_source),
                         span->kind, op->unit < 0 ? NULL : graph->units.items[op->unit].name,
                         span->micro_batch, (long long)op->weight_rows, (long long)op->weight_width,
                         op->cost.flops, op->cost.bytes, span->start, span->end);
}

static PyObject *span_list(const bs_trace *traces, const bs_placed_model *placed, bool of_ops) {
    PyObject *list = PyList_New(0);
    for (int device = 0; device < placed->device_count; device++) {
        const char *name = placed->devices[device]->name;
        for (int i = 0; list && i < traces[device].spans.count; i++) {
            const bs_trace_span *span = &traces[device].spans.items[i];
            if (of_ops != (span->op.name != NULL)) continue;
            bs_py_append(&list, of_ops ? op_tuple(name, span, placed->graph)
                                       : Py_BuildValue("ssiidd", name, span->kind, span->stage,
                                                       span->micro_batch, span->start, span->end));
        }
    }
    return list;
}

PyObject *bs_py_collect_spans(bs_trace *traces, const bs_placed_model *placed, bs_status status) {
    PyObject *passes = status == BS_OK ? span_list(traces, placed, false) : bs_py_raise(status);
    PyObject *ops = passes ? span_list(traces, placed, true) : NULL;
    PyObject *both = ops ? PyTuple_Pack(2, passes, ops) : NULL;
    Py_XDECREF(passes);
    Py_XDECREF(ops);
    for (int device = 0; device < placed->device_count; device++) bs_trace_free(&traces[device]);
    return both;
}

PyObject *bs_py_placed_model_measure_peaks(PyObject *self, PyObject *unused) {
    (void)unused;
    const bs_placed_model *placed = bs_py_placed_model_enter(self);
    if (!placed) return NULL;
    bs_peak peaks[BS_MAX_DEVICES];
    bs_py_unlocked unlocked;
    bs_py_unlock(&unlocked);
    bs_status status = bs_measure_peaks(peaks, placed, unlocked.interrupt);
    bs_py_lock(&unlocked);
    status = bs_py_warn_of_fallbacks(status);
    PyObject *list = status == BS_OK ? PyList_New(0) : bs_py_raise(status);
    for (int device = 0; list && device < placed->device_count; device++)
        if (bs_placed_model_is_own(placed, device))
            bs_py_append(&list,
                         Py_BuildValue("dd", peaks[device].flops, peaks[device].bytes_per_second));
    bs_py_placed_model_leave(self);
    return list;
}
