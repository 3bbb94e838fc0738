/* The functions of base/quantize.h. A flat matrix is the tuple (type, rows, width, codes, scales),
 * and packed rows are a uint8 array. */
#include "binding/binding.h"

#include "base/quantize.h"

int bs_py_to_quantized_dtype(PyObject *name, void *dtype) {
    for (bs_dtype each = BS_NF4; PyUnicode_Check(name) && each < BS_DTYPE_COUNT; each++) {
        if (PyUnicode_CompareWithASCIIString(name, bs_dtype_name(each)) != 0) continue;
        *(bs_dtype *)dtype = each;
        return 1;
    }
    PyErr_Format(PyExc_TypeError, "%R is not a quantized type", name);
    return 0;
}

/* The data of an array with exactly `count` elements; or NULL, with an exception set. */
static void *data_of(PyObject *object, int type, int64_t count) {
    PyArrayObject *array = bs_py_plain_array(object, type);
    if (!array) return NULL;
    if (count > 0 && PyArray_SIZE(array) == count) return PyArray_DATA(array);
    return PyErr_Format(PyExc_ValueError, "an array does not have the matrix's size");
}

static bool has_valid_shape(const bs_flat_matrix *flat) {
    if (flat->rows > 0 && flat->width > 0 &&
        bs_size_multiply(flat->rows, flat->width) < BS_SIZE_LIMIT)
        return true;
    PyErr_SetString(PyExc_ValueError, "no matrix has that shape");
    return false;
}

static int to_flat(PyObject *tuple, void *result) {
    bs_flat_matrix *flat = result;
    PyObject *codes, *scales;
    if (!PyArg_Parse(tuple, "(O&llOO)", bs_py_to_quantized_dtype, &flat->dtype, &flat->rows,
                     &flat->width, &codes, &scales) ||
        !has_valid_shape(flat))
        return 0;
    flat->codes = data_of(codes, NPY_UINT8, bs_flat_code_bytes(flat));
    flat->scales = flat->codes ? data_of(scales, NPY_FLOAT32, bs_flat_scale_count(flat)) : NULL;
    return flat->scales != NULL;
}

/* Returns a new tuple, and points `flat`, which has its type and shape, at the tuple's arrays. */
static PyObject *new_flat(bs_flat_matrix *flat) {
    npy_intp code_bytes = bs_flat_code_bytes(flat), scale_count = bs_flat_scale_count(flat);
    PyObject *codes = PyArray_SimpleNew(1, &code_bytes, NPY_UINT8);
    PyObject *scales = codes ? PyArray_SimpleNew(1, &scale_count, NPY_FLOAT32) : NULL;
    if (scales) {
        flat->codes = PyArray_DATA((PyArrayObject *)codes);
        flat->scales = PyArray_DATA((PyArrayObject *)scales);
    }
    return Py_BuildValue("sllNN", bs_dtype_name(flat->dtype), flat->rows, flat->width, codes,
                         scales);
}

/* Reads the arguments (packed rows, type, width) into `flat`, and returns the rows' data. */
static const void *read_packed(bs_flat_matrix *flat, PyObject *arguments) {
    PyArrayObject *packed;
    if (!PyArg_ParseTuple(arguments, "O!O&l", &PyArray_Type, &packed, bs_py_to_quantized_dtype,
                          &flat->dtype, &flat->width))
        return NULL;
    flat->rows = PyArray_NDIM(packed) == 2 ? PyArray_DIM(packed, 0) : 0;
    if (!has_valid_shape(flat)) return NULL;
    return data_of((PyObject *)packed, NPY_UINT8,
                   bs_size_multiply(flat->rows, bs_row_bytes(flat->dtype, flat->width)));
}

static bool read_layout(bs_row_layout *layout, PyObject *arguments) {
    bs_flat_matrix row = {.rows = 1};
    if (!PyArg_ParseTuple(arguments, "O&l", bs_py_to_quantized_dtype, &row.dtype, &row.width) ||
        !has_valid_shape(&row))
        return false;
    *layout = bs_quantized_layout(row.dtype, row.width);
    return true;
}

