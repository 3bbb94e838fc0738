/* The function of train/packing.h. */
#include "binding/binding.h"

#include "train/packing.h"

PyObject *bs_py_pack_sequences(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *object;
    int capacity;
    if (!PyArg_ParseTuple(arguments, "Oi", &object, &capacity)) return NULL;
    PyArrayObject *lengths = bs_py_plain_array(object, NPY_INT32);
    if (!lengths) return NULL;
    npy_intp count = PyArray_SIZE(lengths);
    if (count > INT32_MAX) return PyErr_Format(PyExc_ValueError, "there are too many sequences");
    PyObject *packs = PyArray_SimpleNew(1, &count, NPY_INT32);
    if (!packs) return NULL;
    const bs_status status = bs_pack_sequences(PyArray_DATA((PyArrayObject *)packs),
                                               PyArray_DATA(lengths), (int32_t)count, capacity);
    if (status == BS_OK) return packs;
    Py_DECREF(packs);
    return bs_py_raise(status);
}
