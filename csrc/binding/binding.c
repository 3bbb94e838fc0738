/* Errors, the GIL, and small conversions. */
#include "binding/binding.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "backends/cuda/jit/jit.h"
#include "backends/cuda/loader/notices.h"

PyObject *bs_py_raise(bs_status status) {
    if (PyErr_Occurred()) return NULL;
    /* Copy the message first: the import can run Python code that calls the core and replaces
     * it. */
    PyObject *message =
        PyUnicode_DecodeUTF8(bs_message(), (Py_ssize_t)strlen(bs_message()), "replace");
    if (!message) return NULL;
    if (status == BS_INVALID) {
        PyErr_SetObject(PyExc_ValueError, message);
    } else {
        const char *name = status == BS_PLACEMENT       ? "PlacementError"
                           : status == BS_DEVICE        ? "DeviceError"
                           : status == BS_OUT_OF_MEMORY ? "OutOfMemoryError"
                                                        : "Error";
        PyObject *errors = PyImport_ImportModule("blockspread.errors");
        PyObject *type = errors ? PyObject_GetAttrString(errors, name) : NULL;
        if (type) PyErr_SetObject(type, message);
        Py_XDECREF(type);
        Py_XDECREF(errors);
    }
    Py_DECREF(message);
    return NULL;
}

PyObject *bs_py_none_or_raise(bs_status status) {
    return status == BS_OK ? Py_NewRef(Py_None) : bs_py_raise(status);
}

bs_status bs_py_warn_of_fallbacks(bs_status status) {
    bs_cuda_notice notice;
    while (status == BS_OK && bs_cuda_take_notice(&notice)) {
        PyObject *errors = PyImport_ImportModule("blockspread.errors");
        PyObject *result = errors ? PyObject_CallMethod(errors, "warn", "s", notice.text) : NULL;
        if (!result) status = BS_INTERRUPTED;
        Py_XDECREF(result);
        Py_XDECREF(errors);
    }
    return status;
}

void bs_py_free(PyObject *object) {
    PyTypeObject *type = Py_TYPE(object);
    type->tp_free(object);
    Py_DECREF(type);
}

const bs_interrupt *bs_py_enter_python(bs_py_unlocked *unlocked) {
    PyEval_RestoreThread(unlocked->thread);
    return bs_interrupt_watch(NULL);
}

void bs_py_leave_python(bs_py_unlocked *unlocked, const bs_interrupt *watched) {
    bs_interrupt_watch(watched);
    unlocked->thread = PyEval_SaveThread();
}

static bool announce_compiling(void) {
    const int architecture = bs_cuda_take_compiling_notice();
    if (!architecture) return true;
    PyObject *cuda = PyImport_ImportModule("blockspread._devices.cuda");
    PyObject *result =
        cuda ? PyObject_CallMethod(cuda, "announce_compiling", "i", architecture) : NULL;
    const bool announced = result != NULL;
    Py_XDECREF(result);
    Py_XDECREF(cuda);
    return announced;
}

/* The waiting thread calls this about twenty times a second. */
static bool signal_handler_raised(void *context) {
    bs_py_unlocked *unlocked = context;
    const bs_interrupt *watched = bs_py_enter_python(unlocked);
    const bool raised = PyErr_CheckSignals() < 0 || !announce_compiling();
    bs_py_leave_python(unlocked, watched);
    return raised;
}

/* Only the main thread runs signal handlers. Other threads must not take the GIL during a step: if
 * the interpreter is exiting, taking it ends the thread while workers still use its stack. */
void bs_py_unlock(bs_py_unlocked *unlocked) {
    unlocked->watch = (bs_interrupt){.requested = signal_handler_raised, .context = unlocked};
    unlocked->interrupt = syscall(SYS_gettid) == getpid() ? &unlocked->watch : NULL;
    unlocked->outer = bs_interrupt_watch(unlocked->interrupt);
    unlocked->thread = PyEval_SaveThread();
}

void bs_py_lock(bs_py_unlocked *unlocked) {
    bs_interrupt_watch(unlocked->outer);
    PyEval_RestoreThread(unlocked->thread);
}

int bs_py_read_integers(int64_t *values, PyObject *sequence, int most) {
    PyObject *items = PySequence_Tuple(sequence);
    if (!items) return -1;
    const Py_ssize_t count = PyTuple_GET_SIZE(items);
    if (count > most)
        PyErr_Format(PyExc_ValueError, "expected at most %d numbers, not %zd", most, count);
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        values[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(items, i));
    Py_DECREF(items);
    return PyErr_Occurred() ? -1 : (int)count;
}

bool bs_py_read_enum(int *value, PyObject *member, int count) {
    if (!PyArg_Parse(member, "i", value)) return false;
    if (*value >= 0 && *value < count) return true;
    PyErr_Format(PyExc_ValueError, "%R is not a member of the enum", member);
    return false;
}

int *bs_py_read_indices(PyObject *sequence, int count, int limit) {
    int64_t *values = NULL;
    int *indices = NULL;
    bool valid = BS_NEW(values, count) == BS_OK && BS_NEW(indices, count) == BS_OK;
    if (!valid) bs_py_raise(BS_OUT_OF_MEMORY);
    valid = valid && bs_py_read_integers(values, sequence, count) == count;
    for (int i = 0; valid && i < count; i++) {
        valid = values[i] >= 0 && values[i] < limit;
        indices[i] = (int)values[i];
    }
    free(values);
    if (valid) return indices;
    free(indices);
    bs_py_raise(bs_fail(BS_INVALID, "expected %d numbers from 0 to %d", count, limit - 1));
    return NULL;
}

void bs_py_append(PyObject **list, PyObject *item) {
    if (*list && (!item || PyList_Append(*list, item) < 0)) Py_CLEAR(*list);
    Py_XDECREF(item);
}

PyObject *bs_py_integer_tuple(const int64_t *values, int count) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < count; i++) bs_py_append(&list, PyLong_FromLongLong(values[i]));
    PyObject *tuple = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return tuple;
}

PyObject *bs_py_index_list(const int *indices, int count) {
    PyObject *list = PyList_New(0);
    for (int i = 0; list && i < count; i++) bs_py_append(&list, PyLong_FromLong(indices[i]));
    return list;
}

PyArrayObject *bs_py_plain_array(PyObject *object, int type) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_Check(object) && PyArray_EquivTypenums(PyArray_TYPE(array), type) &&
        PyArray_ISCARRAY_RO(array))
        return array;
    PyErr_SetString(PyExc_TypeError, "expected a contiguous NumPy array of another type");
    return NULL;
}

int bs_py_to_dtype(PyObject *name, void *dtype) {
    for (bs_dtype each = 0; PyUnicode_Check(name) && each < BS_PLAIN_DTYPE_COUNT; each++) {
        if (PyUnicode_CompareWithASCIIString(name, bs_dtype_name(each)) != 0) continue;
        *(bs_dtype *)dtype = each;
        return 1;
    }
    PyErr_Format(PyExc_TypeError, "the element type %R is not supported", name);
    return 0;
}