PyObject *bs_py_row_bytes(PyObject *module, PyObject *arguments) {
    (void)module;
    bs_row_layout layout;
    return read_layout(&layout, arguments) ? PyLong_FromLongLong(layout.bytes) : NULL;
}

PyObject *bs_py_phase_offset(PyObject *module, PyObject *arguments) {
    (void)module;
    bs_row_layout layout;
    return read_layout(&layout, arguments) ? PyLong_FromLongLong(layout.phase) : NULL;
}

PyObject *bs_py_levels(PyObject *module, PyObject *name) {
    (void)module;
    bs_dtype dtype;
    if (!bs_py_to_quantized_dtype(name, &dtype)) return NULL;
    PyObject *levels = PyArray_SimpleNew(1, (npy_intp[]){16}, NPY_FLOAT32);
    if (levels) memcpy(PyArray_DATA((PyArrayObject *)levels), bs_levels(dtype), 16 * sizeof(float));
    return levels;
}

PyObject *bs_py_quantize(PyObject *module, PyObject *arguments) {
    PyObject *tensor;
    bs_flat_matrix flat;
    bs_dtype model;
    if (!PyArg_ParseTuple(arguments, "OO&lO&", &tensor, bs_py_to_quantized_dtype, &flat.dtype,
                          &flat.width, bs_py_to_dtype, &model))
        return NULL;
    int64_t count;
    const bs_view *view = bs_py_host_floats(&count, module, tensor);
    if (!view) return NULL;
    flat.rows = flat.width > 0 && count % flat.width == 0 ? count / flat.width : 0;
    PyObject *result = has_valid_shape(&flat) ? new_flat(&flat) : NULL;
    if (result) BS_PY_COMPUTE(bs_quantize(&flat, view->data, view->dtype, model));
    return result;
}

PyObject *bs_py_round_scales(PyObject *module, PyObject *object) {
    (void)module;
    PyArrayObject *given = bs_py_plain_array(object, NPY_FLOAT32);
    PyObject *rounded = given ? PyArray_NewCopy(given, NPY_CORDER) : NULL;
    if (!rounded) return NULL;
    const int64_t count = PyArray_SIZE(given);
    BS_PY_COMPUTE(bs_round_scales(PyArray_DATA((PyArrayObject *)rounded), count));
    return rounded;
}

PyObject *bs_py_pack(PyObject *module, PyObject *tuple) {
    (void)module;
    bs_flat_matrix flat;
    if (!to_flat(tuple, &flat)) return NULL;
    npy_intp shape[] = {flat.rows, bs_row_bytes(flat.dtype, flat.width)};
    PyObject *packed = PyArray_SimpleNew(2, shape, NPY_UINT8);
    if (packed) BS_PY_COMPUTE(bs_pack(PyArray_DATA((PyArrayObject *)packed), &flat));
    return packed;
}

PyObject *bs_py_unpack(PyObject *module, PyObject *arguments) {
    (void)module;
    bs_flat_matrix flat;
    const void *packed = read_packed(&flat, arguments);
    PyObject *result = packed ? new_flat(&flat) : NULL;
    if (result) BS_PY_COMPUTE(bs_unpack(&flat, packed));
    return result;
}

PyObject *bs_py_dequantize(PyObject *module, PyObject *arguments) {
    (void)module;
    bs_flat_matrix flat;
    const void *packed = read_packed(&flat, arguments);
    if (!packed) return NULL;
    npy_intp shape[] = {flat.rows, flat.width};
    PyObject *result = PyArray_SimpleNew(2, shape, NPY_FLOAT32);
    if (result)
        BS_PY_COMPUTE(bs_dequantize(PyArray_DATA((PyArrayObject *)result), packed, flat.dtype,
                                    flat.rows, flat.width));
    return result;
}
