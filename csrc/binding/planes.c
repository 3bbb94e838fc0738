/* The methods of _core.Spread that reach its weights, gradients and optimizer state. */
#include "binding/binding.h"

#include "pipeline/access.h"
#include "pipeline/move.h"
#include "train/gradients.h"

static bs_status move_planes(bs_spread *to, bs_spread *from, const int *origins, int64_t count) {
    bool valid = count == to->graph->weights.count && !bs_plane_exists(to, BS_PLANE_WEIGHTS);
    for (int64_t i = 0; i < count; i++) valid &= origins[i] < from->graph->weights.count;
    if (!valid)
        return bs_fail(BS_INVALID,
                       "only a new spread can take over, and only from weights that exist");
    BS_TRY(bs_device_check_process(from->devices[0]));
    BS_TRY(bs_gradients_sum(from));
    bs_spread_release_arenas(from);
    return bs_planes_move(to, from, origins);
}

PyObject *bs_py_spread_take_over(PyObject *self, PyObject *arguments) {
    PyObject *old, *object;
    if (!PyArg_ParseTuple(arguments, "O!O", Py_TYPE(self), &old, &object)) return NULL;
    PyArrayObject *origins = bs_py_plain_array(object, NPY_INT);
    bs_spread *from = origins ? bs_py_spread_enter(old) : NULL;
    if (!from) return NULL;
    bs_spread *to = bs_py_spread_enter(self);
    const int64_t count = PyArray_SIZE(origins);
    bs_status status = BS_INVALID;
    if (to) BS_PY_WITHOUT_GIL(status, move_planes(to, from, PyArray_DATA(origins), count));
    bs_py_spread_leave(old);
    return to ? bs_py_spread_leave_with(self, status) : NULL;
}

typedef bs_status piece_call(bs_spread *spread, bs_piece piece, float *values);

/* The arguments are the plane, the weight, the first element, and an array. */
static PyObject *call_on_piece(piece_call *call, PyObject *self, PyObject *arguments) {
    int plane, weight;
    long long first;
    PyObject *object;
    if (!PyArg_ParseTuple(arguments, "iiLO", &plane, &weight, &first, &object)) return NULL;
    PyArrayObject *values = bs_py_plain_array(object, NPY_FLOAT32);
    bs_spread *spread = values ? bs_py_spread_enter(self) : NULL;
    if (!spread) return NULL;
    if (weight < 0 || weight >= spread->graph->weights.count)
        return bs_py_spread_leave_with(self, bs_fail(BS_INVALID, "there is no weight %d", weight));
    const bs_piece piece = {plane, &spread->graph->weights.items[weight], first,
                            PyArray_SIZE(values)};
    bs_status status;
    BS_PY_WITHOUT_GIL(status, call(spread, piece, PyArray_DATA(values)));
    return bs_py_spread_leave_with(self, status);
}

static bs_status read_piece(bs_spread *spread, bs_piece piece, float *values) {
    if (piece.plane == BS_PLANE_GRADIENTS) {
        BS_TRY(bs_gradients_check_whole(spread));
        BS_TRY(bs_gradients_sum(spread));
        if (!bs_gradients_present(spread)) {
            memset(values, 0, (size_t)piece.count * sizeof *values);
            return BS_OK;
        }
    }
    return bs_piece_read(values, spread, piece);
}

static bs_status write_piece(bs_spread *spread, bs_piece piece, float *values) {
    BS_TRY(bs_plane_allocate(spread, BS_PLANE_WEIGHTS));
    return bs_piece_write(spread, piece, values);
}

static bs_status refine_piece(bs_spread *spread, bs_piece piece, float *values) {
    return bs_piece_refine(spread, piece, values);
}

PyObject *bs_py_spread_read(PyObject *self, PyObject *arguments) {
    return call_on_piece(read_piece, self, arguments);
}

PyObject *bs_py_spread_write(PyObject *self, PyObject *arguments) {
    return call_on_piece(write_piece, self, arguments);
}

PyObject *bs_py_spread_refine(PyObject *self, PyObject *arguments) {
    return call_on_piece(refine_piece, self, arguments);
}

PyObject *bs_py_spread_add_masters(PyObject *self, PyObject *unused) {
    (void)unused;
    bs_spread *spread = bs_py_spread_enter(self);
    if (!spread) return NULL;
    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_plane_allocate(spread, BS_PLANE_MASTERS));
    return bs_py_spread_leave_with(self, status);
}

PyObject *bs_py_spread_add_plane(PyObject *self, PyObject *factored) {
    bs_spread *spread = bs_py_spread_enter(self);
    if (!spread) return NULL;
    int plane;
    bs_status status;
    BS_PY_WITHOUT_GIL(status, bs_plane_add(&plane, spread, factored == Py_True));
    bs_py_spread_leave(self);
    return status == BS_OK ? PyLong_FromLong(plane) : bs_py_raise(status);
}

PyObject *bs_py_spread_free_plane(PyObject *self, PyObject *number) {
    int plane;
    bs_spread *spread = PyArg_Parse(number, "i", &plane) ? bs_py_spread_enter(self) : NULL;
    if (!spread) return NULL;
    if (plane >= BS_FIRST_STATE_PLANE) bs_plane_free(spread, plane);
    return bs_py_spread_leave_with(self, BS_OK);
}

PyObject *bs_py_spread_updates(PyObject *self, PyObject *arguments) {
    int plane, writes;
    PyObject *object;
    if (!PyArg_ParseTuple(arguments, "iOp", &plane, &object, &writes)) return NULL;
    PyArrayObject *counts = bs_py_plain_array(object, NPY_INT64);
    const bs_spread *spread = counts ? bs_py_spread_enter(self) : NULL;
    if (!spread) return NULL;
    if (!bs_plane_exists(spread, plane) || PyArray_SIZE(counts) != spread->graph->weights.count)
        return bs_py_spread_leave_with(self,
                                       bs_fail(BS_INVALID, "the counts are not this plane's"));
    int64_t *own = spread->planes.items[plane].updates, *given = PyArray_DATA(counts);
    memcpy(writes ? own : given, writes ? given : own, (size_t)PyArray_NBYTES(counts));
    return bs_py_spread_leave_with(self, BS_OK);
}
