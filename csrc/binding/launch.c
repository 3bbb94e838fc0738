/* Device.run: one op on its own, for the stand-alone losses and the ops' conformance tests. The
 * caller must pass the shapes that graph/ops.h requires. */
#include "binding/binding.h"

#include <stddef.h>

static bool read_operand(bs_matrix *matrix, PyObject *self, PyObject *object) {
    if (Py_IsNone(object)) return true;
    const bs_device *device = ((bs_py_device *)self)->device;
    if (Py_IS_TYPE(object, bs_py_state_of(self)->tensor_type)) {
        const bs_view *view = &((bs_py_tensor *)object)->view;
        const bool reachable = device->backend->is_host
                                   ? view->memory.backend->is_host
                                   : bs_memory_equal(view->memory, device->memory);
        *matrix = bs_matrix_make(view->data, view->shape[0], view->shape[1], view->dtype);
        matrix->stride = view->strides[0];
        if (reachable && view->rank == 2 && view->strides[1] == 1 && matrix->rows > 0 &&
            matrix->width > 0 && matrix->stride >= matrix->width)
            return true;
    }
    PyErr_SetString(PyExc_ValueError, "an operand is not a matrix in this device's memory");
    return false;
}

/* A quantized operand is the tuple (packed rows as uint8, type, width). */
static bool read_quantized(bs_matrix *matrix, PyObject *self, PyObject *tuple) {
    PyObject *tensor;
    bs_matrix bytes = {0};
    bs_dtype dtype;
    int width;
    if (!PyArg_ParseTuple(tuple, "OO&i", &tensor, bs_py_to_quantized_dtype, &dtype, &width) ||
        !read_operand(&bytes, self, tensor))
        return false;
    *matrix = bs_matrix_make(bytes.data, bytes.rows, width, dtype);
    if (width > 0 && bytes.dtype == BS_UINT8 && bytes.stride == bs_row_bytes(dtype, width))
        return true;
    PyErr_SetString(PyExc_ValueError,
                    "an operand does not have packed rows of that type and width");
    return false;
}

static bool read_operands(bs_matrix *matrices, int most, PyObject *self, PyObject *tuple) {
    for (int i = 0; i < most && i < PyTuple_GET_SIZE(tuple); i++) {
        PyObject *item = PyTuple_GET_ITEM(tuple, i);
        if (!(PyTuple_Check(item) ? read_quantized : read_operand)(&matrices[i], self, item))
            return false;
    }
    return true;
}

/* A field of bs_op_settings, and how PyArg_Parse is to read it. */
typedef struct {
    const char *name;
    size_t offset;
    const char *format;
} setting;

#define SETTING(field, format) {#field, offsetof(bs_op_settings, field), format}
static const setting known_settings[] = {
    SETTING(scale, "d"),
    SETTING(epsilon, "d"),
    SETTING(cap, "d"),
    SETTING(weight_offset, "d"),
    SETTING(activation, "i"),
    SETTING(heads, "i"),
    SETTING(key_heads, "i"),
    SETTING(head_size, "i"),
    SETTING(window, "i"),
    SETTING(zeroes_masked, "p"),
    SETTING(normalizes, "p"),
    SETTING(binary, "p"),
    SETTING(causal, "p"),
    SETTING(masked_row_sees_all, "p"),
    SETTING(centered, "p"),
    SETTING(inverse, "p"),
    SETTING(skips_padding, "p"),
    SETTING(padding_id, "i"),
    SETTING(first_id, "i"),
    SETTING(active_experts, "i"),
    SETTING(dropout, "d"),
    SETTING(site, "i"),
    SETTING(seed, "K"),
    SETTING(label_smoothing, "d"),
    SETTING(z_loss, "d"),
    SETTING(gradient_scale, "d"),
    SETTING(beta1, "d"),
    SETTING(beta2, "d"),
    SETTING(decay, "d"),
    SETTING(step_size, "d"),
    SETTING(square_correction, "d"),
    SETTING(adds, "p"),
    SETTING(overwrites, "p"),
    SETTING(reduced_precision, "p"),
    SETTING(weight_decay, "d"),
    SETTING(dampening, "d"),
    SETTING(least_scale, "d"),
    SETTING(clip_threshold, "d"),
    SETTING(nesterov, "p"),
    SETTING(factored, "p"),
    SETTING(scales_by_weight, "p"),
    SETTING(matrices, "i"),
};
_Static_assert(sizeof(bs_activation) == sizeof(int), "an activation is read as an int");

