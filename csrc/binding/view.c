/* Makes views and Tensor objects, for the Tensor type and for DLPack alike. */
#include "binding/binding.h"

int64_t bs_view_make_compact(bs_view *view) {
    int64_t elements = 1;
    for (int axis = view->rank; axis-- > 0;) {
        view->strides[axis] = elements;
        elements = bs_size_multiply(elements, view->shape[axis]);
    }
    return bs_size_multiply(elements, bs_dtype_bytes(view->dtype));
}

PyObject *bs_py_tensor_new(const bs_py_state *state, const bs_view *view, bs_buffer *buffer,
                           PyObject *owner) {
    bs_py_tensor *self = (bs_py_tensor *)state->tensor_type->tp_alloc(state->tensor_type, 0);
    if (!self) return NULL;
    self->view = *view;
    self->buffer = buffer ? bs_buffer_retain(buffer) : NULL;
    self->owner = Py_XNewRef(owner);
    return (PyObject *)self;
}

int64_t bs_view_compact_bytes(const bs_view *view) {
    bs_view compact = *view;
    const int64_t bytes = bs_view_make_compact(&compact);
    if (bytes == 0) return 0;
    for (int axis = 0; axis < view->rank; axis++)
        if (view->shape[axis] > 1 && view->strides[axis] != compact.strides[axis]) return -1;
    return (uintptr_t)view->data % (uintptr_t)bs_dtype_bytes(view->dtype) == 0 ? bytes : -1;
}