static bool read_setting(bs_op_settings *settings, PyObject *name, PyObject *value) {
    for (int i = 0; i < BS_COUNT_OF(known_settings) && PyUnicode_Check(name); i++) {
        const setting *known = &known_settings[i];
        if (PyUnicode_CompareWithASCIIString(name, known->name) != 0) continue;
        void *field = (char *)settings + known->offset;
        if (known->format[0] != 'p') return PyArg_Parse(value, known->format, field);
        const int truth = PyObject_IsTrue(value); /* "p" would write an int, not a bool */
        *(bool *)field = truth > 0;
        return truth >= 0;
    }
    PyErr_Format(PyExc_TypeError, "ops have no setting %R", name);
    return false;
}

int bs_py_to_settings(PyObject *dictionary, void *settings) {
    PyObject *name, *value;
    if (!PyArg_Parse(dictionary, "O!", &PyDict_Type, &dictionary)) return 0;
    for (Py_ssize_t place = 0; PyDict_Next(dictionary, &place, &name, &value);)
        if (!read_setting(settings, name, value)) return 0;
    return 1;
}

int bs_py_to_op_kind(PyObject *name, void *kind) {
    for (bs_op_kind each = 0; each < BS_OP_COUNT && PyUnicode_Check(name); each++) {
        if (PyUnicode_CompareWithASCIIString(name, bs_op_name(each)) != 0) continue;
        *(bs_op_kind *)kind = each;
        return 1;
    }
    PyErr_Format(PyExc_ValueError, "there is no op %S", name);
    return 0;
}

static bool read_sequences(bs_sequences *sequences, PyObject *self, PyObject *tuple) {
    if (!tuple) return true;
    PyObject *objects[4];
    bs_matrix columns[4] = {0};
    if (!PyArg_ParseTuple(tuple, "iiOOOO", &sequences->longest, &sequences->first_sample,
                          &objects[0], &objects[1], &objects[2], &objects[3]))
        return false;
    for (int i = 0; i < 4; i++)
        if (!read_operand(&columns[i], self, objects[i])) return false;
    sequences->count = (int32_t)columns[1].rows;
    sequences->offsets = columns[0].data;
    sequences->first_visible = columns[1].data;
    sequences->owner = columns[2].data;
    sequences->visible = columns[3].data;
    return true;
}

PyObject *bs_py_device_run(PyObject *self, PyObject *arguments) {
    bs_launch launch = {0};
    PyObject *out, *in, *queries = NULL, *keys = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O!O!O&|O!O!", bs_py_to_op_kind, &launch.kind, &PyTuple_Type,
                          &out, &PyTuple_Type, &in, bs_py_to_settings, &launch.settings,
                          &PyTuple_Type, &queries, &PyTuple_Type, &keys))
        return NULL;
    if (!read_operands(launch.out, BS_MAX_OUTPUTS, self, out) ||
        !read_operands(launch.in, BS_MAX_INPUTS, self, in) ||
        !read_sequences(&launch.queries, self, queries) ||
        !read_sequences(&launch.keys, self, keys))
        return NULL;

    bs_py_unlocked unlocked;
    bs_py_unlock(&unlocked);
    const bs_status status =
        bs_device_run_once(((bs_py_device *)self)->device, &launch, unlocked.interrupt);
    bs_py_lock(&unlocked);
    return bs_py_none_or_raise(bs_py_warn_of_fallbacks(status));
}
